"""The timing factor: each client's recorded speed, and the simulated clock that applies it to a plan's work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.format.columns import Ints
from tracekit.format.trace import Trace
from tracekit.planning.factors import SCALARS
from tracekit.planning.fleet import Fleet, Roster
from tracekit.planning.participation import LOST, NEVER, OK, TIMEOUT, Picks
from tracekit.planning.rounding import Floats, medians, nearest
from tracekit.planning.scalars import common_value, scalar_values
from tracekit.planning.steps import RecordedSteps, capped_work
from tracekit.schema import Phase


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
        """The seconds for `work`. Client -1 is one that the timed trace lacks."""
        return self.overhead[clients] + self.rate[clients] * work

    def again(self, round: int, clients: Ints, statuses: Ints, work: Floats) -> Floats:
        """What these turns took in that very round, adjusted to `work`. NaN for those that it did not have."""
        span = self.picks.span(round)
        if span.start == span.stop:
            return np.full(len(clients), np.nan)
        turns = np.minimum(span.start + np.searchsorted(self.picks.clients[span], clients), span.stop - 1)
        same = (self.picks.clients[turns] == clients) & (self.picks.statuses[turns] == statuses)
        return np.where(same, self.turn_seconds[turns] + self.turn_rate[turns] * (work - self.turn_work[turns]), np.nan)


@dataclass(frozen=True, eq=False)
class Clock:
    """Recorded speeds, applied to a plan's work."""

    speeds: Mapping[Phase, Speeds]
    server: Mapping[int, float]
    """The seconds that recorded rounds took beyond their slowest clients."""
    usual_server: float
    roster: Roster
    sources: Ints
    """For each client of the plan, its position in the trace that was timed, or -1."""
    work: Mapping[Phase, Floats]
    scales_evaluation: bool
    """Whether evaluation's work is its samples. If the timed trace does not know them, every turn is one unit."""
    first_rounds: Ints
    own_rounds: bool
    """Whether the timed rounds are the plan's rounds, and not another run's."""
    deadline: float | None

    def turns(
        self, round: int, phase: Phase, clients: Ints, statuses: Ints, work: Floats | None = None
    ) -> tuple[Ints, Floats]:
        """The statuses once the deadline has passed, and how long the server waits for each client.

        `work` is what each of them does, if that is not the plan's.
        """
        speeds, sources = self.speeds[phase], self.sources[clients]
        if work is None:
            work = self.work[phase][self.roster.rows(clients, round)]
        seconds = speeds.usual(sources, work)
        if phase == "train":
            seconds += speeds.warm_up[sources] * (self.first_rounds[clients] == round)
        if self.deadline is not None:
            seconds[np.isin(statuses, (TIMEOUT, LOST))] = self.deadline
        if self.own_rounds:
            again = speeds.again(round, sources, statuses, work)
            seconds = np.where(np.isnan(again), seconds, again)
        if self.deadline is None:
            return statuses, seconds
        return np.where(seconds > self.deadline * (1 + 1e-12), TIMEOUT, statuses), np.minimum(seconds, self.deadline)

    def server_seconds(self, round: int) -> float:
        return self.server.get(round, self.usual_server) if self.own_rounds else self.usual_server

    def notes(self) -> list[str]:
        untimed = np.count_nonzero(~self.speeds["train"].timed[self.sources] & (self.first_rounds != NEVER))
        note = f"Clients with unknown speeds ({untimed:,} of {len(self.sources):,}) get the fleet's median."
        return [note] if untimed else []


def read_speeds(trace: Trace, fleet: Fleet, picks: Mapping[Phase, Picks], volume: float) -> dict[Phase, Speeds]:
    """The speeds of both phases. `volume` stands in for unknown volumes, as it does in the plan."""
    values = {scalar.field: scalar_values(scalar, fleet, common_value(scalar, fleet)) for scalar in SCALARS}
    rows = {phase: fleet.roster.rows(turns.clients, turns.rounds) for phase, turns in picks.items()}
    work: dict[Phase, Floats] = {
        "train": capped_work(
            {field: each[rows["train"]] for field, each in values.items()},
            _or(volume, fleet.values["volume"])[rows["train"]],
            RecordedSteps(trace, fleet, picks["train"]).caps(),
        ),
        "evaluate": evaluation_work(fleet, fleet.values["eval_volume"])[rows["evaluate"]],
    }
    return {phase: measure(trace, turns, work[phase]) for phase, turns in picks.items()}


def evaluation_work(fleet: Fleet, volumes: Floats) -> Floats:
    """The samples to evaluate, or 1 if `fleet` does not say how many it timed."""
    mean = fleet.mean(fleet.values["eval_volume"])
    return np.ones(len(volumes)) if mean is None else _or(mean, volumes).astype(np.float64)


def _or(usual: float, volumes: Floats) -> Ints:
    """Whole volumes, with `usual` for those that are unknown."""
    return nearest(np.where(np.isnan(volumes), usual, volumes))


def server_times(trace: Trace, phases: Sequence[Speeds], *, failures: bool) -> tuple[dict[int, float], float]:
    """What each round took beyond the slowest turn of each of `phases`, and the median of that.

    A round in which a client failed may have waited for it, so it is only listed if `failures` is set.
    """
    table = trace.round_table
    numbers, simulated = table.numbers("round").values, table.numbers("simulated_seconds").floats()
    left = np.where(np.isnan(simulated), table.numbers("seconds").floats(), simulated)
    clean = np.ones(len(numbers), bool)
    for speeds in phases:
        rounds, slowest = np.searchsorted(numbers, speeds.picks.rounds), np.zeros(len(numbers))
        guesses = speeds.usual(speeds.picks.clients, speeds.turn_work)
        np.maximum.at(slowest, rounds, np.where(np.isnan(speeds.turn_seconds), guesses, speeds.turn_seconds))
        left = np.maximum(left - slowest, 0)
        clean[rounds[speeds.picks.statuses != OK]] = False
    known = ~np.isnan(left)
    steady = next(
        (rows for rows in (clean & (numbers > 1), clean & (numbers > 0)) if (rows & known).any()), numbers > 0
    )
    usual = float(np.median(left[steady & known])) if (steady & known).any() else 0.0
    listed = known & (clean | failures)
    return dict(zip(numbers[listed].tolist(), left[listed].tolist(), strict=True)), usual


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
        rate = medians(picks.clients[busy], computing[busy] / work[busy], size)
        return rate, medians(picks.clients[turns], waiting[turns], size)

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


def _filled(values: Floats) -> Floats:
    unknown = np.isnan(values)
    return np.where(unknown, 0 if unknown.all() else np.median(values[~unknown]), values)
