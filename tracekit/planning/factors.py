"""The factors: the table of the scalar ones, the names of all, and which ones a call turns on.

A scalar factor is one number a client. The plan, its digest and its preview, an app's config, verification, advice and
a study's arms all loop over `SCALARS`. Volume, labels, participation and timing have modules of their own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracekit.errors import TracekitError

Names = str | Sequence[str] | None


class KeyNames(NamedTuple):
    """What apps call a setting. The regular expressions see a key in lower case, without `-` and `_`."""

    standard: str
    """The name in Flower's own apps."""
    clear: str
    """Matches names that can only mean the clients' setting, such as `localepochs`."""
    plain: str
    """Matches names that mean it unless their table is about something else, such as `epochs`."""
    noun: str
    """Is found in look-alikes too, such as `warmupepochs`, whose values are then not mistaken for this one."""


def _equal(found: float, planned: float, volume: int) -> bool:
    return found == planned


@dataclass(frozen=True)
class Scalar:
    """A factor that is one number a client."""

    name: str
    field: str
    """The field of `schema.Profile` that records it."""
    noun: str
    plural: str
    phrase: str
    """How a message gives a value."""
    keys: KeyNames
    default: int | float
    """Everyone's value if the trace has none. If it is an int, so are all planned values."""
    when_off: Callable[[Any, Any], float]
    """Everyone's value when the factor is off, from the known values and their weights."""
    agrees: Callable[[float, float, int], bool] = _equal
    """Whether a client with this many samples may report `found` when it follows the plan."""
    has_flags: bool = False
    """Whether it has the options `--NAME` and `--NAME-key`, whose keywords are `FIELD` and `FIELD_key`."""
    relative: bool = False
    """Whether an assignment has a multiple of the workload's own value, with 1 for the value when off.

    Such a factor leaves the level, and any schedule over the rounds, to the workload. So a trace has it only if its
    clients differ, and it is verified by comparing the clients of a round.
    """

    def planned(self, value: float) -> Any:
        """`value` as a plain number of the factor's type."""
        return type(self.default)(value)


def _mean(values: Any, weights: Any) -> float:
    return float((values * weights).sum() / weights.sum())


def _harmonic_mean(values: Any, weights: Any) -> float:
    """The batch size that keeps the fleet's number of steps."""
    return 1 / _mean(1 / values, weights)


def _mean_epochs(values: Any, weights: Any) -> float:
    """The mean, but at least 1 in a fleet in which anyone trains."""
    mean = _mean(values, weights)
    return max(mean, 1) if mean else 0


def _median(values: Any, weights: Any) -> float:
    order = values.argsort()
    shares = weights[order].cumsum() / weights.sum()
    return float(values[order][shares.searchsorted([0.5 - 1e-9, 0.5 + 1e-9])].mean())


def _within_a_percent(found: float, planned: float, volume: int) -> bool:
    return math.isclose(found, planned, rel_tol=0.01)


def _same_batches(found: float, planned: float, volume: int) -> bool:
    """Opacus keeps the number of batches and evens out their expected size, so that counts as well."""
    counts = {max(whole(volume / planned), 1) for whole in (math.floor, math.ceil)}
    return found == planned or any(abs(found - volume / count) <= 0.5 for count in counts)


# The defaults are what the thesis gives every client.
BATCH_SIZE = Scalar(
    name="batch-size",
    field="batch_size",
    noun="batch size",
    plural="batch sizes",
    phrase="batch size {:,}",
    keys=KeyNames(
        "batch-size",
        clear=r"((local|client|perdevice)(train|training|fit)?|train|training|fit)(mini)?batchsize|(local|train)bs",
        plain=r"(mini)?batchsize|bs",
        noun=r"batchsize|bs$",
    ),
    default=32,
    when_off=_harmonic_mean,
    agrees=_same_batches,
    has_flags=True,
)
EPOCHS = Scalar(
    name="epochs",
    field="epochs",
    noun="local epochs",
    plural="epochs",
    phrase="{:,} as its epochs",
    keys=KeyNames(
        "local-epochs",
        clear=r"(num|n|max)?(local|client)(num)?(train|training|fit)?epochs?(perround)?|localep",
        plain=r"(num|n|max)?(num)?(train|training|fit)?epochs?(perround)?",
        noun="epoch",
    ),
    default=4,
    when_off=_mean_epochs,
    has_flags=True,
)
LEARNING_RATE = Scalar(
    name="learning-rate",
    field="learning_rate",
    noun="learning rate",
    plural="learning rates",
    phrase="learning rate {:g}",
    keys=KeyNames(
        "learning-rate",
        clear=r"(local|client|train|training|fit)(learningrate|lr)",
        plain=r"(base|init|initial)?(learningrate|lr)",
        noun=r"learningrate|^lr|lr$",
    ),
    default=1.0,
    when_off=_median,
    agrees=_within_a_percent,
    relative=True,
)
SCALARS = (BATCH_SIZE, EPOCHS, LEARNING_RATE)

# What a trace must have for each factor.
_NEEDS = {
    **{each.name: f"{each.plural} that differ between clients" if each.relative else each.plural for each in SCALARS},
    "volume": "volumes or label counts",
    "labels": "label counts or numbers of distinct labels",
    "participation": "rounds in which clients trained",
    "timing": "clients' training times",
}
FACTORS = tuple(_NEEDS)

# A trace rarely has one client at two batch sizes, so what a step costs beyond its samples is assumed, not fitted.
_SAMPLES_PER_STEP = 16


def training_work(values: Mapping[str, Any], volume: Any) -> Any:
    """A turn's work in samples, with a surcharge for each step. `values` are the scalar factors', by field."""
    return (1 + _SAMPLES_PER_STEP / values[BATCH_SIZE.field]) * values[EPOCHS.field] * volume


def choose_factors(
    available: Sequence[str], only: Names, exclude: Names, overrides: Mapping[str, str]
) -> tuple[tuple[str, ...], list[str]]:
    """The factors that are on, and notes. `overrides` has the flag of each factor that was given a fixed value."""
    wanted = ["all"] if only is None else _parse(only, "--only", available)
    unwanted = [] if exclude is None else _parse(exclude, "--except", available)
    on = [factor for factor in available if {factor, "all"} & set(wanted) and not {factor, "all"} & set(unwanted)]
    notes = []
    for factor, flag in overrides.items():
        if factor in on and factor in wanted:
            raise TracekitError(
                f"{flag} takes the place of the factor {factor}, which --only turns on. Leave out one of the two."
            )
        if factor in on:
            on.remove(factor)
            notes.append(f"{flag} was given, so the factor {factor} is off.")
    return tuple(on), notes


def named_to_leave(leave: Names, only: Names, overrides: Mapping[str, str]) -> tuple[str, ...]:
    """The factors that `--leave` names. `overrides` has the flag of each factor that was given a fixed value."""
    names = [] if leave is None else _parse(leave, "--leave", FACTORS)
    wanted = [] if only is None else _parse(only, "--only", FACTORS)
    for factor in filter(FACTORS.__contains__, names):
        if factor in wanted or factor in overrides:
            flag = overrides.get(factor, "--only")
            raise TracekitError(
                f"--leave gives the factor {factor} to the app, and {flag} sets it. Drop one of the two."
            )
    others = [factor for factor in FACTORS if factor not in (*wanted, *overrides)]
    return tuple(factor for factor in others if factor in names or "all" in names)


def _parse(names: str | Sequence[str], flag: str, available: Sequence[str]) -> list[str]:
    text = names if isinstance(names, str) else ",".join(names) or "none"
    words = text.lower().replace("_", "-").replace(",", " ").split()
    if not words:
        raise TracekitError(f"{flag} is empty. Name factors ({', '.join(FACTORS)}), or write none.")
    for word in words:
        if word not in (*FACTORS, "all", "none"):
            raise TracekitError(f"{flag}: there is no factor {word!r}. Choose from {', '.join(FACTORS)}, all or none.")
        if word in FACTORS and word not in available:
            raise TracekitError(
                f"{flag} names the factor {word}, but the trace has no {_NEEDS[word]}. "
                f"Its factors are: {', '.join(available) or 'none'}."
            )
    if "none" in words and len(set(words)) > 1:
        raise TracekitError(f"{flag} {text} contradicts itself. Write none alone, or leave it out.")
    return words
