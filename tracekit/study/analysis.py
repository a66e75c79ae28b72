"""From a study's runs to its figures, all in the metric's own unit."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, reduce
from itertools import combinations
from typing import Any

import numpy as np

from tracekit.comparison import CurveDiff, compare_curves
from tracekit.format.trace import Curve
from tracekit.planning.factors import FACTORS
from tracekit.statistics.labels import Floats
from tracekit.statistics.metrics import Unit, best, converted, units_of
from tracekit.study.arms import EVERYTHING, REFERENCE, Arm, without
from tracekit.study.intervals import Interval, paired_interval
from tracekit.study.outcomes import Outcome
from tracekit.study.variation import Variation


@dataclass(frozen=True)
class Contrast:
    """The setting `b` minus the setting `a`."""

    a: str
    b: str
    scope: str
    interval: Interval
    twins: bool
    """Whether the two had the very same curves in every pair, so that the setting changed nothing."""


@dataclass(frozen=True)
class Analysis:
    """The first arm is the reference. Each arm has one outcome for each pair, in the same order."""

    metric: str
    arms: Sequence[Arm]
    outcomes: Mapping[str, Sequence[Outcome]]
    reason: str | None = None
    """Why the reference is a replay. `None` if it is the recorded run."""
    variation: Variation | None = None

    @cached_property
    def unit(self) -> Unit | None:
        return self._units[self.metric][REFERENCE, 0]

    @cached_property
    def sources(self) -> list[str]:
        """Each pair's trace."""
        return [run.source for run in self.outcomes[REFERENCE]]

    @cached_property
    def _units(self) -> dict[str, dict[tuple[str, int], Unit | None]]:
        """For each metric, the unit of each arm's and pair's curve, the reference's first. All replays have one."""
        runs = {(arm.name, pair): run for arm in self.arms for pair, run in enumerate(self.outcomes[arm.name])}
        units = {}
        for metric in self.metrics:
            curves = {place: run.curves[metric] for place, run in runs.items() if metric in run.curves}
            replays = [position for position, (arm, _) in enumerate(curves) if self.reason or arm != REFERENCE]
            units[metric] = dict(zip(curves, units_of(metric, list(curves.values()), replays), strict=True))
        return units

    @cached_property
    def metrics(self) -> list[str]:
        """The curves that every replay has, starting with the study's own."""
        replays = [run for arm in self.arms[1:] for run in self.outcomes[arm.name]]
        return [self.metric, *sorted(set.intersection(*(set(run.curves) for run in replays)) - {self.metric})]

    def curve(self, arm: str, pair: int, metric: str) -> Curve | None:
        """A run's curve in the reference's unit. A recorded run is cut where its replays end."""
        if (curve := self.outcomes[arm][pair].curves.get(metric)) is None:
            return None
        replayed = self.outcomes[self.arms[-1].name][pair].curves[metric]
        kept = curve.rounds <= replayed.rounds[-1]
        units = self._units[metric]
        return converted(Curve(curve.rounds[kept], curve.values[kept]), units[arm, pair], next(iter(units.values())))

    @cached_property
    def _curves(self) -> dict[str, list[Curve]]:
        pairs = range(len(self.outcomes[REFERENCE]))
        return {arm.name: [c for pair in pairs if (c := self.curve(arm.name, pair, self.metric))] for arm in self.arms}

    @cached_property
    def distances(self) -> dict[str, list[CurveDiff]]:
        """Each run beside the reference of its pair."""
        return {
            arm: [self._compare(a, b) for a, b in zip(self._curves[REFERENCE], curves, strict=True)]
            for arm, curves in self._curves.items()
        }

    @cached_property
    def _mean_curves(self) -> dict[str, Curve]:
        shared = reduce(np.intersect1d, (curve.rounds for curves in self._curves.values() for curve in curves))
        with np.errstate(over="ignore", invalid="ignore"):
            return {
                arm: Curve(shared, np.mean([curve.values[np.isin(curve.rounds, shared)] for curve in curves], axis=0))
                for arm, curves in self._curves.items()
            }

    def mse_of_means(self, a: str, b: str = REFERENCE) -> float:
        return _or_nan(self._compare(self._mean_curves[b], self._mean_curves[a]).mse)

    def _compare(self, a: Curve, b: Curve) -> CurveDiff:
        return compare_curves(self.metric, a, b, one_unit=True)

    def _mses(self, arm: str) -> Floats:
        mses = np.array([distance.mse for distance in self.distances[arm]], float)
        return np.where(np.isfinite(mses), mses, np.nan)

    def mse_by_run(self, arm: str) -> float:
        return _spread(distance.mse for distance in self.distances[arm])["mean"]

    def mean_gap(self, arm: str) -> float:
        return _spread(distance.mean_gap for distance in self.distances[arm])["mean"]

    def best_value(self, arm: str, pair: int, metric: str) -> float:
        found = (curve := self.curve(arm, pair, metric)) and best(metric, curve)
        return found[1] if found else math.nan

    def diverged(self, arm: str) -> int:
        """How many of the arm's runs have a NaN or an infinity in any curve."""
        runs = {run.path: run for run in self.outcomes[arm]}.values()
        return sum(any(not np.isfinite(curve.values).all() for curve in run.curves.values()) for run in runs)

    @cached_property
    def effects(self) -> dict[str, Interval]:
        """How much the MSE to the reference grows when each factor alone is left out, the largest first."""
        effects = {
            factor: paired_interval(self._mses(without(factor)) - self._mses(EVERYTHING), self.sources)
            for factor in FACTORS
            if without(factor) in self.outcomes
        }
        return dict(sorted(effects.items(), key=lambda item: (math.isnan(item[1].mean), -np.nan_to_num(item[1].mean))))

    @cached_property
    def contrasts(self) -> list[Contrast]:
        """Every two of the varied settings, paired by trace and seed."""
        if self.variation is None:
            return []
        settings = list(zip(self.variation.values, (self.outcomes[arm.name] for arm in self.arms), strict=True))
        contrasts = []
        for (a, xs), (b, ys) in combinations(settings, 2):
            pairs = list(zip(xs, ys, strict=True))
            twins = all(x.has_curves_of(y) for x, y in pairs)
            for scope, key in (("overall", "final"), ("worst client", "worst_client")):
                if all(getattr(run, key) is not None for run in (*xs, *ys)):
                    differences = (getattr(y, key) - getattr(x, key) for x, y in pairs)
                    contrasts.append(Contrast(a, b, scope, paired_interval(differences, self.sources), twins))
        return contrasts

    def to_dict(self, conclusions: Sequence[str]) -> dict[str, Any]:
        """The contents of `study.json`. A figure that could not be made is `None`."""
        names = [arm.name for arm in self.arms]
        comparisons = [
            {
                "a": c.a,
                "b": c.b,
                "scope": c.scope,
                **asdict(c.interval),
                "detectable": c.interval.excludes_zero,
                "same_runs": c.twins,
            }
            for c in self.contrasts
        ]
        document = {
            "metric": self.metric,
            "unit": self.unit,
            "ranking": list(self.effects),
            "effects": {name: {**asdict(e), "within_noise": not e.excludes_zero} for name, e in self.effects.items()},
            "reference": {"kind": "replay" if self.reason else "trace", "reason": self.reason},
            "arms": {arm.name: self._arm(arm) for arm in self.arms},
            "mse_matrix": {"arms": names, "values": [[self.mse_of_means(a, b) for a in names] for b in names]},
            "traces": list(dict.fromkeys(self.sources)),
            "conclusions": list(conclusions),
            "vary": self.variation and {**asdict(self.variation), "comparisons": comparisons},
        }
        return _finite(document)

    def _arm(self, arm: Arm) -> dict[str, Any]:
        # A recorded run is the reference of all of its trace's pairs, but counts once.
        pairs = {run.path: pair for pair, run in enumerate(self.outcomes[arm.name])}
        return {
            "title": arm.title,
            "panel": arm.panel,
            "runs": list(pairs),
            "mse_of_means": self.mse_of_means(arm.name),
            "mse_by_run": self.mse_by_run(arm.name),
            "mean_gap": self.mean_gap(arm.name),
            "best": {
                metric: _spread(self.best_value(arm.name, pair, metric) for pair in pairs.values())
                for metric in self.metrics
            },
        }


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value


def _spread(values: Iterable[float | None]) -> dict[str, float]:
    known = np.array([value for value in values if not math.isnan(_or_nan(value))], float)
    with np.errstate(over="ignore", invalid="ignore"):
        std = float(known.std(ddof=1)) if len(known) > 1 else math.nan
        return {"mean": float(known.mean()) if len(known) else math.nan, "std": std}


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
