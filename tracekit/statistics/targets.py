"""When a run first reached a target."""

import math
from dataclasses import dataclass

import numpy as np

from tracekit.errors import TracekitError
from tracekit.format.trace import Trace
from tracekit.statistics.metrics import Unit, find_metric, higher_is_better, unit_of
from tracekit.statistics.rounds import elapsed, round_numbers


@dataclass(frozen=True)
class Arrival:
    """The first round that met a target, and the time at its end. `round` is None if none did."""

    metric: str
    target: float
    """In the metric's own unit."""
    rising: bool
    """Whether the target is met by values at least as high, and not by values at least as low."""
    round: int | None
    seconds: float | None
    simulated_seconds: float | None


def time_to_target(trace: Trace, metric: str, target: float | str) -> Arrival:
    """When `metric` first was at least `target`, or at most for a loss. An accuracy's target may be written `80%`.

    A metric whose direction is unknown reaches the target from the side on which it starts.
    """
    name = find_metric(metric, trace.curves)
    rounds, values = trace.curves[name]
    level = _in_own_unit(name, unit_of(name, values), str(target).strip())
    finite, rising = np.isfinite(values), higher_is_better(name)
    if rising is None:
        rising = bool((values[finite][:1] < level).all())
    met = rounds[finite & (values >= level if rising else values <= level)]
    if not len(met):
        return Arrival(name, level, rising, None, None, None)
    position = np.searchsorted(round_numbers(trace), met[0])
    times = (float(elapsed(trace, simulated=simulated)[position]) for simulated in (False, True))
    return Arrival(name, level, rising, int(met[0]), *(None if math.isnan(time) else time for time in times))


def _in_own_unit(name: str, unit: Unit | None, target: str) -> float:
    try:
        level = float(target.removesuffix("%"))
    except ValueError:
        level = math.nan
    if not math.isfinite(level):
        raise TracekitError(f"The target for {name} must be a number, such as 0.8 or 80%, not {target!r}.")
    if target.endswith("%") and unit is None:
        raise TracekitError(f"{name} is not an accuracy between 0 and 100%. Give its target as a plain number.")
    if unit == "percent" and 0 < level <= 1 and not target.endswith("%"):
        raise TracekitError(f"{name} is kept in percent, so {target} is unclear. Write {level * 100:g}% or {level:g}%.")
    # Rounded, since 57.7 / 100 is a hair above 0.577, and a round that scored exactly that has met the target.
    return round(level / 100, 14) if unit == "fraction" and (target.endswith("%") or level > 1) else level
