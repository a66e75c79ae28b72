"""Who is picked in each round: as recorded, or by seeded sampling."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

import numpy as np

from tracekit.errors import InvalidTraceError, TracekitError
from tracekit.format.columns import Ints
from tracekit.format.trace import Trace
from tracekit.planning.fleet import Roster, matches
from tracekit.planning.limits import MAX_ROUNDS
from tracekit.planning.rounding import nearest
from tracekit.schema import Phase, Status
from tracekit.seeds import derive_seed

PHASES: tuple[Phase, ...] = get_args(Phase)
STATUSES: tuple[Status, ...] = get_args(Status)
OK, TIMEOUT, LOST = (STATUSES.index(status) for status in ("ok", "timeout", "lost"))
DEFAULT_ROUNDS = 10
NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True, eq=False)
class Picks:
    """One phase's entries in a trace, sorted by round and then by client."""

    rounds: Ints
    clients: Ints
    statuses: Ints
    entries: Ints
    """Positions in the trace's table of client entries."""

    def span(self, round: int) -> slice:
        return slice(*np.searchsorted(self.rounds, [round, round + 1]))


def read_picks(trace: Trace) -> dict[Phase, Picks]:
    """The entries of each phase. Nobody trains in round 0."""
    table, rounds = trace.client_round_table, trace.round_table
    numbers = rounds.numbers("round").values.astype(np.int64)[rounds.lists("clients").owners]
    clients = table.text("id").positions_in(trace.ids).astype(np.int64)
    if (clients < 0).any():
        raise InvalidTraceError("A round names a client that the trace does not list. `tracekit validate` says which.")
    order = np.argsort(rounds.lists("clients").owners * len(trace.ids) + clients, kind="stable")
    statuses, picks = table.text("status").positions_in(STATUSES), {}
    for phase in PHASES:
        entries = order[(table.text("phase").equals(phase) & (numbers >= (phase == "train")))[order]]
        picks[phase] = Picks(numbers[entries], clients[entries], statuses[entries], entries)
    return picks


def trained_in_round_0(trace: Trace) -> int:
    """How many training turns round 0 has. It has none unless the trace's rounds were counted from 0."""
    rounds = trace.round_table
    if not len(rounds) or rounds.numbers("round").values[0]:
        return 0
    return trace.client_round_table.text("phase").read(0, int(rounds.lists("clients").offsets[1])).count("train")


def default_rounds(trace: Trace, training: Picks) -> int:
    """The last round with training, else the last round."""
    last = training.rounds.max(initial=0) or trace.round_table.numbers("round").values.max(initial=0)
    if last > MAX_ROUNDS:
        raise TracekitError(f"The trace ends with round {last:,}. Pass --rounds, at most {MAX_ROUNDS:,}.")
    return int(last) or DEFAULT_ROUNDS


@dataclass(frozen=True, eq=False)
class Schedule:
    """Every round's clients. With nothing `recorded`, the factor is off."""

    recorded: dict[Phase, Picks]
    listed: Ints
    sources: Ints
    """For each client of the plan, the trace's client that it stands for. It never falls."""
    by_id: Ints
    size: int
    seed: int
    imposed: bool = True
    """If not, the app picks among those that are planned."""

    def picks(self, round: int, phase: Phase) -> tuple[Ints, Ints] | None:
        """The clients in rising order and their statuses, or `None` where the app chooses its own evaluators."""
        if self.recorded and round > self.listed[-1]:
            round = (round - 1) % int(self.listed[-1]) + 1
        if phase in self.recorded and (
            phase == "evaluate" or self.listed[np.searchsorted(self.listed, round)] == round
        ):
            picks = self.recorded[phase]
            span = picks.span(round)
            which, clients = matches(self.sources, picks.clients[span])
            return clients, picks.statuses[span][which]
        return self._sample(round) if phase == "train" else None

    def _sample(self, round: int) -> tuple[Ints, Ints]:
        generator = np.random.default_rng(derive_seed(self.seed, "participation", round))
        clients = np.sort(self.by_id[generator.choice(len(self.by_id), self.size if round else 0, replace=False)])
        return clients, np.full(len(clients), OK)

    def sizes(self, rounds: int) -> tuple[float, int]:
        """About how many turns `rounds` rounds have, and the most clients that any phase of them has."""
        if not self.imposed:
            return 0, 0
        if not self.recorded:
            return rounds * self.size, self.size
        last = int(self.listed[-1])
        gaps = min(rounds, last) - np.count_nonzero(self.listed <= rounds)
        turns, most = gaps * self.size, self.size if gaps else 0
        for picks in self.recorded.values():
            copies = np.searchsorted(self.sources, picks.clients, "right") - np.searchsorted(
                self.sources, picks.clients
            )
            played = (picks.rounds > 0) & (picks.rounds <= min(rounds, last))
            by_round = np.bincount(np.unique(picks.rounds[played], return_inverse=True)[1], copies[played])
            turns, most = turns + by_round.sum(), max(most, int(by_round.max(initial=0)))
        return turns * max(rounds / last, 1), most

    def first_rounds(self, rounds: int) -> Ints:
        """The round in which each client first trains to the end, or `NEVER`."""
        first, waiting = np.full(len(self.sources), NEVER), len(self.sources)
        for round in range(1, (min(rounds, int(self.listed[-1])) if self.recorded else rounds) + 1):
            clients, statuses = self.picks(round, "train") or self._sample(round)
            new = clients[(statuses == OK) & (first[clients] == NEVER)]
            first[new], waiting = round, waiting - len(new)
            if not waiting:
                break
        return first

    def notes(self, rounds: int) -> list[str]:
        if not self.recorded:
            return []
        last, notes = int(self.listed[-1]), []
        if gaps := min(rounds, last) - np.count_nonzero(self.listed <= rounds):
            notes.append(f"The trace leaves out {gaps:,} of the rounds. Their clients are sampled, {self.size:,} each.")
        if rounds > last:
            notes.append(f"The trace's schedule ends with round {last:,}, so from round {last + 1:,} it starts over.")
        return notes


def make_schedule(
    trace: Trace,
    picks: Mapping[Phase, Picks],
    roster: Roster,
    sources: Ints,
    fraction: float | None,
    seed: int,
    *,
    on: bool,
) -> Schedule:
    """The schedule of the clients in `roster`, which stand for the trace's clients `sources`."""
    training, numbers = picks["train"].rounds, trace.round_table.numbers("round").values.astype(np.int64)
    listed = numbers[(numbers > 0) & (numbers <= training.max(initial=0))]
    if fraction is None and len(training):
        size = int(nearest(len(training) / len(listed) * len(sources) / len(trace.ids)))
    else:
        # A fraction rounds down, as Flower's does.
        size = int(len(sources) * (fraction or 0.5) + 1e-9)
    recorded = {phase: turns for phase, turns in picks.items() if on and len(turns.rounds)}
    return Schedule(recorded, listed, sources, np.argsort(roster.rank), max(size, 1), seed)
