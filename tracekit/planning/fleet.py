"""A trace's clients as arrays, with one row for each profile that a client has over the rounds."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from tracekit.errors import InvalidTraceError, TracekitError
from tracekit.format.columns import Column, Ints, Maps, Numbers, Table, Text, expect
from tracekit.format.encoding import offsets_of
from tracekit.format.trace import Trace
from tracekit.planning.factors import SCALARS
from tracekit.planning.rounding import Floats, places_in_runs, row_sums
from tracekit.seeds import derive_seed

_FIELDS = (*(scalar.field for scalar in SCALARS), "accumulation", "volume", "eval_volume", "distinct_labels")
_NUMBER = re.compile(r"(?:(?:class|label)[ _-]?)?(-?\d{1,18})(?:\.0*)?")


@dataclass(frozen=True, eq=False)
class Roster:
    """Which row holds for which client and when. Rows are sorted by id, so the trace's order cannot sway a plan."""

    ids: Sequence[str]
    rank: Ints
    """Each client's place among the sorted ids."""
    owner: Ints
    """Each row's client, as a rank."""
    since: Ints
    """Each row's first round."""

    @cached_property
    def _keys(self) -> tuple[Ints, Ints]:
        starts, steps = np.unique(self.since, return_inverse=True)
        return starts, self.owner * len(starts) + steps

    def rows(self, clients: Any, rounds: Any) -> Any:
        """The row in force for each client in each round."""
        starts, keys = self._keys
        return np.searchsorted(keys, self.rank[clients] * len(starts) + np.searchsorted(starts, rounds, "right")) - 1

    def clients_among(self, rows: Any) -> int:
        """How many clients these rows belong to."""
        return len(np.unique(self.owner[rows]))


@dataclass(frozen=True, eq=False)
class Fleet:
    """What the trace says, with NaN for unknown values."""

    roster: Roster
    labels: Sequence[str]
    values: Mapping[str, Floats]
    """Profile fields; `held`, the share of the run for which a row holds; and flags on the fields' origins."""
    counts: csr_array
    eval_counts: csr_array
    optimizers: Sequence[str]
    """The names for which the value `optimizer` has positions."""

    def mean(self, values: Floats) -> float | None:
        """The mean over clients and rounds of the values that are known."""
        known = ~np.isnan(values)
        return float(np.average(values[known], weights=self.values["held"][known])) if known.any() else None


def knows(trace: Trace, *fields: str) -> bool:
    """Whether any client has a value for one of these fields of its profile, in any round."""
    tables = (trace.client_table, trace.client_table.table("changes"))
    return any(table.columns[field].mask.any() for table in tables for field in fields)


def volumes_are_weights(trace: Trace) -> bool:
    """Whether any client's volume is only the aggregation weight of its replies."""
    return bool(_origins(trace.client_table, "volume", ["unverified"]).any())


def read_fleet(trace: Trace) -> Fleet:
    """The clients of `trace`, with their changes."""
    ids, changes = trace.ids, trace.client_table.table("changes")
    if not ids:
        raise TracekitError("The trace has no clients, so there is nothing to plan.")
    if len(set(ids)) < len(ids):
        raise InvalidTraceError("Two clients of the trace have the same id. `tracekit validate` lists them.")
    tables = (trace.client_table, changes)
    clients = np.concatenate([np.arange(len(ids)), trace.client_table.lists("changes").owners])
    since = np.concatenate([np.zeros(len(ids), np.int64), changes.numbers("round").values.astype(np.int64)])
    roster, order = _sorted(ids, clients, since)
    values = {name: np.concatenate([table.numbers(name).floats() for table in tables])[order] for name in _FIELDS}
    entries = {field: [_entries(table, field) for table in tables] for field in ("label_counts", "eval_label_counts")}
    keys = [part[1] for parts in entries.values() for part in parts]
    labels = label_order({name for text in keys for name in compress(text.names, np.bincount(text.codes))})

    def origins_of(field: str, *kinds: str) -> Ints:
        return np.concatenate([_origins(table, field, kinds) for table in tables])[order]

    counts, origins = {}, origins_of("label_counts", "suppressed", "noised", "partial")
    for kind, field in (("partial", "epochs"), ("inferred", "epochs"), ("partial", "volume")):
        values[f"{kind}_{field}"] = origins_of(field, kind) * 1.0
    for field, volume in (("label_counts", "volume"), ("eval_label_counts", "eval_volume")):
        counts[field] = _matrix(entries[field], labels)[order]
        counted = np.concatenate([table.columns[field].mask for table in tables])[order]
        sums = row_sums(counts[field])
        # Inexact counts that came out empty do not show that the client is.
        counted &= (sums > 0) | (origins == 0)
        values[volume] = np.where(np.isnan(values[volume]) & counted, sums, values[volume])
    floors = np.concatenate([table.columns["min_count"].mask for table in tables])[order]
    values["inexact"] = (origins > 0) * 1.0
    values["suppressed"] = ((origins == 1) | (floors & (origins == 0))) * 1.0
    last = max(1, int(since.max()), int(trace.round_table.numbers("round").values.max(initial=0)))
    values["held"] = _held(roster, last)
    texts = [table.text("optimizer") for table in tables]
    optimizers = sorted({text.names[code] for text in texts for code in np.unique(text.codes[text.mask])})
    codes = np.concatenate([text.positions_in(optimizers) for text in texts])[order]
    values["optimizer"] = np.where(codes < 0, np.nan, codes)
    return Fleet(roster, labels, values, counts["label_counts"], counts["eval_label_counts"], optimizers)


def count_columns(counts: csr_array, labels: Sequence[str], prefix: str = "") -> dict[str, Column]:
    """The fields `volume` and `label_counts` for a client-by-label matrix."""
    keys = Text(counts.indices.astype(np.int32, copy=False), list(labels))
    return {
        f"{prefix}volume": Numbers(row_sums(counts).astype(np.int64)),
        f"{prefix}label_counts": Maps(
            counts.indptr.astype(np.int64), keys, Numbers(counts.data.astype(np.int64, copy=False))
        ),
    }


def label_key(name: str) -> int | str:
    """What a name is compared by: its number if it is one ("3", "3.0", "class3"), else its text in any case."""
    text = unicodedata.normalize("NFKC", name).strip().casefold()
    number = _NUMBER.fullmatch(text)
    return int(number[1]) if number else text


def label_order(labels: Iterable[str]) -> list[str]:
    """Numbers by value, then names alphabetically.

    >>> label_order(["dog", "10", "Cat", "2.0"])
    ['2.0', '10', 'Cat', 'dog']
    """
    return sorted(labels, key=lambda label: (isinstance(key := label_key(label), str), key, label))


def resample(fleet: Fleet, size: int, seed: int) -> tuple[Fleet, Ints]:
    """A fleet of `size` whole clients, and the client that each one copies. All are copied about equally often."""
    roster = fleet.roster
    copies, extra = divmod(size, len(roster.ids))
    lucky = np.random.default_rng(derive_seed(seed, "clients")).permutation(len(roster.ids))[roster.rank] < extra
    sources = np.repeat(np.arange(len(roster.ids)), copies + lucky)
    mark = "#"
    while any(mark in name for name in roster.ids):
        mark += "#"
    numbers = places_in_runs(copies + lucky).tolist()
    names = (roster.ids[source] for source in sources.tolist())
    ids = [f"{name}{mark}{number + 1}" if number else name for name, number in zip(names, numbers, strict=True)]
    clients, rows = matches(roster.owner, roster.rank[sources])
    drawn, order = _sorted(ids, clients, roster.since[rows])
    rows = rows[order]
    values = {name: column[rows] for name, column in fleet.values.items()}
    counts, eval_counts = fleet.counts[rows], fleet.eval_counts[rows]
    return replace(fleet, roster=drawn, values=values, counts=counts, eval_counts=eval_counts), sources


def matches(keys: Ints, wanted: Ints) -> tuple[Ints, Ints]:
    """Every pair of a position in `wanted` and a position in the sorted `keys` that hold the same value."""
    starts = np.searchsorted(keys, wanted)
    lengths = np.searchsorted(keys, wanted, "right") - starts
    which = np.repeat(np.arange(len(wanted)), lengths)
    return which, starts[which] + places_in_runs(lengths)


def _sorted(ids: Sequence[str], clients: Ints, since: Ints) -> tuple[Roster, Ints]:
    rank = np.argsort(sorted(range(len(ids)), key=ids.__getitem__))
    order = np.lexsort((since, rank[clients]))
    return Roster(ids, rank, rank[clients][order], since[order]), order


def _held(roster: Roster, last: int) -> Floats:
    starts = np.maximum(roster.since, 1).astype(np.float64)
    ends = np.where(np.diff(roster.owner, append=-1) == 0, np.roll(starts, -1), last + 1.0)
    # A profile that was replaced before round 1 still counts where nothing else is known.
    return np.maximum((ends - starts) / last, 1e-15)


def _entries(table: Table, field: str) -> tuple[Ints, Text, Ints]:
    """The counts above 0: how many each row has, their labels and their values."""
    column = table.maps(field)
    values, owners = expect(column.values, Numbers).values, column.owners
    kept = (values > 0) & column.mask[owners]
    keys = Text(column.keys.codes[kept], column.keys.names)
    return np.bincount(owners[kept], minlength=len(table)), keys, values[kept].astype(np.int64)


def _matrix(entries: Sequence[tuple[Ints, Text, Ints]], labels: Sequence[str]) -> csr_array:
    parts = [(lengths, keys.positions_in(labels), values) for lengths, keys, values in entries]
    lengths, columns, values = (np.concatenate(part) for part in zip(*parts, strict=True))
    return csr_array((values, columns, offsets_of(lengths)), shape=(len(lengths), len(labels))).sorted_indices()


def _origins(table: Table, field: str, kinds: Sequence[str]) -> Ints:
    """For each row, which of `kinds` the origin of `field` is, counting from 1. It is 0 for any other."""
    origins, found = table.maps("origins"), np.zeros(len(table), np.int64)
    about = origins.keys.equals(field)
    found[origins.owners[about]] = expect(origins.values, Text).positions_in(kinds)[about] + 1
    return found
