"""The arms of a study of factors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracekit.errors import TracekitError
from tracekit.planning.factors import SCALARS, Names

REFERENCE, EVERYTHING, BLIND, FOUR, ALGORITHM_1 = "reference", "everything", "blind", "all-four", "algorithm-1"
THESIS_FACTORS = ("batch-size", "epochs", "volume", "labels")
_OF_CLIENTS = (*(scalar.name for scalar in SCALARS), "volume", "labels")
_LADDER, _ALONE, _BUT_ONE = "From blind to everything", "One factor alone", "Everything but one"
# Keywords of a replay that only make sense where their factor is off, and where it is on.
_WHERE_OFF = {scalar.field: scalar.name for scalar in SCALARS if scalar.has_flags} | {"fraction": "participation"}
_WHERE_ON = {"labels": "labels", "deadline": "timing", "timing_from": "timing"}


@dataclass(frozen=True)
class Arm:
    """One way to replay a trace. It is run once for each pair of a trace and a seed."""

    name: str
    title: str
    panel: str | None = None
    factors: tuple[str, ...] | None = None
    """`None` leaves the choice to the study's settings."""
    changes: Mapping[str, Any] = field(default_factory=dict)
    fresh_model: bool = False

    def settings(self, common: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of this arm's replays, given those of the whole study."""
        if self.factors is None:
            return {**common, **self.changes}
        unused = [name for name, factor in _WHERE_OFF.items() if factor in self.factors]
        unused += [name for name, factor in _WHERE_ON.items() if factor not in self.factors]
        return {**common, **dict.fromkeys([*unused, "exclude"]), "only": self.factors, **self.changes}


def without(factor: str) -> str:
    """The name of the arm that has every factor but this one."""
    return f"without-{factor}"


def factor_arms(factors: Sequence[str], *, counts: bool, model_seed: bool) -> list[Arm]:
    """Every arm for traces that have `factors`, and that may know label `counts` and their `model_seed`."""
    every = tuple(factors)
    four = tuple(factor for factor in every if factor in THESIS_FACTORS)
    arms = [Arm(BLIND, "Blind", _LADDER, ())]
    arms += [Arm(f"only-{factor}", f"Only {factor}", _ALONE, (factor,)) for factor in every if factor in _OF_CLIENTS]
    if counts and "labels" in four:
        arms.append(Arm(ALGORITHM_1, "Algorithm 1", _LADDER, four, {"labels": "distinct"}))
    if four and four != every:
        arms.append(Arm(FOUR, "All four" if four == THESIS_FACTORS else "All client values", _LADDER, four))
    if model_seed:
        unscheduled = tuple(factor for factor in every if factor != "participation")
        arms.append(Arm("fresh-start", "New schedule and model", _LADDER, unscheduled, fresh_model=True))
    arms.append(Arm(EVERYTHING, "Everything", _LADDER, every))
    return arms + [
        Arm(without(factor), f"Without {factor}", _BUT_ONE, tuple(other for other in every if other != factor))
        for factor in every
    ]


def chosen_arms(arms: Sequence[Arm], wanted: Names) -> list[Arm]:
    """The arms that `wanted` names, or all. One that leaves out a factor brings `everything` along, as its pair."""
    if wanted is None:
        return list(arms)
    names = set((wanted if isinstance(wanted, str) else ",".join(wanted)).lower().replace(",", " ").split())
    known = [arm.name for arm in arms]
    if not names or not names <= set(known):
        unknown = ", ".join(map(repr, sorted(names - set(known)))) or "with no name"
        raise TracekitError(f"--arms: this study has no arm {unknown}. Its arms are {', '.join(known)}.")
    if any(arm.panel == _BUT_ONE for arm in arms if arm.name in names):
        names.add(EVERYTHING)
    return [arm for arm in arms if arm.name in names]


@dataclass(frozen=True)
class Variation:
    """A setting, and the values to compare, as they were typed."""

    key: str
    values: tuple[str, ...]


def parse_variation(text: str) -> Variation:
    """Read `KEY=A,B`. A value with a comma in it is quoted, except for a strategy's further options.

    >>> parse_variation("strategy=fedavg,fedadam:eta=0.1,tau=0.01").values
    ('fedavg', 'fedadam:eta=0.1,tau=0.01')
    """
    key, _, rest = (part.strip() for part in text.partition("="))
    values: list[str] = []
    for part in filter(None, map(str.strip, re.findall(r"""(?:'[^']*'|"[^"]*"|[^,])+""", rest))):
        if key == "strategy" and values and "=" in part and ":" not in part:
            values[-1] += f",{part}"
        else:
            values.append(part)
    if not key or len(values) < 2:
        raise TracekitError(
            f"--vary needs a key and at least two values, as in strategy=fedavg,fedprox:mu=0.01, not {text!r}."
        )
    if len(set(values)) < len(values):
        raise TracekitError(f"--vary {text} has the same value twice. Give each once.")
    return Variation(key, tuple(values))
