"""How fast each client of a trace was, in one phase."""

from dataclasses import dataclass

import numpy as np

from tracekit.format.columns import Ints
from tracekit.format.trace import Trace
from tracekit.planning.participation import OK, Picks
from tracekit.planning.rounding import Floats

# A trace rarely has one client at two batch sizes, so what a step costs beyond its samples is assumed, not fitted.
SAMPLES_PER_STEP = 16


def training_work(batch_size: Ints, epochs: Ints, volume: Ints) -> Floats:
    """A round's work, in samples, with a surcharge for each step."""
    return (1 + SAMPLES_PER_STEP / batch_size) * epochs * volume


@dataclass(frozen=True, eq=False)
class Speeds:
    """Each turn and each client, as seconds that grow with the work and seconds that do not."""

    picks: Picks
    turn_seconds: Floats
    """What each turn took, or NaN."""
    turn_work: Floats
    turn_rate: Floats
    rate: Floats
    """Each client's usual seconds for a unit of work, with the fleet's median as a last entry."""
    overhead: Floats
    warm_up: Floats
    """What each client's first turn took beyond the usual."""
    timed: np.ndarray

    def usual(self, clients: Ints, work: Floats) -> Floats:
        """The seconds for `work`. Client -1 is a stranger."""
        return self.overhead[clients] + self.rate[clients] * work

    def again(self, round: int, clients: Ints, statuses: Ints, work: Floats) -> Floats:
        """What these turns took in that very round, adjusted to `work`. NaN for those that it did not have."""
        span = self.picks.span(round)
        if span.start == span.stop:
            return np.full(len(clients), np.nan)
        turns = np.minimum(span.start + np.searchsorted(self.picks.clients[span], clients), span.stop - 1)
        same = (self.picks.clients[turns] == clients) & (self.picks.statuses[turns] == statuses)
        return np.where(same, self.turn_seconds[turns] + self.turn_rate[turns] * (work - self.turn_work[turns]), np.nan)


def measure(trace: Trace, picks: Picks, work: Floats) -> Speeds:
    """The speeds in `trace`, where each turn of `picks` had `work` to do."""
    compute, trip, simulated = (
        trace.client_round_table.numbers(name).floats()[picks.entries]
        for name in ("seconds", "round_trip_seconds", "simulated_seconds")
    )
    # A replay's own clocks measure the machine that it ran on, not the fleet.
    total = np.where(np.isnan(simulated), np.fmax(trip, compute), simulated)
    compute = np.where(np.isnan(compute) | ~np.isnan(simulated), total, compute) * (work > 0)
    good, size = np.flatnonzero((picks.statuses == OK) & ~np.isnan(total)), len(trace.ids)
    owners, firsts, turns = np.unique(picks.clients[good], return_index=True, return_counts=True)
    firsts, repeaters = good[firsts], turns > 1
    later = np.setdiff1d(good, firsts, assume_unique=True)

    def typical(turns: Ints, computing: Floats, waiting: Floats) -> tuple[Floats, Floats]:
        busy = turns[work[turns] > 0]
        rate = _medians(picks.clients[busy], computing[busy] / work[busy], size)
        return rate, _medians(picks.clients[turns], waiting[turns], size)

    # First turns load data and warm caches. Clients that came back show by how much; the others get their median.
    waiting = total - compute
    rate, overhead = typical(later, compute, waiting)
    warm_up = np.full(size + 1, np.nan)
    warm_up[owners] = 0
    for seconds, usual in ((compute, rate[owners] * work[firsts]), (waiting, overhead[owners])):
        excess = np.clip(np.nan_to_num(seconds[firsts] - usual), 0, None)
        common = np.median(excess[repeaters]) if repeaters.any() else 0
        excess = np.where(repeaters, excess, np.minimum(common, 0.9 * seconds[firsts]))
        seconds[firsts] -= excess
        warm_up[owners] += excess
    rate, overhead = typical(np.concatenate([later, firsts[~repeaters]]), compute, waiting)
    turn_rate = np.where((picks.statuses == OK) & (work > 0), compute / np.where(work > 0, work, 1), 0)
    turn_rate = np.where((picks.statuses == OK) & (work == 0), _filled(rate)[picks.clients], turn_rate)
    return Speeds(
        picks, total, work, turn_rate, _filled(rate), _filled(overhead), _filled(warm_up), ~np.isnan(overhead)
    )


def _medians(groups: Ints, values: Floats, size: int) -> Floats:
    """The median of each of `size` groups, NaN for empty ones, and one more NaN at the end."""
    rising = np.argsort(values)
    ordered = values[rising[np.sort(groups[rising] * len(values) + np.arange(len(values))) % max(len(values), 1)]]
    counts = np.bincount(groups, minlength=size + 1)
    starts, medians, some = np.cumsum(counts) - counts, np.full(size + 1, np.nan), counts > 0
    medians[some] = (ordered[(starts + (counts - 1) // 2)[some]] + ordered[(starts + counts // 2)[some]]) / 2
    return medians


def _filled(values: Floats) -> Floats:
    unknown = np.isnan(values)
    return np.where(unknown, 0 if unknown.all() else np.median(values[~unknown]), values)
