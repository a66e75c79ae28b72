"""The factors that are one number a client: batch size, epochs and volume."""

import numpy as np

from tracekit.errors import TracekitError
from tracekit.format.columns import Ints
from tracekit.planning.fleet import Fleet
from tracekit.planning.limits import MAX_SAMPLES
from tracekit.planning.rounding import Floats, nearest

# What the thesis gives every client, for a trace that knows none of its own.
BATCH_SIZE, EPOCHS, SAMPLES = 32, 4, 50_000


def common_batch_size(fleet: Fleet) -> int:
    """The harmonic mean, which keeps the fleet's number of steps."""
    mean = fleet.mean(1 / fleet.values["batch_size"])
    return BATCH_SIZE if mean is None else int(nearest(1 / mean))


def common_epochs(fleet: Fleet) -> int:
    """The mean, but not 0 for a fleet in which someone trains."""
    mean = fleet.mean(fleet.values["epochs"])
    return EPOCHS if mean is None else max(int(nearest(mean)), int(mean > 0))


def common_volume(fleet: Fleet, samples: int = SAMPLES) -> float:
    """The mean, or an equal share of `samples` if no volume is known."""
    mean = fleet.mean(fleet.values["volume"])
    return max(samples / len(fleet.roster.ids), 1.0) if mean is None else mean


def own_or(common: float, values: Floats, *, on: bool = True) -> Ints:
    """Each row's own value if the factor is on and the value is known, else `common`."""
    return nearest(np.where(np.isnan(values) | (not on), common, values))


def volumes(fleet: Fleet, values: Floats, common: float, scale: float, *, on: bool) -> Ints:
    """Each row's samples. Scaling leaves a client that has any with at least one."""
    clients, whole = len(fleet.roster.ids), np.where(np.isnan(values), np.floor(common + 0.5), values)
    if whole.sum() * scale > MAX_SAMPLES:
        raise TracekitError(f"The plan would have more than {MAX_SAMPLES:,} samples. Lower --scale.")
    if on:
        return np.maximum(nearest(whole * scale), whole > 0)
    total = common * clients
    share, extra = divmod(max(int(nearest(total * scale)), int(nearest(min(total, clients)))), clients)
    return share + (fleet.roster.owner < extra)


def unknown_note(fleet: Fleet, unknown: np.ndarray, what: str, instead: str) -> list[str]:
    """Say that some rows lack a value, and what they get."""
    lacking, clients = fleet.roster.clients_among(unknown), len(fleet.roster.ids)
    if unknown.all():
        return [f"The trace has no {what}: every client gets {instead}."]
    return [f"Clients with unknown {what} ({lacking:,} of {clients:,}) get {instead}."] if lacking else []
