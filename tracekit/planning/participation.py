"""Who is picked in each round: as recorded, or by seeded sampling."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from tracekit.columns import Ints
from tracekit.errors import InvalidTraceError
from tracekit.planning.fleet import matches
from tracekit.planning.rounding import nearest
from tracekit.schema import Phase, Status
from tracekit.seeds import derive_seed
from tracekit.trace import Trace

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


def read_picks(trace: Trace, phase: Phase) -> Picks:
    table, rounds = trace.client_round_table, trace.round_table
    numbers = rounds.numbers("round").values.astype(np.int64)[rounds.lists("clients").owners]
    clients = table.text("id").positions_in(trace.ids).astype(np.int64)
    if (clients < 0).any():
        raise InvalidTraceError("A round names a client that the trace does not list. `tracekit validate` says which.")
    entries = np.flatnonzero(table.text("phase").equals(phase) & (numbers >= (phase == "train")))
    entries = entries[np.lexsort((clients[entries], numbers[entries]))]
    return Picks(numbers[entries], clients[entries], table.text("status").positions_in(STATUSES)[entries], entries)


def default_rounds(trace: Trace, training: Picks) -> int:
    """The last round with training, else the last round."""
    last = training.rounds.max(initial=0) or trace.round_table.numbers("round").values.max(initial=0)
    return int(last) or DEFAULT_ROUNDS


def listed_rounds(trace: Trace, training: Picks) -> Ints:
    """The rounds that the trace has, up to the last one with training."""
    numbers = trace.round_table.numbers("round").values.astype(np.int64)
    return np.unique(numbers[(numbers > 0) & (numbers <= training.rounds.max(initial=0))])


def sample_size(trace: Trace, training: Picks, clients: int, fraction: float | None) -> int:
    """How many of `clients` are sampled for a round. A fraction rounds down, as Flower's does."""
    if fraction is None and len(training.rounds):
        return max(
            1, int(nearest(len(training.rounds) / len(listed_rounds(trace, training)) * clients / len(trace.ids)))
        )
    return max(1, int(clients * (fraction or 0.5) + 1e-9))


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
        if phase == "evaluate":
            return None
        generator = np.random.default_rng(derive_seed(self.seed, "participation", round))
        clients = np.sort(self.by_id[generator.choice(len(self.by_id), self.size if round else 0, replace=False)])
        return clients, np.full(len(clients), OK)

    def first_rounds(self, rounds: int) -> Ints:
        """The round in which each client first trains to the end, or `NEVER`."""
        first, waiting = np.full(len(self.sources), NEVER), len(self.sources)
        for round in range(1, (min(rounds, int(self.listed[-1])) if self.recorded else rounds) + 1):
            clients, statuses = self.picks(round, "train") or ()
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
