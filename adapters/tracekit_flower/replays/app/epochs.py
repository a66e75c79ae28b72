"""By what means an app comes to a plan's epochs. Where its loop does not show that, it is tried on a few batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tracekit.format.trace import Trace
from tracekit.planning import Plan
from tracekit.planning.assignments import Assignment
from tracekit.planning.factors import EPOCHS
from tracekit.planning.fleet import read_fleet
from tracekit_flower.project import Project
from tracekit_flower.replays.app.configs import Configs, is_recording_of, training_configs
from tracekit_flower.replays.app.data import AppData
from tracekit_flower.replays.app.keys import keys_of
from tracekit_flower.replays.app.source import SourceCode
from tracekit_torch.steering.marks import Mark, RunningLoops

# With one of these, or a `break`, an app's code has a way to train for less than it is told.
_SHORTENING = {"islice", "earlystopping", "maxsteps", "limittrainbatches", "randint", "randrange", "integers", "choice"}


@dataclass(frozen=True)
class EpochsMeans:
    """How a replay gives an app its epochs."""

    kind: Literal["unknown", "key", "passes", "derived", "own"] = "unknown"
    """
    unknown: its keys are set, and nothing is known of its loop.
    key: its keys are set, and its loop goes by them.
    passes: it makes a fixed number of `passes`, whose batches are steered.
    derived: its keys are set, and it decides what to make of them.
    own: the trace is its own recording, whose epochs it decided. Its keys have the values that they had then.
    """
    passes: int | None = None
    may_shorten: bool = False
    """Whether it may stop before the epochs that it is given."""
    loader: Mark | None = None
    """Its training loader, where its passes may be steered."""

    def accepts(self, *, fewer: bool) -> bool:
        """Whether it is the app's own decision to train for `fewer` epochs than planned, or for more."""
        return self.kind in ("derived", "own") or (fewer and self.may_shorten)

    def passes_to_steer(self, assignment: Assignment) -> int | None:
        """How many passes the app will make, if they would not come to the assignment by themselves."""
        passes = assignment.epochs if self.kind == "key" else self.passes
        return None if assignment.steps is None and passes == assignment.epochs else passes


class CountedPasses(NamedTuple):
    """What an app did with a value in its epochs keys."""

    given: int
    epochs: int | None
    """None unless they were whole passes."""
    passes: int
    """Those of all its optimizers."""
    failed: bool


@dataclass(frozen=True)
class OwnRecording:
    """What a recording that seems to be of the app says of its epochs."""

    named: bool
    """Whether it has the app's name, and not only its keys."""
    settings: Mapping[str, Any]
    """The recorded values of the app's epochs keys."""
    changing: bool
    """Whether a client was seen to make another number of passes from one round to the next."""

    @classmethod
    def of(cls, trace: Trace, project: Project, configs: Configs) -> "OwnRecording | None":
        run = trace.run
        if run.source not in ("deployment", "simulation") or (run.config and not is_recording_of(project, run)):
            return None
        keys, fleet = configs.keys[EPOCHS], read_fleet(trace)
        names = [keys.named] if keys.named else keys.chosen
        settings = {name: run.config[name] for name in names if run.config.get(name) is not None}
        seen = fleet.values["inferred_epochs"] > 0
        changes = (np.diff(fleet.values["epochs"][seen]) != 0) & (np.diff(fleet.roster.owner[seen]) == 0)
        return cls(run.workload == project.name, settings, bool(changes.any()))


def find_epochs_means(
    plan: Plan,
    configs: Configs,
    data: AppData,
    source: SourceCode,
    recording: OwnRecording | None,
    count_passes: Callable[[], list[CountedPasses]],
) -> EpochsMeans:
    """The means that suit this app and plan. `count_passes` runs the app, so it is the last resort."""
    if EPOCHS in plan.kept or not data.training:
        return EpochsMeans()
    if EPOCHS.name in plan.insisted:
        recording = None
    keys, config = configs.keys[EPOCHS], configs.run_config()
    sent = {keys.value(record) for _, record in training_configs(data.training.unpack()[0])} - {None}
    may_shorten = source.breaks or not source.words.isdisjoint(_SHORTENING)
    if recording and (recording.named or may_shorten) and (plan.caps or (recording.changing and not sent)):
        return EpochsMeans("own")
    if recording and data.arrays.adds_epochs:
        return EpochsMeans("own")
    if data.arrays.may_stop:
        return EpochsMeans("derived") if recording else EpochsMeans(may_shorten=True)
    if "train" not in data.marks:
        return EpochsMeans(may_shorten="earlystopping" in source.words)
    loader = data.marks["train"]
    loops = loader.loops
    as_recorded = recording and set(plan.values[EPOCHS].tolist()) == {keys.value(recording.settings)}
    if recording and recording.named and as_recorded:
        return EpochsMeans("derived") if loops.may_stop else EpochsMeans("key", may_shorten=may_shorten)
    by_key = EpochsMeans("key", may_shorten=may_shorten or loops.may_stop, loader=loader)
    goes_by_key = not {*sent, keys.value(config)}.isdisjoint(loops.counts)
    if goes_by_key and not plan.caps and (as_recorded or not recording):
        return by_key
    counts = count_passes()
    if not counts or not all(each.passes for each in counts):
        return EpochsMeans()
    if all(each.epochs == each.given for each in counts):
        return by_key
    if loops.counts and any(each.failed for each in counts):  # It may have failed before its last pass.
        return by_key if goes_by_key else EpochsMeans()
    if passes := _fixed_passes(counts, loops):
        # Such a key is better set than worked around, and the advice names it.
        is_in_key = any(str(config[key]) == str(passes) for key in _doubtful_keys(configs))
        return EpochsMeans() if is_in_key else EpochsMeans("passes", passes, may_shorten, loader)
    if recording:
        return EpochsMeans("own")
    if loops.may_stop or any(each.epochs != each.passes for each in counts):  # Those are steps, or several models.
        return EpochsMeans("derived")
    return EpochsMeans(may_shorten=may_shorten)


def _fixed_passes(counts: Sequence[CountedPasses], loops: RunningLoops) -> int | None:
    """The app's epochs, if they are the same whatever it is given."""
    is_fixed = len({(each.epochs, each.passes) for each in counts}) == 1 and not loops.may_stop
    return counts[0].epochs if is_fixed else None


def _doubtful_keys(configs: Configs) -> list[str]:
    """The keys that may hold the epochs, in an app that has none that surely does."""
    keys = configs.keys[EPOCHS]
    return [] if keys.chosen or keys.named else keys_of(EPOCHS).candidates(configs.defaults)
