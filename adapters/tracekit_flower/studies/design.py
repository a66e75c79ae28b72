"""From a study's call to its arms and pairs, and to the settings and key of each run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tracekit.errors import TracekitError
from tracekit.format import fingerprint
from tracekit.format.trace import Trace
from tracekit.planning import FACTORS, available_factors, plan
from tracekit.planning.factors import SCALARS, Names, choose_factors, named_to_leave
from tracekit.planning.fleet import knows
from tracekit.seeds import derive_seed
from tracekit.study.arms import REFERENCE, Arm, Variation, chosen_arms, factor_arms
from tracekit_flower.config import parse_overrides
from tracekit_flower.replays.preparation import Prepared, plan_options, prepare
from tracekit_flower.replays.settings import Settings
from tracekit_flower.studies.keys import digest, workload_key

log = logging.getLogger("tracekit")
_FIXABLE = [scalar.field for scalar in SCALARS if scalar.has_flags]
# What --vary can change besides the run config. For these, `none` is the replay's default.
_VARIABLE = {"strategy": str, **dict.fromkeys(_FIXABLE, int), "fraction": float, "deadline": float}
_RUN_CONFIG = "run-config."


@dataclass(frozen=True)
class Pair:
    """A trace and a seed. Every arm runs once on it, from the same initial model."""

    source: int
    seed: int
    model_seed: int


@dataclass(frozen=True)
class Cell:
    """One arm's run on one pair. Cells with equal keys would give the same run."""

    key: str
    rounds: int
    settings: Mapping[str, Any]
    notes: tuple[str, ...]


def make_pairs(traces: Sequence[Trace], seeds: int, settings: Settings) -> list[Pair]:
    """More seeds or more traces only add pairs, so the runs that were made stay of use."""
    pairs = []
    for source, trace in enumerate(traces):
        name = fingerprint(trace)
        for number in range(seeds):
            seed = other_seed(trace, settings.seed or 0, name, number)
            known = (settings.model_seed, trace.run.model_seed, seed)
            pairs.append(Pair(source, seed, next(each for each in known if each is not None)))
    return pairs


def other_seed(trace: Trace, seed: int, *purpose: str | int) -> int:
    """A seed that fits any library's generator, and is not one of the trace's."""
    seed = derive_seed(seed, "study", *purpose) % 2**31
    return other_seed(trace, seed) if seed in (trace.run.seed, trace.run.model_seed) else seed


def arms_for_factors(traces: Sequence[Trace], settings: Settings, wanted: Names) -> list[Arm]:
    """The reference, as it is run if it has to be a replay, and then the other arms."""
    each = [{*available_factors(trace), *["timing"] * bool(settings.timing_from)} for trace in traces]
    if partly := [factor for factor in FACTORS if factor in set.union(*each) - set.intersection(*each)]:
        log.warning("Not every trace has %s, so the study leaves that out.", ", ".join(partly))
    available = [factor for factor in FACTORS if factor in set.intersection(*each)]
    factors, _ = choose_factors(available, settings.only, settings.exclude, {})
    left = named_to_leave(settings.leave, settings.only, {})
    factors = tuple(factor for factor in factors if factor not in left)
    if settings.deadline is None:
        # With no deadline the clock changes nothing that a metric could show.
        factors = tuple(factor for factor in factors if factor != "timing")
    for flag, factor, value in (("--deadline", "timing", settings.deadline), ("--labels", "labels", settings.labels)):
        if value is not None and factor not in factors:
            raise TracekitError(f"{flag} needs the factor {factor}, which is turned off or which a trace lacks.")
    if not factors:
        raise TracekitError("There is no factor to study. `tracekit show` lists what a trace knows of its clients.")
    counts = all(knows(trace, "label_counts") for trace in traces) and settings.labels != "distinct"
    seeded = any(trace.run.model_seed is not None for trace in traces)
    arms = chosen_arms(factor_arms(factors, counts=counts, model_seed=seeded), wanted)
    return [Arm(REFERENCE, "Reference replay", None, factors), *arms]


def arms_for_variation(variation: Variation, settings: Settings) -> list[Arm]:
    """One arm for each value. The first stands where a study of factors has its reference."""
    arms: list[Arm] = []
    name = variation.key.replace("-", "_")
    for number, text in enumerate(variation.values, 1):
        if name in _VARIABLE:
            if getattr(settings, name) is not None:
                raise TracekitError(f"--{variation.key} and --vary {variation.key} contradict each other. Drop one.")
            try:
                changes = {name: None if text.lower() == "none" else _VARIABLE[name](text)}
            except ValueError:
                kind = "a whole number" if _VARIABLE[name] is int else "a number"
                raise TracekitError(f"--vary {variation.key}: {text!r} is not {kind}, or none.") from None
        else:
            varied = parse_overrides(f"{variation.key.removeprefix(_RUN_CONFIG)}={text}")
            changes = {"run_config": parse_overrides(settings.run_config) | varied}
        title = text if name == "strategy" else f"{variation.key}={text}"
        arms.append(Arm(f"setting-{number}" if arms else REFERENCE, title, changes=changes))
    return arms


def check_variation(variation: Variation, cells: Mapping[str, Sequence[Cell]], described: Mapping[str, Any]) -> None:
    """Refuse a variation whose arms would all run the same thing. `described` is the first arm's workload."""
    key = variation.key.removeprefix(_RUN_CONFIG)
    # An app's description leaves out the keys that a replay sets itself.
    if variation.key.replace("-", "_") not in _VARIABLE and key not in described["config"]:
        raise TracekitError(
            f"--vary {variation.key}: the replay sets that key itself, so every arm would run the same thing. "
            "Vary epochs or batch-size under those names, and set the rounds and the fleet with --rounds and --clients."
        )
    if len({tuple(cell.key for cell in row) for row in cells.values()}) == 1:
        reason = "they mean the same"
        if key == "deadline":
            reason = "no client would miss the deadline, or the same ones would"
        elif "none" in map(str.lower, variation.values):
            reason = f"none is the trace's own {key} or, if it has none, the replay's default, and that is the same"
        raise TracekitError(
            f"--vary {variation.key}: {' and '.join(variation.values)} would run the same thing, since {reason}. "
            "Choose values that differ."
        )


class Design:
    """Works out each run's settings and key. A workload is prepared once, since an app may be slow to load."""

    def __init__(self, traces: Sequence[Trace], settings: Settings) -> None:
        self.traces, self.settings = traces, settings
        self._prepared: dict[str, tuple[Prepared, Any, str]] = {}

    def cell(self, arm: Arm, pair: Pair, *, own_seed: bool = False) -> Cell:
        trace = self.traces[pair.source]
        seed = other_seed(trace, pair.seed, "reference") if own_seed else pair.seed
        model_seed = other_seed(trace, pair.seed, "model") if arm.fresh_model else pair.model_seed
        settings = replace(Settings(**arm.settings(vars(self.settings))), seed=seed, model_seed=model_seed)
        prepared, classes, key = self._prepare(pair.source, settings)
        options = plan_options(replace(settings, rounds=prepared.plan.rounds))
        made = plan(trace, classes=classes, app_values={} if settings.app else None, **options)
        # What an app's own defaults stand in for is noted rightly by the plan that was prepared with them.
        notes = prepared.plan.notes if settings.app else made.notes
        notes = (*notes, *prepared.differences.before(made))
        return Cell(digest(key, made.parent, made.digest(), model_seed), made.rounds, vars(settings), notes)

    def described(self, source: int, arm: Arm) -> dict[str, Any]:
        """The workload and data set of that trace's runs."""
        return self._prepare(source, Settings(**arm.settings(vars(self.settings))))[0].workload.describe()

    def _prepare(self, source: int, settings: Settings) -> tuple[Prepared, Any, str]:
        others = vars(replace(settings, model_seed=None))
        # An app keeps its own value of a scalar factor unless the trace or the settings have one: another workload.
        fixed = [bool(settings.app) and others[name] is not None for name in _FIXABLE]
        planned = plan_options(settings)
        name = repr((source, fixed, [value for name, value in others.items() if name not in planned]))
        if name not in self._prepared:
            prepared = prepare(self.traces[source], settings)
            self._prepared[name] = prepared, prepared.workload.classes(), workload_key(settings, prepared)
        return self._prepared[name]
