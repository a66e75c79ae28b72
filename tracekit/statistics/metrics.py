"""What a metric's name and values tell about it: which way is better, and in which unit it is kept."""

import re
from collections.abc import Collection
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tracekit.errors import TracekitError
from tracekit.trace import Curve

Unit = Literal["fraction", "percent"]

_SHARES = re.compile(
    r"\b(\w*accuracy|accuracies|b?acc|top ?\d+|f1|precision|recall|sensitivity|specificity|auc|auroc|dice|m?iou)\d*\b"
)
_SCORES = re.compile(r"\b(score|reward|r2|bleu|rouge|m?ap|ndcg|mrr|mcc|kappa|psnr|ssim|correct)\d*\b")
_COSTS = re.compile(r"\b(\w*loss|error|err|brier|std|var|variance|gap|time|seconds)\b")
# A weighted mean of perfect scores can come out a rounding error above the top of the scale.
_ROUNDING = 1 + 1e-6


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).lower()


def is_accuracy(name: str) -> bool:
    """Whether the name is that of a share which people keep as a fraction or in percent.

    >>> is_accuracy("central.test_acc"), is_accuracy("train.dice_loss")
    (True, False)
    """
    words = _words(name)
    return bool(_SHARES.search(words)) and not _COSTS.search(words)


def higher_is_better(name: str) -> bool:
    """True for accuracies and other well-known scores. Any other metric is taken for a cost, like a loss."""
    words = _words(name)
    return bool(_SHARES.search(words) or _SCORES.search(words)) and not _COSTS.search(words)


def unit_of(name: str, values: ArrayLike) -> Unit | None:
    """How an accuracy is kept. None for other metrics, and where the values do not tell."""
    numbers = np.asarray(values, float)
    finite = numbers[np.isfinite(numbers)]
    if not is_accuracy(name) or not finite.size or finite.min() < 0 or finite.max() > 100 * _ROUNDING:
        return None
    return "fraction" if finite.max() <= _ROUNDING else "percent"


def display_scale(name: str, values: ArrayLike) -> float:
    """What to multiply the values by for people: 100 for an accuracy kept as a fraction, else 1."""
    return 100.0 if unit_of(name, values) == "fraction" else 1.0


def best(name: str, curve: Curve) -> tuple[int, float] | None:
    """The first round with the best finite value, and that value. None if no value is finite."""
    finite = np.flatnonzero(np.isfinite(curve.values))
    if not finite.size:
        return None
    position = finite[(np.argmax if higher_is_better(name) else np.argmin)(curve.values[finite])]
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
