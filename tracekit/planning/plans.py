"""A plan: what each client does in each round."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, overload

import numpy as np

from tracekit.errors import TracekitError
from tracekit.format.columns import Ints
from tracekit.format.trace import Trace
from tracekit.planning import limits
from tracekit.planning.assignments import Assignment, Turn
from tracekit.planning.fleet import Roster
from tracekit.planning.participation import PHASES, STATUSES, Schedule
from tracekit.planning.rounding import Floats, row_sums
from tracekit.planning.shares import Shares
from tracekit.planning.supply import Supply
from tracekit.planning.timing import Clock
from tracekit.schema import Phase


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The result of `plan`. Clients are numbered by their position in `ids`, and training rounds from 1."""

    factors: tuple[str, ...]
    seed: int
    rounds: int
    notes: tuple[str, ...]
    """What the user should know. The caller shows them."""
    parent: str
    """The fingerprint of the trace."""
    roster: Roster
    supply: Supply
    batch_sizes: Ints
    epochs: Ints
    train: Shares
    evaluate: Shares
    evaluation_recorded: bool
    schedule: Schedule
    clock: Clock | None
    unknown: tuple[str, ...] = ()
    """Those of "batch_size" and "epochs" that are left to an app which does not tell its value."""

    @property
    def ids(self) -> Sequence[str]:
        return self.roster.ids

    @property
    def label_map(self) -> Mapping[str, str]:
        """The data set's class for each label of the trace."""
        return dict(zip(self.supply.labels, self.supply.classes, strict=True))

    def assignment(self, client: int, round: int) -> Assignment:
        """The client's work in that round, whether or not it is picked."""
        limits.check_whole("The client's position", client, 0, len(self.ids) - 1)
        row = int(self.roster.rows(client, round))
        return Assignment(
            id=self.ids[client],
            index=int(client),
            round=int(round),
            seed=self.seed,
            batch_size=int(self.batch_sizes[row]),
            epochs=int(self.epochs[row]),
            train=self.train.of(row, self.supply.classes),
            evaluate=self.evaluate.of(row, self.supply.classes),
        )

    @overload
    def turns(self, round: int, phase: Literal["train"] = ...) -> list[Turn]: ...
    @overload
    def turns(self, round: int, phase: Phase) -> list[Turn] | None: ...
    def turns(self, round: int, phase: Phase = "train") -> list[Turn] | None:
        """Who is picked, and how that ends. `None` leaves the choice of evaluating clients to the app."""
        if (columns := self.turn_columns(round, phase)) is None:
            return None
        clients, statuses, seconds = columns
        times = [None] * len(clients) if seconds is None else seconds.tolist()
        return [
            Turn(client, STATUSES[status], time)
            for client, status, time in zip(clients.tolist(), statuses.tolist(), times, strict=True)
        ]

    def turn_columns(self, round: int, phase: Phase) -> tuple[Ints, Ints, Floats | None] | None:
        """`turns` as arrays: clients, positions in `STATUSES`, and simulated seconds."""
        if phase not in PHASES:
            raise TracekitError(f'The phase is "train" or "evaluate", not {phase!r}.')
        if (picks := self.schedule.picks(round, phase)) is None:
            return None
        return (*picks, None) if self.clock is None else (picks[0], *self.clock.turns(round, phase, *picks))

    def simulated_seconds(self, round: int) -> float | None:
        """The slowest client of each phase plus the server's own time, or `None` with no clock or for round 0."""
        if self.clock is None or not round:
            return None
        phases = [columns[2] for phase in PHASES if (columns := self.turn_columns(round, phase))]
        return self.clock.server_seconds(round) + sum(float(each.max(initial=0)) for each in phases if each is not None)

    def class_totals(self) -> tuple[dict[str, int], dict[str, int]]:
        """The samples of each class that keep all clients apart, for training and for evaluation."""
        train, evaluate = (
            dict(zip(self.supply.classes, shares.totals.tolist(), strict=True))
            for shares in (self.train, self.evaluate)
        )
        return train, evaluate

    def check_runnable(self) -> None:
        """Refuse a plan that can be written down, but is too large to run."""
        fewer = "Draw a smaller fleet with --clients"
        limits.check_size("The fleet has {} clients", len(self.ids), limits.MAX_CLIENTS, f"{fewer}.")
        turns, most = self.schedule.sizes(self.rounds)
        limits.check_size("A round has {} clients", most, limits.MAX_ROUND_CLIENTS, f"{fewer}, or lower --fraction.")
        limits.check_size("The replay has {} turns", turns, limits.MAX_RUN_TURNS, f"{fewer}, or lower --rounds.")
        volumes = row_sums(self.train.counts)
        held = max(volumes.max(), row_sums(self.evaluate.counts).max())
        limits.check_size("A client would hold {} samples", held, limits.MAX_CLIENT_SAMPLES, "Lower --scale.")
        work, less = (volumes * self.epochs).max(), "Lower --epochs or --scale."
        limits.check_size("In one turn a client would go through {} samples", work, limits.MAX_TURN_SAMPLES, less)

    def digest(self) -> str:
        """Equal for two plans that make the same clients train on the same samples in the same rounds."""
        arrays = [self.roster.owner, self.roster.since, self.batch_sizes, self.epochs]
        for shares in (self.train, self.evaluate):
            arrays += [shares.counts.indptr, shares.counts.indices, shares.counts.data, shares.starts]
        digest = hashlib.blake2b(json.dumps([self.seed, self.rounds, self.ids, self.label_map]).encode())
        turns = (self.turn_columns(round, phase) or () for round in range(self.rounds + 1) for phase in PHASES)
        for group in chain([arrays], turns):
            for array in group:
                digest.update(b"" if array is None else np.append(array, -1).astype(np.float64).tobytes())
            digest.update(b";")
        return digest.hexdigest()

    def to_trace(self) -> Trace:
        """The planned clients and rounds as a trace with no metrics, which is what a dry run writes."""
        from tracekit.planning.preview import preview

        return preview(self)

    def __repr__(self) -> str:
        return (
            f"<Plan of {len(self.ids)} clients and {self.rounds} rounds, with {', '.join(self.factors) or 'no factor'}>"
        )
