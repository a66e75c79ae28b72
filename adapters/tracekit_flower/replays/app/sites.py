"""Which data each client of an app has: a slice of one data set, or data of its own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial

from tracekit.errors import ReplayError
from tracekit.wording import counted
from tracekit_flower.replays.app.configs import Configs, Partitioning
from tracekit_flower.replays.app.loading import explained
from tracekit_flower.replays.app.rehearsal import STAND_IN_ADVICE, Rehearsal, SampleSets, SavedCall
from tracekit_flower.replays.app.samples import LabelReader
from tracekit_flower.replays.app.slices import Comparison, clients_to_compare
from tracekit_flower.replays.app.splits import split_into


class Sites:
    """Repeats the `calls` of the `first` rehearsal for other clients and other partitions."""

    def __init__(self, first: Rehearsal, calls: Sequence[SavedCall], reader: LabelReader) -> None:
        self._first, self._calls, self._reader = first, calls, reader
        self._configs = first.configs
        self._last_whole = self._configs.data_key(0), first
        self._partitions: dict[tuple[int, str], SampleSets] = {}

    def split(self, recorded: Sequence[str]) -> tuple[Partitioning, str]:
        """How the clients are to load their data, and a sentence that says why. `recorded` has the trace's ids."""
        given = self._configs.split
        with self._explained(0):
            self._first.labelled(self._reader)
        if given.count == 1:
            return given, ""
        comparison = self._compare(given)
        if comparison and comparison.are_slices():
            return replace(given, alone=not comparison.same_labels), self._on_slices(given, comparison)
        own = self._own_split(given if comparison else None, recorded)
        if own is None:
            why = f"Every client runs as partition 0 of {given.fewest}, since the app cannot split its data"
            return Partitioning(given.fewest, [0] * len(given.partitions), given.fewest), f"{why} {given.count:,} ways."
        said = "Its partitions are not slices of one data set, so each client draws from its own."
        if given.fewest > 1:
            said = f"It insists on {given.fewest:,} partitions, so each client draws from its own."
        if own.count < len(own.partitions):
            said += f" There are only {counted(own.count, 'partition')}, so clients share them."
        return replace(own, separate=True), said

    def sample_sets(self, configs: Configs) -> dict[str, SampleSets]:
        """What the clients draw from, by their `data_key`. Keys whose data is alike share one value."""
        by_key: dict[str, SampleSets] = {}
        separate = configs.split.separate
        for client in range(len(configs.ids)):
            key = configs.data_key(client)
            if key in by_key:
                continue
            with self._explained(client):
                sets = self._partition(configs, client) if separate else self._whole(client).sample_sets(self._reader)
            if "train" not in sets:
                raise ReplayError(f"Client {configs.ids[client]!r} does not load data as the first one does.")
            by_key[key] = next((known for known in by_key.values() if _alike(known, sets, separate)), sets)
        return by_key

    def own_partitions(self, configs: Configs) -> list[SampleSets]:
        """What each client would train and evaluate on without a replay."""
        clients = range(len(configs.ids))
        if configs.split.separate and "flwr_datasets" not in self._first.project.libraries:
            return [self._partition(configs, client) for client in clients]
        with self._explained(0):
            shared = self._rehearse(configs, 0, partitioned=True)
        with self._explained(clients[-1]):
            # An app may keep the first partition that it loads. Then each client needs an import of its own.
            own = self._rehearse(configs, clients[-1], partitioned=True).labelled(self._reader)
            again = shared.turn_to(clients[-1]).repeat(self._calls).labelled(self._reader)
            can_share = _alike(own, again, by_content=False)
        found = []
        for client in clients:
            with self._explained(client):
                if can_share:
                    found.append(shared.turn_to(client).repeat(self._calls).labelled(self._reader))
                else:
                    found.append(self._rehearse(configs, client, partitioned=True).labelled(self._reader))
        return found

    def _own_split(self, working: Partitioning | None, recorded: Sequence[str]) -> Partitioning | None:
        """For an app whose partitions are no slices, or that does not work with as many as the fleet has clients."""
        into = partial(self._split_into, recorded=recorded)
        if list(recorded) != list(self._configs.ids) and len(recorded) > 1:
            comparison = self._compare(into(len(recorded)))
            if comparison and not comparison.are_slices():
                return into(len(recorded))
        if working:
            return working
        count = 1
        while count + 1 < self._configs.split.count and self._works(count):
            count += 1
            if count == 2 and not self._are_separate(into(2)):
                return None
        return into(count) if count > 1 else None

    def _are_separate(self, split: Partitioning) -> bool:
        comparison = self._compare(split)
        return comparison is not None and not comparison.are_slices()

    def _works(self, partition: int) -> bool:
        """Whether the app loads data as the last of just enough partitions."""
        split = Partitioning(partition + 1, [partition] * len(self._configs.ids))
        return self._try(replace(self._configs, split=split), 0) is not None

    def _split_into(self, count: int, recorded: Sequence[str]) -> Partitioning:
        return replace(split_into(count, self._configs, recorded), fewest=self._configs.split.fewest)

    def _compare(self, split: Partitioning) -> Comparison | None:
        """The partitions beside the whole, or None if the app fails as one of them."""
        configs = replace(self._configs, split=split)
        comparison = Comparison(self._whole, self._calls, self._reader, split.count)
        rehearsal = None
        for client in clients_to_compare(split.partitions):
            rehearsal = self._continued(rehearsal, client) or self._try(configs, client)
            if rehearsal is None:
                return None
            with self._explained(client):
                comparison.add(client, split.partitions[client], rehearsal)
            self._partitions[_place(configs, client)] = rehearsal.labelled(self._reader)
        return comparison

    def _continued(self, rehearsal: Rehearsal | None, client: int) -> Rehearsal | None:
        """`rehearsal` as another client, which spares Flower Datasets a reload. None if the app keeps its data sets."""
        if rehearsal is None or not rehearsal.loaded() or "flwr_datasets" not in rehearsal.project.libraries:
            return None
        if self._configs.additions(client):
            return None
        before = rehearsal.loaded()
        with suppress(Exception, SystemExit):
            now = rehearsal.turn_to(client).repeat(self._calls).loaded()
            if all(now[phase].dataset is not before[phase].dataset for phase in before):
                return rehearsal
        return None

    def _on_slices(self, split: Partitioning, comparison: Comparison) -> str:
        compared = len(clients_to_compare(split.partitions))
        said = "Its partitions are slices of that"
        if not (self._first.loaded() or comparison.saw_arrays):
            said += ", as far as labels and sizes tell"
        if compared < len(set(split.partitions)):
            said += f" ({compared} of {split.count:,} were compared)"
        if not comparison.same_labels:
            return f"{said}. To load it all, every client runs as partition 0 of {split.fewest}."
        return f"{said}, so each client draws from all of it."

    def _try(self, configs: Configs, client: int) -> Rehearsal | None:
        with suppress(Exception, SystemExit):
            rehearsal = self._rehearse(configs, client)
            return rehearsal if "train" in rehearsal.labelled(self._reader) else None
        return None

    def _partition(self, configs: Configs, client: int) -> SampleSets:
        place = _place(configs, client)
        if place not in self._partitions:
            self._partitions[place] = self._rehearse(configs, client).labelled(self._reader)
        return self._partitions[place]

    def _whole(self, client: int) -> Rehearsal:
        key = self._configs.data_key(client)
        if self._last_whole[0] != key:
            is_first = key == self._configs.data_key(0)
            self._last_whole = key, self._first if is_first else self._rehearse(self._configs, client, alone=True)
        return self._last_whole[1]

    def _rehearse(self, configs: Configs, client: int, *, alone: bool = False, partitioned: bool = False) -> Rehearsal:
        first = self._first
        rehearsal = Rehearsal(first.project, first.mirror, configs, client, alone, partitioned, first.arrays)
        return rehearsal.repeat(self._calls)

    def _explained(self, client: int) -> AbstractContextManager[None]:
        return explained(f"The app's client {self._configs.ids[client]!r} failed.", self._first.mirror, STAND_IN_ADVICE)


def _place(configs: Configs, client: int) -> tuple[int, str]:
    """The same for all clients that load the same partition."""
    return configs.split.count, replace(configs, split=replace(configs.split, separate=True)).data_key(client)


def _alike(a: SampleSets, b: SampleSets, by_content: bool) -> bool:
    if a.keys() != b.keys() or (by_content and any(a[phase].digest != b[phase].digest for phase in a)):
        return False
    return all(a[phase].same_as(b[phase]) for phase in a)
