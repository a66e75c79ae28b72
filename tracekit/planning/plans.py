"""A plan: what each client does in each round, and the same written out as a trace."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import TracekitError
from tracekit.format.columns import Column, Ints, Lists, Maps, Numbers, Table, Text
from tracekit.format.encoding import complete, offsets_of, shape_of
from tracekit.format.trace import Trace
from tracekit.planning import limits
from tracekit.planning.app_data import keeps_partitions
from tracekit.planning.assignments import Assignment, Turn
from tracekit.planning.factors import EPOCHS, Scalar
from tracekit.planning.fleet import Roster, count_columns, matches
from tracekit.planning.labels import Supply
from tracekit.planning.mixes import Shares
from tracekit.planning.optimization import Optimization
from tracekit.planning.participation import OK, PHASES, STATUSES, Schedule
from tracekit.planning.rounding import Floats, row_sums
from tracekit.planning.steps import Caps, capped_work
from tracekit.planning.timing import Clock
from tracekit.schema import Change, Client, ClientRound, Phase, Round, Run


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
    values: Mapping[Scalar, Floats]
    """Each row's value of the scalar factors."""
    optimization: Optimization
    train: Shares
    evaluate: Shares
    evaluation_recorded: bool
    schedule: Schedule
    clock: Clock | None
    caps: Caps | None
    """None if no turn has a number of steps in place of its epochs."""
    batches: Floats
    """Each row's `Assignment.batches`, or NaN."""
    insisted: tuple[str, ...]
    """Factors that a flag such as `--epochs` or `--scale` sets. They are verified even if they are off."""
    left: tuple[str, ...]
    """Factors that are left to the app."""
    kept: Mapping[Scalar, float | None]
    """The app's own value of each scalar factor in `left` (None if unknown), except for relative ones."""
    unrecorded: tuple[Scalar, ...]
    """The kept factors that the trace lacks."""
    units: Mapping[Scalar, float]
    """For each relative factor that is on, the fleet's median. An assignment has the client's value over that."""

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
            values={
                scalar.field: scalar.planned(values[row] / self.units.get(scalar, 1))
                for scalar, values in self.values.items()
            }
            | self.optimization.at(row),
            train=self.train.of(row, self.supply.classes),
            evaluate=self.evaluate.of(row, self.supply.classes),
            steps=_whole(self.steps(round, np.array([client]))[0]) if self.caps else None,
            batches=_whole(self.batches[row]),
        )

    def steps(self, round: int, clients: Ints) -> Floats:
        """The cap of each of these clients in that round, or NaN."""
        if self.caps is None:
            return np.full(len(clients), np.nan)
        return self.caps.of(round, clients, self.roster.rows(clients, round))

    @overload
    def turns(self, round: int, phase: Literal["train"] = ...) -> list[Turn]: ...
    @overload
    def turns(self, round: int, phase: Phase) -> list[Turn] | None: ...
    def turns(self, round: int, phase: Phase = "train") -> list[Turn] | None:
        """Who is picked, and how that ends. `None` leaves the choice of evaluating clients to the app.

        If participation is left to the app, these are all the clients, each as its turn would end if it were picked.
        """
        columns = self.turn_columns(round, phase)
        if columns is None:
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
        picks = self.schedule.picks(round, phase)
        if picks is None:
            return None
        if self.clock is None:
            return (*picks, None)
        work = self._capped_work(round, picks[0]) if self.caps and phase == "train" else None
        return (picks[0], *self.clock.turns(round, phase, *picks, work))

    def _capped_work(self, round: int, clients: Ints) -> Floats:
        rows = self.roster.rows(clients, round)
        values = {scalar.field: each[rows] for scalar, each in self.values.items()}
        work: Floats = capped_work(values, row_sums(self.train.counts[rows]), self.steps(round, clients))
        return work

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
        work, less = (volumes * self.values[EPOCHS]).max(), "Lower --epochs or --scale."
        limits.check_size("In one turn a client would go through {} samples", work, limits.MAX_TURN_SAMPLES, less)

    def digest(self) -> str:
        """Equal for two plans that make the same clients train on the same samples in the same rounds."""
        arrays = [self.roster.owner, self.roster.since, *self.values.values(), self.optimization.accumulation]
        for shares in (self.train, self.evaluate):
            arrays += [shares.counts.indptr, shares.counts.indices, shares.counts.data, shares.starts]
        if self.caps:
            arrays += [self.caps.usual, self.caps.recorded]
        digest = hashlib.blake2b(json.dumps([self.seed, self.rounds, self.ids, self.label_map]).encode())
        turns = (self.turn_columns(round, phase) or () for round in range(self.rounds + 1) for phase in PHASES)
        for group in chain([arrays], turns):
            for array in group:
                digest.update(b"" if array is None else np.append(array, -1).astype(np.float64).tobytes())
            digest.update(b";")
        digest.update(",".join(self.left).encode())
        return digest.hexdigest()

    def to_trace(self) -> Trace:
        """The planned clients and rounds as a trace with no metrics, which is what a dry run writes."""
        run = Run(source="replay", seed=self.seed, parent=self.parent, factors=list(self.factors))
        return Trace(_clients(self), _rounds(self), run)

    def __repr__(self) -> str:
        return (
            f"<Plan of {len(self.ids)} clients and {self.rounds} rounds, with {', '.join(self.factors) or 'no factor'}>"
        )


def _whole(value: float) -> int | None:
    return None if np.isnan(value) else int(value)


def _clients(plan: Plan) -> Table:
    """The table of clients, with their changes, for a dry run."""
    roster = plan.roster
    splits = {"": plan.train.counts} | ({"eval_": plan.evaluate.counts} if plan.evaluation_recorded else {})
    if keeps_partitions(plan.left):
        splits = {}

    known = {scalar.field: values for scalar, values in plan.values.items() if plan.kept.get(scalar, True)}

    def profiles(rows: Ints) -> dict[str, Column]:
        columns: dict[str, Column] = {field: Numbers(values[rows]) for field, values in known.items()}
        if plan.caps:
            capped = ~np.isnan(plan.caps.usual[rows])
            codes = np.zeros(capped.sum(), np.int32)
            columns["origins"] = Maps(offsets_of(capped * 1), Text(codes, ["epochs"]), Text(codes, ["partial"]))
        for prefix, counts in splits.items():
            columns |= count_columns(counts[rows], plan.supply.labels, prefix)
        return columns

    clients, rows = matches(roster.owner, roster.rank)
    first = np.diff(clients, prepend=-1) > 0
    later = rows[~first]
    # A change in a factor that is off is no change.
    changed = np.zeros(len(later), bool)
    for values in known.values():
        changed |= values[later] != values[later - 1]
    for counts in splits.values():
        changed |= row_sums(abs(counts[later] - counts[later - 1])) > 0
    later = later[changed]
    changes = complete(shape_of(Change), len(later), profiles(later) | {"round": Numbers(roster.since[later])})
    offsets = offsets_of(np.bincount(clients[~first][changed], minlength=len(plan.ids)))
    columns = profiles(rows[first]) | {"id": Text.of(plan.ids), "changes": Lists(offsets, changes)}
    return complete(shape_of(Client), len(plan.ids), columns)


def _rounds(plan: Plan) -> Table:
    """The table of rounds, with their turns, for a dry run."""
    numbers = range(1, plan.rounds + 1)
    parts: list[tuple[NDArray[Any], ...]] = [(np.zeros(0, np.int64),) * 5]
    for number in numbers if plan.schedule.imposed else ():
        for code, phase in enumerate(PHASES):
            if turns := plan.turn_columns(number, phase):
                size, seconds = len(turns[0]), turns[0][:0] if turns[2] is None else turns[2]
                parts.append((np.full(size, number - 1), np.full(size, code), turns[0], turns[1], seconds))
    rounds, phases, clients, statuses, seconds = (np.concatenate(part) for part in zip(*parts, strict=True))
    entries: dict[str, Column] = {
        "id": Text(clients.astype(np.int32), list(plan.ids)),
        "phase": Text(phases.astype(np.int32), PHASES),
        "status": Text(statuses.astype(np.int32), STATUSES),
    }
    if plan.caps:
        caps = np.concatenate(
            [np.zeros(0), *(plan.steps(int(part[0][0]) + 1, part[2]) for part in parts if len(part[0]))]
        )
        known = ~np.isnan(caps) & (phases == PHASES.index("train")) & (statuses == OK)
        entries["steps"] = Numbers(np.nan_to_num(caps).astype(np.int64), known=known)
    columns: dict[str, Column] = {"round": Numbers(np.array(numbers, np.int64))}
    if plan.clock and plan.schedule.imposed:
        entries["simulated_seconds"] = Numbers(seconds.astype(np.float64))
        columns["simulated_seconds"] = Numbers(np.array([plan.simulated_seconds(number) for number in numbers], float))
    offsets = offsets_of(np.bincount(rounds, minlength=plan.rounds))
    columns["clients"] = Lists(offsets, complete(shape_of(ClientRound), len(clients), entries))
    return complete(shape_of(Round), plan.rounds, columns)
