"""The planned values of the factors that are one number a client: those of the table, and volume."""

import numpy as np

from tracekit.errors import TracekitError
from tracekit.format.columns import Ints, Mask
from tracekit.planning.factors import Scalar
from tracekit.planning.fleet import Fleet
from tracekit.planning.limits import MAX_SAMPLES
from tracekit.planning.rounding import Floats, nearest

SAMPLES = 50_000
"""What the thesis shares out, for a trace and a data set that both lack a size."""


def common_value(scalar: Scalar, fleet: Fleet) -> float:
    """What a client gets if the factor is off, or if its own value is unknown."""
    values = fleet.values[scalar.field]
    known = ~np.isnan(values)
    if not known.any():
        return scalar.default
    return float(_rounded(scalar, scalar.when_off(values[known], fleet.values["held"][known])))


def scalar_values(scalar: Scalar, fleet: Fleet, common: float, *, on: bool = True) -> Floats:
    """Each row's own value if the factor is on and the value is known, else `common`."""
    values = fleet.values[scalar.field]
    return _rounded(scalar, np.where(np.isnan(values) | (not on), common, values))


def _rounded(scalar: Scalar, values: Floats | float) -> Floats:
    return nearest(values) if isinstance(scalar.default, int) else np.asarray(values)


def clients_differ(scalar: Scalar, fleet: Fleet) -> bool:
    """Whether a relative factor would give any client another multiple than 1."""
    common = common_value(scalar, fleet)
    return common > 0 and not np.allclose(scalar_values(scalar, fleet, common), common, rtol=1e-6, atol=0)


def common_volume(fleet: Fleet, samples: int = SAMPLES) -> float:
    """The mean, or an equal share of `samples` if no volume is known."""
    mean = fleet.mean(fleet.values["volume"])
    return max(samples / len(fleet.roster.ids), 1.0) if mean is None else mean


def volumes(fleet: Fleet, values: Floats, common: float, scale: float, *, on: bool) -> Ints:
    """Each row's samples. Scaling leaves a client that has any with at least one."""
    whole = np.where(np.isnan(values), np.floor(common + 0.5), values)
    if whole.sum() * scale > MAX_SAMPLES:
        raise TracekitError(f"The plan would have more than {MAX_SAMPLES:,} samples. Lower --scale.")
    if on:
        return np.maximum(nearest(whole * scale), whole > 0)
    clients = len(fleet.roster.ids)
    total = common * clients
    share, extra = divmod(max(int(nearest(total * scale)), int(nearest(min(total, clients)))), clients)
    return share + (fleet.roster.owner < extra)


def unknown_note(fleet: Fleet, unknown: Mask, what: str, instead: str) -> list[str]:
    """Say that some rows lack a value, and what they get."""
    if unknown.all():
        return [f"The trace has no {what}: every client gets {instead}."]
    lacking = fleet.roster.clients_among(unknown)
    if not lacking:
        return []
    return [f"Clients with unknown {what} ({lacking:,} of {len(fleet.roster.ids):,}) get {instead}."]
