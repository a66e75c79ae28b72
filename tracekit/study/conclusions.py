"""A study's findings in plain words."""

import math

from tracekit.planning.factors import SCALARS
from tracekit.statistics.metrics import higher_is_better
from tracekit.study.analysis import Analysis
from tracekit.study.arms import ALGORITHM_1, BLIND, EVERYTHING, FOUR
from tracekit.study.results import LEAST_PAIRS, Contrast, Interval
from tracekit.units import points, squared_points
from tracekit.wording import counted, rough

# What to record in order to have each factor.
_RECORDS = {scalar.name: scalar.plural for scalar in SCALARS} | {
    "epochs": "local epochs",
    "volume": "volumes",
    "labels": "label counts",
    "participation": "participation schedule",
    "timing": "clients' speeds",
}
_STAND_IN = (
    "Clients trained on stand-in data with their own label mixes. Differences in features between sites, such as "
    "cameras or scanners, are not replayed, and may favour another setting."
)


def conclusions(analysis: Analysis) -> list[str]:
    """Sentences that say which arms failed, and what is worth recording or which setting wins."""
    failed = [
        f"The arm {arm.title} failed, so nothing here rests on it. The same command tries it again. The cause: "
        + " ".join(arm.cause.split())
        for arm in analysis.failed.values()
    ]
    if analysis.variation and len(analysis.arms) == 1:
        return [*failed, f"Only {analysis.arms[0].title} finished, so no settings are compared."]
    return [*failed, *_findings(analysis)]


def _findings(analysis: Analysis) -> list[str]:
    diverged = [
        f"{arm.title} diverged (NaN or infinity) in {counted(runs, 'run')}. The figures leave those values out."
        for arm in analysis.arms
        if (runs := analysis.diverged(arm.name))
    ]
    if analysis.variation is None:
        return [*_worth_recording(analysis), *_closeness(analysis), *diverged]
    sentences = [_verdict(analysis, c) for c in analysis.contrasts if c.scope == "overall" or not c.same_runs]
    if higher_is_better(analysis.metric) is None:
        sentences.append(
            f"The name {analysis.metric} does not tell which way is better, so no winner and no worst client is named."
        )
    elif all(contrast.scope == "overall" for contrast in analysis.contrasts):
        sentences.append(f"The worst client is unknown, because clients did not evaluate {analysis.metric} themselves.")
    return [*sentences, *diverged, _STAND_IN]


def _worth_recording(analysis: Analysis) -> list[str]:
    scale = squared_points(1, analysis.unit)
    suffix = " squared points" if analysis.unit else ""
    sentences, alike, unclear, unjudged, unseen = [], [], [], [], []
    unverified = {factor for run in analysis.outcomes.get(EVERYTHING, ()) for factor in run.run.unverified_factors}
    for factor, effect in analysis.effects.items():
        what, size = _RECORDS.get(factor, factor), rough(abs(effect.mean) * scale) + suffix
        if math.isnan(effect.low):
            unjudged.append(effect)
        elif factor in unverified and not effect.excludes_zero:
            unseen.append(what)
        elif effect.all_zero:
            alike.append(what)
        elif not effect.excludes_zero:
            unclear.append(what)
        elif effect.mean > 0:
            sentences.append(f"Record the {what}: leaving that out adds {size} to the MSE ({_range(effect, scale)}).")
        else:
            sentences.append(f"Leaving out the {what} lowered the MSE, by {size} ({_range(effect, -scale)}).")
    if unclear:
        more = "seeds" if len(set(analysis.sources)) == 1 else "traces"
        sentences.append(
            f"Within noise: {', '.join(unclear)}. These runs do not show that recording them pays; more {more} might."
        )
    if alike:
        sentences.append(f"No effect at all on this fleet: {', '.join(alike)}.")
    if unseen:
        sentences.append(f"Not judged, since the replays were not seen to apply them: {', '.join(unseen)}.")
    if unjudged:
        sentences.append(_too_few(min(unjudged, key=lambda effect: effect.pairs)))
    return sentences


def _closeness(analysis: Analysis) -> list[str]:
    ran = analysis.arm_results

    def distance(arm: str) -> str:
        gap, _, mse = ran[arm].distances(analysis.unit)
        return f"{gap}{' points' if analysis.unit else ''} (MSE {mse})"

    sentences = []
    if BLIND in ran and EVERYTHING in ran:
        sentences.append(
            f"In {analysis.metric}, a blind simulation is off by {distance(BLIND)} on average, "
            f"and a replay with everything by {distance(EVERYTHING)}."
        )
    if ALGORITHM_1 in ran:
        factors = next(arm.factors for arm in analysis.arms if arm.name == ALGORITHM_1)
        alike = [arm.name for arm in analysis.arms[1:] if arm.factors == factors and arm.name in (FOUR, EVERYTHING)]
        exact = f", and with exact label counts by {distance(alike[0])}" if alike else ""
        sentences.append(
            f"With only each client's number of labels (Algorithm 1) a replay is off by {distance(ALGORITHM_1)}{exact}."
        )
    return sentences


def _verdict(analysis: Analysis, contrast: Contrast) -> str:
    scale = points(1, analysis.unit)
    key = analysis.variation.key if analysis.variation else ""
    where = "Overall" if contrast.scope == "overall" else "For the worst client"
    a, b = (value if key == "strategy" else f"{key}={value}" for value in (contrast.a, contrast.b))
    if contrast.same_runs:
        return (
            f"{a} and {b} ran the same thing, to the last digit of every curve, so there is no detectable difference. "
            "Either they mean the same on this fleet, or the setting is not used."
        )
    if math.isnan(contrast.low):
        return f"{where}, {a} against {b}: {_too_few(contrast)}"
    if contrast.pairs < len(analysis.sources):
        where += f", in the {contrast.pairs} of {len(analysis.sources)} pairs in which neither diverged"
    if contrast.all_zero:
        return f"{where}, there is no detectable difference between {a} and {b}: their scores are equal."
    if not contrast.detectable:
        spread = f"the second minus the first: {_range(contrast, scale)}"
        return f"{where}, there is no detectable difference between {a} and {b} ({spread})."
    higher, lower = (b, a) if contrast.mean > 0 else (a, b)
    size = rough(abs(contrast.mean) * scale) + (" points" if analysis.unit else "")
    spread = _range(contrast, math.copysign(scale, contrast.mean))
    direction = higher_is_better(analysis.metric)
    if direction is None:
        return f"{where}, {analysis.metric} is higher with {higher} than with {lower}, by {size} ({spread})."
    winner, loser = (higher, lower) if direction else (lower, higher)
    return f"{where}, {winner} beats {loser} by {size} in {analysis.metric} ({spread})."


def _range(interval: Interval, scale: float) -> str:
    low, high = sorted((interval.low * scale, interval.high * scale))
    return f"95% interval {rough(low)} to {rough(high)}"


def _too_few(interval: Interval) -> str:
    if interval.pairs >= LEAST_PAIRS:
        return "Only one trace has runs that did not diverge, which cannot tell a difference from noise."
    pairs = counted(interval.pairs, "pair")
    return f"{pairs} of runs cannot tell a difference from noise. It takes {LEAST_PAIRS}: raise --seeds."
