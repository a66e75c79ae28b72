"""From a study's runs to its results and its tables, all in the metric's own unit."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import combinations
from typing import Any

import numpy as np
from scipy.special import stdtrit

from tracekit.comparison.curves import CurveDiff, compare_curves
from tracekit.errors import TracekitError
from tracekit.format.columns import Choice, Ints, Mask, expect
from tracekit.format.trace import Curve, Trace
from tracekit.planning.factors import FACTORS
from tracekit.schema import Run
from tracekit.statistics.fleet import Floats
from tracekit.statistics.metrics import GROUPS, best, higher_is_better, is_accuracy, is_duration, unit_of, units_of
from tracekit.statistics.rounds import row_rounds
from tracekit.study.arms import EVERYTHING, REFERENCE, Arm, Variation, without
from tracekit.study.results import (
    LEAST_PAIRS,
    ArmResult,
    Best,
    Contrast,
    Effect,
    FailedArm,
    Interval,
    Matrix,
    Reference,
    StudyResults,
    VariedSetting,
)
from tracekit.units import Unit, converted


@dataclass(frozen=True)
class RunOutcome:
    """What a study keeps of one run."""

    path: str
    source: str
    """The trace that it was built from."""
    run: Run
    curves: Mapping[str, Curve]
    final: float
    """The metric's mean over the last tenth of the rounds, which is steadier than its last value."""
    worst_client: float | None
    """The same for the client that did worst in federated evaluation, if there was any, and worse is known."""

    def has_curves_of(self, other: "RunOutcome") -> bool:
        """Whether both runs have the same curve of every metric but times, to the last digit."""
        return self.curves.keys() == other.curves.keys() and all(
            np.array_equal(curve, other.curves[name], equal_nan=True)
            for name, curve in self.curves.items()
            if not is_duration(name)
        )


def choose_metric(wanted: str | None, names: Collection[str], recorded: Collection[str] = ()) -> str:
    """One of the curves `names`: central if there is one, else federated. By default an accuracy, else a loss.

    Among those, one that was also `recorded` comes first, so that the recorded run can be the reference.
    """
    found = [name for name in names if wanted in (None, name, name.partition(".")[2])]
    if not names:
        raise TracekitError("The runs report no metric, so there is nothing to compare. Have the app evaluate.")
    if not found:
        raise TracekitError(f"--metric: the runs have no curve {wanted!r}. Choose from {', '.join(list(names)[:20])}.")

    def preference(name: str) -> tuple[bool | int | str, ...]:
        group, _, short = name.partition(".")
        accuracy = is_accuracy(name)
        neither = not accuracy and "loss" not in short.lower()
        among_equals = (not accuracy, GROUPS.index(group), short != "accuracy", name)
        return group == "train", neither, name not in recorded, *among_equals

    return min(found, key=preference)


def outcome(trace: Trace, path: str, source: str, metric: str) -> RunOutcome:
    if metric not in trace.curves:
        raise TracekitError(f"The run {path} has no curve {metric}, though other runs do. Choose another --metric.")
    rounds, values = trace.curves[metric]
    with np.errstate(over="ignore", invalid="ignore"):
        final = float(values[_last_tenth(rounds)].mean())
        return RunOutcome(path, source, trace.run, trace.curves, final, _worst_client(trace, metric))


def _last_tenth(rounds: Ints) -> Mask:
    return rounds > rounds[-1] - max(rounds[-1] // 10, 1)


def _worst_client(trace: Trace, metric: str) -> float | None:
    table = trace.client_round_table
    metrics = table.maps("metrics")
    values, rows = expect(metrics.values, Choice).numbers("number"), metrics.owners
    usable = values.mask & table.text("phase").equals("evaluate")[rows]
    name = _clients_name(metric, [metrics.keys.names[code] for code in np.unique(metrics.keys.codes[usable])])
    higher = higher_is_better(metric)
    if name is None or higher is None:
        return None
    usable &= metrics.keys.equals(name)
    rows, scores = rows[usable], values.values[usable]
    scores = converted(scores, unit_of(name, scores), unit_of(metric, trace.curves[metric].values))
    late = _last_tenth(row_rounds(trace)[rows])
    clients = table.text("id").codes[rows[late]]
    turns = np.bincount(clients)
    means = np.bincount(clients, scores[late])[turns > 0] / turns[turns > 0]
    worst = float(means.min() if higher else means.max())
    return worst if math.isfinite(worst) else math.nan


def _clients_name(metric: str, names: Sequence[str]) -> str | None:
    """What the clients call `metric`. Apps often say `accuracy` on the server and `eval_acc` on a client."""
    short = metric.partition(".")[2]
    if short in names:
        return short
    for kind in ("acc", "loss"):
        alike = [name for name in names if kind in name.lower()]
        if kind in short.lower() and len(alike) == 1:
            return alike[0]
    return None


@dataclass(frozen=True)
class Analysis:
    """The figures of a whole study. The first arm is the reference, and each arm has an outcome for each pair."""

    metric: str
    arms: Sequence[Arm]
    outcomes: Mapping[str, Sequence[RunOutcome]]
    reason: str | None = None
    """Why the reference is a replay. `None` if it is the recorded run."""
    variation: Variation | None = None
    failed: Mapping[str, FailedArm] = field(default_factory=dict)
    """The arms that are left out of all the above."""

    def to_dict(self, conclusions: Sequence[str]) -> dict[str, Any]:
        """The contents of `study.json`."""
        names, vary = [arm.name for arm in self.arms], None
        if self.variation:
            vary = VariedSetting(key=self.variation.key, values=list(self.variation.values), comparisons=self.contrasts)
        return StudyResults(
            metric=self.metric,
            unit=self.unit,
            ranking=list(self.effects),
            effects=self.effects,
            reference=Reference(kind="replay" if self.reason else "trace", reason=self.reason),
            arms=self.arm_results,
            mse_matrix=Matrix(arms=names, values=[[self._mse_of_means(a, b) for b in names] for a in names]),
            traces=list(dict.fromkeys(self.sources)),
            conclusions=list(conclusions),
            vary=vary,
            failed=dict(self.failed),
        ).model_dump()

    @cached_property
    def arm_results(self) -> dict[str, ArmResult]:
        results = {}
        for arm in self.arms:
            # A recorded run is the reference of all of its trace's pairs, but counts once.
            pairs = {run.path: pair for pair, run in enumerate(self.outcomes[arm.name])}
            results[arm.name] = ArmResult(
                title=arm.title,
                panel=arm.panel,
                runs=list(pairs),
                mse_of_means=self._mse_of_means(REFERENCE, arm.name),
                mse_by_run=_spread(distance.mse for distance in self.distances[arm.name]).mean,
                mean_gap=_spread(distance.mean_gap for distance in self.distances[arm.name]).mean,
                best={
                    metric: _spread(self.best_value(arm.name, pair, metric) for pair in pairs.values())
                    for metric in self.metrics
                },
            )
        return results

    @cached_property
    def effects(self) -> dict[str, Effect]:
        """How much the MSE to the reference grows when each factor alone is left out, the largest first."""
        effects = {}
        for factor in FACTORS:
            if without(factor) in self.outcomes and EVERYTHING in self.outcomes:
                interval = paired_interval(self._mses(without(factor)) - self._mses(EVERYTHING), self.sources)
                effects[factor] = Effect(**dict(interval), within_noise=not interval.excludes_zero)
        return dict(sorted(effects.items(), key=lambda item: (math.isnan(item[1].mean), -np.nan_to_num(item[1].mean))))

    @cached_property
    def contrasts(self) -> list[Contrast]:
        """Every two of the varied settings, paired by trace and seed."""
        if self.variation is None:
            return []
        settings = zip(self.variation.values, (self.outcomes[arm.name] for arm in self.arms), strict=True)
        contrasts = []
        for (a, xs), (b, ys) in combinations(settings, 2):
            pairs = list(zip(xs, ys, strict=True))
            same = all(x.has_curves_of(y) for x, y in pairs)
            for scope, key in (("overall", "final"), ("worst client", "worst_client")):
                if all(getattr(run, key) is not None for run in (*xs, *ys)):
                    found = paired_interval((getattr(y, key) - getattr(x, key) for x, y in pairs), self.sources)
                    contrasts.append(
                        Contrast(a=a, b=b, scope=scope, **dict(found), detectable=found.excludes_zero, same_runs=same)
                    )
        return contrasts

    @cached_property
    def distances(self) -> dict[str, list[CurveDiff]]:
        """Each run beside the reference of its pair."""
        references = self._curves[REFERENCE]
        return {
            arm: [compare_curves(self.metric, a, b, one_unit=True) for a, b in zip(references, curves, strict=True)]
            for arm, curves in self._curves.items()
        }

    @cached_property
    def sources(self) -> list[str]:
        """Each pair's trace."""
        return [run.source for run in self.outcomes[REFERENCE]]

    @cached_property
    def metrics(self) -> list[str]:
        """The curves that every replay has, starting with the study's own."""
        replays = [run for arm in self.arms[1:] or self.arms for run in self.outcomes[arm.name]]
        return [self.metric, *sorted(set.intersection(*(set(run.curves) for run in replays)) - {self.metric})]

    @property
    def unit(self) -> Unit | None:
        return self._units[self.metric][REFERENCE, 0]

    def curve(self, arm: str, pair: int, metric: str) -> Curve | None:
        """A run's curve in the reference's unit. A recorded run is cut where its replays end."""
        curve = self.outcomes[arm][pair].curves.get(metric)
        if curve is None:
            return None
        replayed = self.outcomes[self.arms[-1].name][pair].curves[metric]
        kept = curve.rounds <= replayed.rounds[-1]
        units = self._units[metric]
        return Curve(curve.rounds[kept], converted(curve.values[kept], units[arm, pair], next(iter(units.values()))))

    def best_value(self, arm: str, pair: int, metric: str) -> float:
        curve = self.curve(arm, pair, metric)
        found = best(metric, curve) if curve else None
        return found[1] if found else math.nan

    def diverged(self, arm: str) -> int:
        """How many of the arm's runs have a NaN or an infinity in any curve."""
        runs = {run.path: run for run in self.outcomes[arm]}.values()
        return sum(any(not np.isfinite(curve.values).all() for curve in run.curves.values()) for run in runs)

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
    def _curves(self) -> dict[str, list[Curve]]:
        pairs = range(len(self.sources))
        return {arm.name: [c for pair in pairs if (c := self.curve(arm.name, pair, self.metric))] for arm in self.arms}

    @cached_property
    def _mean_curves(self) -> dict[str, Curve]:
        shared = reduce(np.intersect1d, (curve.rounds for curves in self._curves.values() for curve in curves))
        with np.errstate(over="ignore", invalid="ignore"):
            return {
                arm: Curve(shared, np.mean([curve.values[np.isin(curve.rounds, shared)] for curve in curves], axis=0))
                for arm, curves in self._curves.items()
            }

    def _mse_of_means(self, a: str, b: str) -> float:
        mse = compare_curves(self.metric, self._mean_curves[a], self._mean_curves[b], one_unit=True).mse
        return math.nan if mse is None else mse

    def _mses(self, arm: str) -> Floats:
        mses = np.array([distance.mse for distance in self.distances[arm]], float)
        return np.where(np.isfinite(mses), mses, np.nan)


def analysis_of(
    metric: str,
    arms: Sequence[Arm],
    outcomes: Mapping[str, Sequence[RunOutcome]],
    reason: str | None,
    variation: Variation | None,
    failures: Mapping[str, str],
) -> Analysis:
    """The analysis of the arms that have no cause among the `failures`. The first of those is the reference."""
    finished = [arm for arm in arms if arm.name not in failures]
    if variation:
        values = (value for value, arm in zip(variation.values, arms, strict=True) if arm.name not in failures)
        variation = replace(variation, values=tuple(values))
    names = {arm.name: arm.name for arm in arms}
    if REFERENCE in failures:
        names |= {REFERENCE: "setting-1", finished[0].name: REFERENCE}
    failed = {
        names[arm.name]: FailedArm(title=arm.title, cause=failures[arm.name]) for arm in arms if arm not in finished
    }
    renamed = [replace(arm, name=names[arm.name]) for arm in finished]
    return Analysis(metric, renamed, {names[arm]: runs for arm, runs in outcomes.items()}, reason, variation, failed)


def _spread(values: Iterable[float | None]) -> Best:
    """The mean and the standard deviation of the values that are known."""
    known = np.array([value for value in values if value is not None and not math.isnan(value)])
    with np.errstate(over="ignore", invalid="ignore"):
        std = known.std(ddof=1) if len(known) > 1 else math.nan
        return Best(mean=known.mean() if len(known) else math.nan, std=std)


def paired_interval(differences: Iterable[float], traces: Sequence[Hashable]) -> Interval:
    """Student's t interval, given each pair's difference and trace. Pairs with no finite difference are left out.

    With one trace it is over the seeds. With several it is over the traces' means: the seeds of one trace share its
    fleet and its recorded run, so they are not independent evidence about other traces.

    >>> round(paired_interval([1, 2, 3], "aaa").high, 2), round(paired_interval([1, 1, 2, 2, 3, 3], "aabbcc").high, 2)
    (4.48, 4.48)
    """
    by_trace: dict[Hashable, list[float]] = {}
    for value, trace in zip(differences, traces, strict=True):
        if math.isfinite(value):
            by_trace.setdefault(trace, []).append(value)
    kept = [value for values in by_trace.values() for value in values]
    with np.errstate(over="ignore", invalid="ignore"):
        samples = np.array([np.mean(values) for values in by_trace.values()] if len(set(traces)) > 1 else kept)
        mean = float(samples.mean()) if kept else math.nan
        reach = math.nan
        if len(kept) >= LEAST_PAIRS and len(samples) > 1:
            reach = float(stdtrit(len(samples) - 1, 0.975) * samples.std(ddof=1) / math.sqrt(len(samples)))
    return Interval(mean=mean, low=mean - reach, high=mean + reach, pairs=len(kept), traces=len(by_trace))


def run_rows(analysis: Analysis) -> list[dict[str, Any]]:
    """The rows of `runs.csv`: one for each arm and pair."""
    return [
        {
            "arm": arm.name,
            "title": arm.title,
            "pair": pair + 1,
            "trace": run.source,
            "run": run.path,
            "seed": run.run.seed,
            "model_seed": run.run.model_seed,
            "metric": analysis.metric,
            "mse": distance.mse,
            "mean_gap": distance.mean_gap,
            "last": distance.last.b,
            **({"final": run.final, "worst_client": run.worst_client} if analysis.variation else {}),
            **{f"best.{metric}": analysis.best_value(arm.name, pair, metric) for metric in analysis.metrics},
        }
        for arm in analysis.arms
        for pair, (run, distance) in enumerate(
            zip(analysis.outcomes[arm.name], analysis.distances[arm.name], strict=True)
        )
    ]


def curve_rows(analysis: Analysis) -> list[dict[str, Any]]:
    """The rows of `curves.csv`: one for each arm, pair, metric and round."""
    return [
        {"arm": arm.name, "pair": pair + 1, "metric": metric, "round": round, "value": value}
        for arm in analysis.arms
        for pair in range(len(analysis.outcomes[arm.name]))
        for metric in analysis.metrics
        if (curve := analysis.curve(arm.name, pair, metric))
        for round, value in zip(curve.rounds.tolist(), curve.values.tolist(), strict=True)
    ]
