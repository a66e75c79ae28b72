"""Taking a schedule out of the values of a relative factor. The workload applies its schedule by itself."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from tracekit.format.columns import Ints
from tracekit.planning.factors import SCALARS
from tracekit.planning.fleet import Fleet, Roster
from tracekit.planning.participation import OK, Picks
from tracekit.planning.rounding import Floats, medians, places_in_runs

_TOLERANCE = 1e-4


class _TurnValues(NamedTuple):
    """The turns that have a value above 0, by client and then by round."""

    clients: Ints
    """As ranks."""
    rounds: Ints
    logs: Floats
    """The values' logarithms."""


def without_schedule(fleet: Fleet, training: Picks) -> Fleet:
    """`fleet` with only the clients' own part of the relative factors' values."""
    fields = [scalar.field for scalar in SCALARS if scalar.relative]
    values = {field: _own_part(fleet.roster, fleet.values[field], training) for field in fields}
    return replace(fleet, values={**fleet.values, **values})


def _own_part(roster: Roster, values: Floats, training: Picks) -> Floats:
    """Each row's value without a schedule that all clients follow, by the round or by a client's own turns.

    If there is no such schedule and most clients were seen to keep their values, those stay as they are.
    """
    rows = np.flatnonzero(~np.isnan(values))
    if not len(rows) or not np.ptp(values[rows]):
        return values
    firsts = np.full(len(roster.ids), np.nan)
    owners, places = np.unique(roster.owner[rows], return_index=True)
    firsts[owners] = values[rows[places]]
    changed = np.unique(roster.owner[rows][values[rows] != firsts[roster.owner[rows]]])
    done = training.statuses == OK
    trained, places, counts = np.unique(roster.rank[training.clients[done]], return_index=True, return_counts=True)
    most_keep = len(np.setdiff1d(np.intersect1d(trained[counts > 1], owners), changed)) > len(changed)
    if most_keep and not len(changed):
        return values
    began = np.zeros(len(roster.ids), np.int64)
    began[trained] = training.rounds[done][places]
    estimate = _levelled(firsts, np.unique(began, return_inverse=True)[1], np.median(firsts[owners]))
    turns = _turns(roster, values, training)
    if not len(changed) or not len(turns.logs):
        return estimate[roster.owner]
    by_turn = not most_keep and _follows_turns(turns)
    if by_turn and not np.ptp(firsts[owners]):
        return firsts[roster.owner]
    parts, groups = _parts_beside_rounds(turns, len(roster.ids))
    if parts is not None and (not most_keep or not np.ptp(groups[turns.clients])):
        parts = _levelled(parts, groups, np.median(firsts[owners]))
        return np.where(np.isnan(parts), estimate, parts)[roster.owner]
    return values if most_keep else (firsts if by_turn else estimate)[roster.owner]


def _levelled(values: Floats, groups: Ints, level: float) -> Floats:
    """`values` in the same proportions within each group, whose median becomes `level`."""
    known = ~np.isnan(values)
    usual = medians(groups[known], values[known], groups.max() + 1)[groups]
    return values * np.divide(level, usual, out=np.full(len(usual), np.nan), where=usual > 0)


def _turns(roster: Roster, values: Floats, training: Picks) -> _TurnValues:
    had = values[roster.rows(training.clients, training.rounds)]
    kept = np.flatnonzero((training.statuses == OK) & (had > 0))
    kept = kept[np.argsort(roster.rank[training.clients[kept]], kind="stable")]
    return _TurnValues(roster.rank[training.clients[kept]], training.rounds[kept], np.log(had[kept]))


def _follows_turns(turns: _TurnValues) -> bool:
    """Whether every client's n-th value is the same multiple of its first."""
    numbers = places_in_runs(np.bincount(turns.clients))
    decays = turns.logs - turns.logs[np.arange(len(numbers)) - numbers]
    return bool(np.allclose(decays, decays[np.unique(numbers, return_index=True)[1]][numbers], 0, _TOLERANCE))


def _parts_beside_rounds(turns: _TurnValues, clients: int) -> tuple[Floats | None, Ints]:
    """Each client's part, if every value is its client's part times its round's, and each client's group.

    Parts can be compared only within a group: clients that shared a round, directly or through others.
    """
    from scipy.sparse.csgraph import breadth_first_order, connected_components

    rounds = clients + np.unique(turns.rounds, return_inverse=True)[1]
    root = rounds.max() + 1
    shape = (root + 1, root + 1)
    # Nodes are clients, then rounds. An edge holds the number of its turn, from 1.
    edges = csr_array((np.arange(1, len(rounds) + 1), (turns.clients, rounds)), shape=shape)
    edges = edges + edges.T
    groups = connected_components(edges, directed=False)[1]
    starts = np.unique(groups[:root], return_index=True)[1]
    rooted = edges + csr_array((np.ones(len(starts), np.int64), (np.full(len(starts), root), starts)), shape=shape)
    order, parents = breadth_first_order(rooted, root)
    nodes = order[1 + len(starts) :]
    links = turns.logs[np.minimum(edges[parents[nodes], nodes], len(rounds)) - 1]
    found = [0.0] * root
    for node, parent, log in zip(nodes.tolist(), parents[nodes].tolist(), links.tolist(), strict=True):
        found[node] = log - found[parent]
    logs = np.array(found)
    if not np.allclose(logs[turns.clients] + logs[rounds], turns.logs, 0, _TOLERANCE):
        return None, groups[:clients]
    has_turns = np.bincount(turns.clients, minlength=clients) > 0
    return np.where(has_turns, np.exp(logs[:clients]), np.nan), groups[:clients].astype(np.int64)
