"""An app's data: finding it by rehearsals, checking it against a plan, and loading it again in a worker."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tracekit.errors import ReplayError
from tracekit.planning import Plan
from tracekit.planning.limits import check_size
from tracekit.planning.rounding import row_sums
from tracekit.schema import Phase
from tracekit.wording import counted
from tracekit_flower.confinement.mirror import Mirror
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.project import Project
from tracekit_flower.replays.app.configs import Configs
from tracekit_flower.replays.app.loading import explained, record_options
from tracekit_flower.replays.app.observation import Observation, observing
from tracekit_flower.replays.app.rehearsal import (
    STAND_IN_ADVICE,
    FirstRound,
    Rehearsal,
    SampleSets,
    SavedCall,
    run_confined,
    scratch_mirror,
)
from tracekit_flower.replays.app.samples import (
    LabelReader,
    SamplePicker,
    SampleSet,
    class_names,
)
from tracekit_torch.steering.marks import Mark

log = logging.getLogger("tracekit")
_NO_LOADER = "its client trains without a PyTorch DataLoader, and does not pass its labels to `assignment`"
_MOST_COPIES, _MOST_LAPS = 1_000_000, 10


@dataclass(frozen=True)
class AppData:
    """What the rehearsals found out about an app's data. It has no `sets` if the data cannot be steered."""

    sets: dict[str, SampleSets] = field(default_factory=dict)
    """By the clients' `Configs.data_key`. Keys whose data has the same labels share one value."""
    marks: dict[Phase, Mark] = field(default_factory=dict)
    """The phases whose data is in a DataLoader. The others' labels are given to `assignment`."""
    calls: list[SavedCall] = field(default_factory=list)
    """Those in which the app shows its data."""
    training: SavedCall | None = None
    """The server's first request to train."""
    alone: bool = False
    """Whether every client must run as partition 0 of 1."""
    label_key: str | None = None
    problem: str | None = None
    """Why the data, or only its labels, cannot be steered."""
    seen: Observation = field(default_factory=Observation)

    def distinct(self) -> list[SampleSets]:
        return list({id(sets): sets for sets in self.sets.values()}.values())

    def labelled(self) -> bool:
        return bool(self.sets) and all(sets["train"].labels is not None for sets in self.distinct())

    def size(self, phase: Phase) -> int:
        """How many samples there are to deal out."""
        return sum(len(sets[phase].rows) for sets in self.distinct() if phase in sets)

    def names(self) -> dict[str, str]:
        """Class names by label. Empty unless all the training data has classes."""
        return class_names(one for sets in self.distinct() for one in sets.values()) if self.labelled() else {}

    def classes(self, phase: Phase) -> dict[str, int]:
        """How many samples there are to deal out, by class name."""
        counts: Counter[str] = Counter()
        for sets in self.distinct():
            counts.update(sets[phase].counts() if phase in sets else {})
        return {name: counts[label] for label, name in self.names().items()}


def discover(project: Project, rules: Rules, configs: Configs) -> AppData:
    """Look at the data of the app's clients. Nothing is trained, unless the app has no data to be found."""
    if "torch" not in project.libraries and "tracekit_flower" not in project.imports:
        return AppData(problem=_NO_LOADER)
    scratch = scratch_mirror(rules.mirror)  # What this server writes is no result, and no download.
    try:
        return run_confined(project, rules, partial(_observed, project, rules.mirror, scratch, configs))
    finally:
        scratch.remove()


def _observed(project: Project, mirror: Mirror, scratch: Mirror, configs: Configs) -> AppData:
    with observing() as seen:
        return replace(_discover(project, mirror, scratch, configs), seen=seen)


def _discover(project: Project, mirror: Mirror, scratch: Mirror, configs: Configs) -> AppData:
    rehearsal_of = partial(Rehearsal, project, mirror, configs)
    first = rehearsal_of(0)
    saved = FirstRound(first).run(scratch)
    found = first.found.get("train", _NO_LOADER)
    if isinstance(found, str):
        return AppData(training=saved.get("train"), problem=found)
    calls = [call for phase, call in saved.items() if phase in first.phases_with_data]
    label_key = configs.additions(0).get("tracekit-label-key") or record_options.get("label_key")
    reader = LabelReader(str(label_key) if label_key else None)
    by_key: dict[str, SampleSets] = {}
    for client, name in enumerate(configs.ids):
        key = configs.data_key(client)
        if key in by_key:
            continue
        with explained(f"The app's client {name!r} failed.", mirror, STAND_IN_ADVICE):
            rehearsal = rehearsal_of(client).repeat(calls) if client else first
            sets = rehearsal.sample_sets(reader)
        if "train" not in sets:
            raise ReplayError(f"With its node config, client {name!r} does not load data as the first one does.")
        by_key[key] = next((known for known in by_key.values() if _alike(known, sets)), sets)
    marks = {phase: it.mark for phase, it in first.found.items() if not isinstance(it, SampleSet | str)}
    data = AppData(by_key, marks, calls, saved.get("train"), label_key=reader.key, problem=reader.problem)
    return replace(data, alone=not _works_in_a_fleet(data, configs, rehearsal_of))


def _alike(a: SampleSets, b: SampleSets) -> bool:
    return a.keys() == b.keys() and all(a[phase].same_as(b[phase]) for phase in a)


def _works_in_a_fleet(data: AppData, configs: Configs, rehearsal_of: Callable[..., Rehearsal]) -> bool:
    """Whether clients can keep their real `partition-id`, which apps also use for other things than data."""
    last = max(range(len(configs.ids)), key=configs.partitions.__getitem__)
    assigned = {phase: one for phase, one in data.sets[configs.data_key(last)].items() if phase not in data.marks}
    found = {}
    with suppress(Exception):
        found = rehearsal_of(last, alone=False).repeat(data.calls if assigned else data.calls[:1]).found
    if "train" in found and all(whole.same_labels(found.get(phase)) for phase, whole in assigned.items()):
        return True
    why = "so that each loads all the data" if found else f"since it fails as the last of {len(configs.ids):,}"
    log.info("Every client of the app runs as partition 0 of 1, %s. Its node config has its `tracekit-id`.", why)
    return False


class LoadedData:
    """The samples that a client draws from, as do all others with its `data_key`."""

    def __init__(
        self,
        data: AppData,
        rehearsal: Callable[[], Rehearsal],
        key: str,
        totals: Mapping[Phase, dict[str, int]],
        seed: int,
    ) -> None:
        names = data.names()
        self.key = key
        self.sets = data.sets.get(self.key, {})
        self.pickers = {
            phase: SamplePicker(samples, names, totals[phase], seed) for phase, samples in self.sets.items()
        }
        self.datasets: dict[Phase, Any] = {}
        """What is behind the app's DataLoaders."""
        if not data.marks:
            return
        found = rehearsal().repeat(data.calls).found
        for phase in data.marks:
            self.datasets[phase] = getattr(found.get(phase), "dataset", ())
            before, now = self.sets[phase].size, len(self.datasets[phase])
            if now != before:
                raise ReplayError(
                    f"The app loaded {before:,} samples before the replay, and now {now:,}. "
                    "It must load the same data each time, on every machine."
                )


def check_supply(data: AppData, configs: Configs, plan: Plan) -> None:
    """Refuse or note the shortages that the plan could not see in the totals by class."""
    plan.check_runnable()
    if not data.sets:
        if {"volume", "labels"} & set(plan.factors):
            log.warning("The app's data is left as the app loads it: %s.", data.problem)
        return
    _check_copies(data, plan)
    if not data.labelled():
        _check_unlabelled(data, plan)
    elif len(data.distinct()) > 1:
        _check_own_data(data, configs, plan)


def _check_copies(data: AppData, plan: Plan) -> None:
    """Refuse too many samples for one client. An app holds each in memory, however often it is the same one."""
    there = max(sets["train"].size for sets in data.distinct())
    held = max(row_sums(shares.counts).max() for shares in (plan.train, plan.evaluate))
    what = f"The app has {counted(there, 'sample')}, of which one client would hold {{}} copies"
    check_size(what, held, max(_MOST_COPIES, _MOST_LAPS * there), "Lower --scale, or give the app more data.")


def _check_unlabelled(data: AppData, plan: Plan) -> None:
    if "labels" in plan.factors:
        raise ReplayError(
            f"The factor labels cannot be applied: {data.problem or 'the labels of the app are not classes'}. "
            "If a batch has class labels, name their key or position with --node-config tracekit-label-key=KEY. "
            "Or leave the factor out with --except labels."
        )
    needed, there = sum(plan.class_totals()[0].values()), data.size("train")
    if needed > there:
        log.warning("The clients need %s and the app has %s, so some are used again.", counted(needed, "sample"), there)


def _check_own_data(data: AppData, configs: Configs, plan: Plan) -> None:
    """Check clients that read different files, since each can draw only from its own."""
    names, repeated = data.names(), 0
    for client, name in enumerate(plan.ids):
        samples = data.sets[configs.data_key(client)]["train"]
        there = {names[label]: count for label, count in samples.counts().items()}
        for label, (_, needed) in plan.assignment(client, 1).train.items():
            if needed and not there.get(label):
                raise ReplayError(
                    f"Client {name!r} is to train on {counted(needed, 'sample')} of class {label!r}, but the data that "
                    "its node config names has none. Give it other data, or give all clients the same."
                )
            repeated += max(needed - there.get(label, 0), 0)
    if repeated:
        log.warning(
            "Clients whose own data is too small use %s again. --scale shrinks every client.",
            counted(repeated, "sample"),
        )
