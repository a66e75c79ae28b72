"""What a metric's name and values tell about it: which way is better, and in which unit it is kept."""

import re
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tracekit.errors import TracekitError
from tracekit.format.trace import Curve
from tracekit.units import PERCENT, Unit, converted

# The groups of a round's metrics, from the most telling to the least.
GROUPS = ("central", "evaluate", "train")


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\b({'|'.join(patterns)})\d*\b")


# Scores from 0 to 1, which people also keep in percent.
_ACCURACIES = _any_of(
    r"\w*accuracy|accuracies|b?acc|top ?\d+|f1|f ?score|f ?measure|precision|recall|sensitivity|specificity|tpr|tnr",
    r"auc|auroc|aupr|auprc|(roc|pr)auc|dice|dsc|m?iou|jaccard|c ?index|concordance|exact match|(hit|success) rate",
)
_ERROR_RATES = _any_of(r"top ?\d+ err(or)?|classification error|misclassification|fpr|fnr")
_CORRELATIONS = _any_of("mcc|matthews|kappa|ssim|pearsonr?|spearmanr?")
_SCORES = _any_of(
    r"reward|r2|r squared|explained variance|bleu|rouge ?l?|meteor|m?ap|ndcg|mrr|psnr|correct",
    r"^((val|validation|test|train|eval|mean|avg) )*score$",
)
_COSTS = _any_of(
    r"\w*loss|errors?|err|r?mse|mae|s?mape|nll|b?ce|cross ?entropy|perplexity|ppl|brier|ece|[wc]er|fid|hausdorff|hd95"
)
_DURATIONS = _any_of("time|seconds|duration|latency")
# These make a metric into something else: `accuracy_std` is no accuracy, and `loss_scale` no loss.
_DERIVED = _any_of(
    r"std|stdev|var|(?<!explained )variance|gap|diff|delta|drop|change|gain|ratio|scale|weight|threshold|count",
    r"neg(ative)?(?! log)|mixed",
)
# A weighted mean of perfect scores can come out a rounding error above the top of the scale.
_ROUNDING = 1 + 1e-6


def _words(name: str) -> str:
    short = re.sub(r"^(central|train|evaluate)\.", "", name)
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", short).lower().strip()


def higher_is_better(name: str) -> bool | None:
    """True for well-known scores, False for well-known costs, and None where the name does not tell.

    >>> higher_is_better("central.c_index"), higher_is_better("train.dice_loss"), higher_is_better("central.sparsity")
    (True, False, None)
    """
    words = _words(name)
    if _DERIVED.search(words):
        return None
    if _COSTS.search(words) or _ERROR_RATES.search(words):
        return False
    score = any(kind.search(words) for kind in (_ACCURACIES, _CORRELATIONS, _SCORES))
    if is_duration(name):
        return None if score else False
    return score or None


def is_duration(name: str) -> bool:
    """Whether the name is that of a time, which differs between runs that are otherwise the same."""
    return bool(_DURATIONS.search(_words(name)))


def is_accuracy(name: str) -> bool:
    """Whether the name is that of a score which people keep as a fraction or in percent.

    >>> is_accuracy("central.test_acc"), is_accuracy("train.dice_loss")
    (True, False)
    """
    return bool(higher_is_better(name) and _ACCURACIES.search(_words(name)))


def unit_of(name: str, values: ArrayLike) -> Unit | None:
    """How an accuracy or an error rate is kept. None for other metrics, and where the values do not tell."""
    numbers, words = np.asarray(values, float), _words(name)
    finite = numbers[np.isfinite(numbers)]
    share = is_accuracy(name) or (higher_is_better(name) is False and _ERROR_RATES.search(words))
    if not share or not finite.size or finite.min() < 0 or finite.max() > PERCENT * _ROUNDING:
        return None
    return "percent" if finite.max() > _ROUNDING else "fraction"


def units_of(name: str, curves: Sequence[Curve], alike: Collection[int] = ()) -> list[Unit | None]:
    """Each curve's unit, seen beside the others. Those at the positions `alike` are known to have one unit.

    A run that never gets above 1% looks like a fraction. It is not one if it begins as a curve in percent does.
    """
    units = [unit_of(name, curve.values) for curve in curves]
    in_percent = [curve for curve, unit in zip(curves, units, strict=True) if unit == "percent"]
    for position, curve in enumerate(curves):
        if units[position] == "fraction" and any(_begin_alike(curve, other) for other in in_percent):
            units[position] = "percent"
    if any(units[position] == "percent" for position in alike):
        for position in alike:
            units[position] = units[position] and "percent"
    return units


def _begin_alike(a: Curve, b: Curve) -> bool:
    shared, in_a, in_b = np.intersect1d(a.rounds, b.rounds, return_indices=True)
    return bool(len(shared) and 0 < a.values[in_a[0]] / 3 <= b.values[in_b[0]] <= a.values[in_a[0]] * 3)


def value_range(name: str, values: ArrayLike, unit: Unit | None) -> tuple[float, float] | None:
    """The least and the most that a metric with these values can be, if it has such bounds."""
    if unit:
        return 0, converted(PERCENT, "percent", unit)
    correlation = higher_is_better(name) and _CORRELATIONS.search(_words(name))
    return (-1, 1) if correlation and (np.abs(values) <= _ROUNDING).all() else None


def best(name: str, curve: Curve) -> tuple[int, float] | None:
    """The first round with the best finite value, and that value. None with no such value, or no known direction."""
    finite, higher = np.flatnonzero(np.isfinite(curve.values)), higher_is_better(name)
    if not finite.size or higher is None:
        return None
    position = finite[(np.argmax if higher else np.argmin)(curve.values[finite])]
    return int(curve.rounds[position]), float(curve.values[position])


def find_metric(wanted: str, names: Collection[str]) -> str:
    """The one of `names` that is `wanted`, with or without its group: `accuracy` finds `central.accuracy`."""
    if wanted in names:
        return wanted
    found = [name for name in names if name.partition(".")[2] == wanted]
    if len(found) > 1:
        raise TracekitError(f"{wanted!r} could be {' or '.join(found)}. Give the whole name.")
    if not found:
        choice = f"Choose from {', '.join(list(names)[:20])}." if names else "No round has a metric."
        raise TracekitError(f"There is no curve named {wanted!r}. {choice}")
    return found[0]
