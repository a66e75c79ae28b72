"""The simulated clock: how long each turn and round takes, and who misses the deadline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.format.columns import Ints
from tracekit.format.trace import Trace
from tracekit.planning import amounts
from tracekit.planning.fleet import Fleet, Roster
from tracekit.planning.participation import LOST, NEVER, OK, TIMEOUT, Picks
from tracekit.planning.rounding import Floats
from tracekit.planning.speeds import Speeds, measure, training_work
from tracekit.schema import Phase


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
    values = fleet.values
    work: dict[Phase, Floats] = {
        "train": training_work(
            amounts.own_or(amounts.common_batch_size(fleet), values["batch_size"]),
            amounts.own_or(amounts.common_epochs(fleet), values["epochs"]),
            amounts.own_or(volume, values["volume"]),
        ),
        "evaluate": evaluation_work(fleet, values["eval_volume"]),
    }
    return {
        phase: measure(trace, turns, work[phase][fleet.roster.rows(turns.clients, turns.rounds)])
        for phase, turns in picks.items()
    }


def evaluation_work(fleet: Fleet, volumes: Floats) -> Floats:
    """The samples to evaluate, or 1 if `fleet` does not say how many it timed."""
    mean = fleet.mean(fleet.values["eval_volume"])
    return np.ones(len(volumes)) if mean is None else amounts.own_or(mean, volumes).astype(np.float64)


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
