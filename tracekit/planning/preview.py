"""A plan written out as a trace."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tracekit.format.columns import Column, Ints, Lists, Maps, Numbers, Table, Text
from tracekit.format.encoding import complete, offsets_of, shape_of
from tracekit.format.trace import Trace
from tracekit.planning.fleet import matches
from tracekit.planning.participation import PHASES, STATUSES
from tracekit.planning.plans import Plan
from tracekit.planning.rounding import row_sums
from tracekit.schema import Change, Client, ClientRound, Round, Run


def preview(plan: Plan) -> Trace:
    run = Run(source="replay", seed=plan.seed, parent=plan.parent, factors=list(plan.factors))
    return Trace(_clients(plan), _rounds(plan), run)


def count_columns(counts: csr_array, labels: Sequence[str], prefix: str = "") -> dict[str, Column]:
    """The fields `volume` and `label_counts` for a client-by-label matrix."""
    keys = Text(counts.indices.astype(np.int32, copy=False), list(labels))
    return {
        f"{prefix}volume": Numbers(row_sums(counts).astype(np.int64)),
        f"{prefix}label_counts": Maps(
            counts.indptr.astype(np.int64), keys, Numbers(counts.data.astype(np.int64, copy=False))
        ),
    }


def _clients(plan: Plan) -> Table:
    roster = plan.roster
    splits = {"": plan.train.counts} | ({"eval_": plan.evaluate.counts} if plan.evaluation_recorded else {})

    def profiles(rows: Ints) -> dict[str, Column]:
        settings = {"batch_size": plan.batch_sizes, "epochs": plan.epochs}
        columns: dict[str, Column] = {
            name: Numbers(values[rows]) for name, values in settings.items() if name not in plan.unknown
        }
        for prefix, counts in splits.items():
            columns |= count_columns(counts[rows], plan.supply.labels, prefix)
        return columns

    clients, rows = matches(roster.owner, roster.rank)
    first = np.diff(clients, prepend=-1) > 0
    later = rows[~first]
    # A change in a factor that is off is no change.
    changed = (plan.batch_sizes[later] != plan.batch_sizes[later - 1]) | (plan.epochs[later] != plan.epochs[later - 1])
    for counts in splits.values():
        changed |= row_sums(abs(counts[later] - counts[later - 1])) > 0
    later = later[changed]
    changes = complete(shape_of(Change), len(later), profiles(later) | {"round": Numbers(roster.since[later])})
    offsets = offsets_of(np.bincount(clients[~first][changed], minlength=len(plan.ids)))
    columns = profiles(rows[first]) | {"id": Text.of(plan.ids), "changes": Lists(offsets, changes)}
    return complete(shape_of(Client), len(plan.ids), columns)


def _rounds(plan: Plan) -> Table:
    numbers = range(1, plan.rounds + 1)
    parts: list[tuple[NDArray[Any], ...]] = [(np.zeros(0, np.int64),) * 5]
    for number in numbers:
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
    columns: dict[str, Column] = {"round": Numbers(np.array(numbers, np.int64))}
    if plan.clock:
        entries["simulated_seconds"] = Numbers(seconds.astype(np.float64))
        columns["simulated_seconds"] = Numbers(np.array([plan.simulated_seconds(number) for number in numbers], float))
    offsets = offsets_of(np.bincount(rounds, minlength=plan.rounds))
    columns["clients"] = Lists(offsets, complete(shape_of(ClientRound), len(clients), entries))
    return complete(shape_of(Round), plan.rounds, columns)
