"""An app's data: finding it by rehearsals, checking it against a plan, and loading it again in a worker."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tracekit.errors import ReplayError, TracekitError
from tracekit.planning import Plan
from tracekit.planning.app_data import AppSamples, ClassCounts, keeps_partitions
from tracekit.planning.limits import check_size
from tracekit.planning.rounding import row_sums
from tracekit.schema import Phase
from tracekit.wording import counted
from tracekit_flower.confinement.mirror import Mirror
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.engines.memory import peak_memory, workers_share
from tracekit_flower.project import Project
from tracekit_flower.replays.app.array_search import find_arrays
from tracekit_flower.replays.app.arrays import Arrays
from tracekit_flower.replays.app.configs import Configs, Partitioning
from tracekit_flower.replays.app.loading import record_options
from tracekit_flower.replays.app.observation import Observation, observing
from tracekit_flower.replays.app.rehearsal import (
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
    class_names,
)
from tracekit_flower.replays.app.sites import Sites
from tracekit_flower.replays.app.splits import split_into, wanted_counts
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
    arrays: Arrays = field(default_factory=Arrays)
    """Where an app with neither holds its samples."""
    calls: list[SavedCall] = field(default_factory=list)
    """Those in which the app shows its data."""
    training: SavedCall | None = None
    """The server's first request to train."""
    split: Partitioning | None = None
    """What the clients are to be told about their partitions, if the app was rehearsed."""
    finding: str = ""
    """A sentence on those partitions."""
    samples: AppSamples = field(default_factory=AppSamples)
    """What the planner is to know."""
    label_key: str | None = None
    problem: str | None = None
    """Why the data, or only its labels, cannot be steered."""
    seen: Observation = field(default_factory=Observation)

    def configured(self, configs: Configs) -> Configs:
        return replace(configs, split=self.split or configs.split)

    def unsteered(self) -> "AppData":
        """For clients that keep the partitions that the app gives them."""
        split = self.split and replace(self.split, alone=False)
        return AppData(arrays=replace(self.arrays, phases={}), split=split, label_key=self.label_key)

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


class Purpose(NamedTuple):
    """What the rehearsals must know of the replay that they are for."""

    recorded: Sequence[str]
    """The ids of the trace's clients, from which the fleet may have been drawn."""
    left: Sequence[str]
    """The factors that are left to the app."""
    timed: bool
    volumes_are_weights: bool = False
    """Whether the trace's volumes are only the `num-examples` of its clients' replies."""


def discover(project: Project, rules: Rules, configs: Configs, purpose: Purpose) -> AppData:
    """Look at the data of the app's clients. Nothing is trained, unless the app has no data to be found."""
    if (
        "torch" not in project.libraries
        and "tracekit_flower" not in project.imports
        and not project.may_train_on_arrays
    ):
        return AppData(problem=_NO_LOADER)
    scratch = scratch_mirror(rules.mirror)  # What this server writes is no result, and no download.
    try:
        return run_confined(project, rules, partial(_observed, project, rules.mirror, scratch, configs, purpose))
    finally:
        scratch.remove()


def _observed(project: Project, mirror: Mirror, scratch: Mirror, configs: Configs, purpose: Purpose) -> AppData:
    with observing() as seen:
        return replace(_discover(project, mirror, scratch, configs, purpose), seen=seen)


def _discover(project: Project, mirror: Mirror, scratch: Mirror, configs: Configs, purpose: Purpose) -> AppData:
    first, saved = _first_round(project, mirror, scratch, configs, purpose.recorded)
    data = AppData(training=saved.get("train"), split=first.configs.split)
    if "train" in saved and not first.found and project.may_train_on_arrays:
        arrays = find_arrays(first, saved, purpose.volumes_are_weights)
        data = replace(data, arrays=arrays)
        first = Rehearsal(project, mirror, first.configs, 0, arrays=arrays)
        first.repeat(saved[phase] for phase in arrays.phases)
    found = first.found.get("train", data.arrays.problem or _NO_LOADER)
    if isinstance(found, str):
        return replace(data, problem=found)
    calls = [call for phase, call in saved.items() if phase in first.phases_with_data]
    label_key = configs.additions(0).get("tracekit-label-key") or record_options.get("label_key")
    reader = LabelReader(str(label_key) if label_key else None)
    sites = Sites(first, calls, reader)
    split, finding = sites.split(purpose.recorded)
    configs = replace(configs, split=split)
    sets = sites.sample_sets(configs)
    marks = {phase: loaded.mark for phase, loaded in first.loaded().items()}
    data = replace(data, sets=sets, marks=marks, calls=calls, split=split, finding=finding)
    samples = _for_planner(data, first, sites, configs, purpose)
    return replace(data, samples=samples, label_key=reader.key, problem=reader.problem)


def _for_planner(data: AppData, first: Rehearsal, sites: Sites, configs: Configs, purpose: Purpose) -> AppSamples:
    names, samples = data.names(), AppSamples()
    if loader := first.loaded().get("train"):
        samples = AppSamples(batch_norm=first.has_batch_norm and not loader.drop_last, batch_size=loader.batch_size)
    if names and len(data.distinct()) > 1:
        counts = {key: _class_counts(sets, names) for key, sets in data.sets.items()}
        samples = replace(samples, sites=[counts[configs.data_key(client)] for client in range(len(configs.ids))])
    if keeps_partitions(purpose.left):
        needs_partitions = purpose.timed or samples.batch_norm
    else:
        needs_partitions = "volume" in purpose.left or ("labels" in purpose.left and bool(names))
    if needs_partitions:
        samples = replace(samples, partitions=[_class_counts(sets, names) for sets in sites.own_partitions(configs)])
    return samples


def _class_counts(sets: SampleSets, names: Mapping[str, str]) -> ClassCounts:
    if not names:
        return {phase: {"": len(samples.rows)} for phase, samples in sets.items()}
    return {
        phase: {names[label]: count for label, count in samples.counts().items() if label in names}
        for phase, samples in sets.items()
    }


def _first_round(
    project: Project, mirror: Mirror, scratch: Mirror, configs: Configs, recorded: Sequence[str]
) -> tuple[Rehearsal, dict[Phase, SavedCall]]:
    """Rehearse the first client as a fleet of one or, if the app will not have that, in one of a size that it takes."""
    errors: list[TracekitError] = []
    splits = [configs.split]
    for split in splits:
        first = Rehearsal(project, mirror, replace(configs, split=split), 0)
        first_round = FirstRound(first)
        try:
            return first, first_round.run(scratch)
        except TracekitError as error:
            errors.append(error)
            if len(errors) == 1 and first_round.client_failed:
                counts = wanted_counts(project, configs, len(recorded), error.__cause__ or error, mirror.folder)
                splits += [replace(split_into(count, configs, recorded), fewest=count) for count in counts]
    if len(errors) > 1 and str(errors[1]) != str(errors[0]):
        raise ReplayError(f"{errors[0]}\nAs partition 0 of {splits[1].count:,}, it failed otherwise. {errors[1]}")
    raise errors[0]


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
        self.sets = data.sets.get(key, {})
        self.pickers = {
            phase: SamplePicker(samples, names, totals[phase], seed) for phase, samples in self.sets.items()
        }
        self.datasets: dict[Phase, Any] = {}
        """What is behind the app's DataLoaders."""
        self.marks: dict[Phase, Mark] = {}
        if not data.marks:
            return
        found = rehearsal().repeat(data.calls).loaded()
        for phase in data.marks.keys() & self.sets.keys():
            self.datasets[phase] = getattr(found.get(phase), "dataset", ())
            before, now = self.sets[phase].size, len(self.datasets[phase])
            if now != before:
                raise ReplayError(
                    f"The app loaded {before:,} samples before the replay, and now {now:,}. "
                    "It must load the same data each time, on every machine."
                )
        self.marks = {phase: found[phase].mark if phase in found else data.marks[phase] for phase in self.datasets}


class DataCache:
    """The data that one worker has loaded, by `data_key`. It keeps as many as fit into its share of the memory."""

    def __init__(self) -> None:
        self._loaded: dict[str, LoadedData] = {}
        self._most = peak_memory() + workers_share()

    def get(self, key: str, load: Callable[[], LoadedData]) -> LoadedData:
        if key not in self._loaded:
            if self._loaded and peak_memory() > self._most:
                self._loaded.popitem()  # The newest goes, since clients take turns and the oldest is needed soonest.
                gc.collect()  # An import of the app is full of cycles.
            self._loaded[key] = load()
        return self._loaded[key]


def check_supply(data: AppData, configs: Configs, plan: Plan) -> None:
    """Refuse or note the shortages that the plan could not see in the totals by class."""
    plan.check_runnable()
    if keeps_partitions(plan.left):
        return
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
    """Check clients that load different data, since each can draw only from its own."""
    names, repeated = data.names(), 0
    for client, name in enumerate(plan.ids):
        samples = data.sets[configs.data_key(client)]["train"]
        there = {names[label]: count for label, count in samples.counts().items()}
        for label, (_, needed) in plan.assignment(client, 1).train.items():
            if needed and not there.get(label):
                raise ReplayError(
                    f"Client {name!r} is to train on {counted(needed, 'sample')} of class {label!r}, but its own data "
                    "has none. Give it other data, or leave the labels to the app with --leave labels."
                )
            repeated += max(needed - there.get(label, 0), 0)
    if repeated:
        log.warning(
            "Clients whose own data is too small use %s again. --scale shrinks every client.",
            counted(repeated, "sample"),
        )
