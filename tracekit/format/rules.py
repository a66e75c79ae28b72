"""The rules for what a trace holds, whichever form it came in.

Each rule is a function that yields findings, named as in spec/rules.md. They come in three groups: for one column, for
a table of profiles, and for the order and identity of clients and rounds.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np

from tracekit.format import limits
from tracekit.format.columns import (
    Choice,
    Column,
    Ints,
    Lists,
    Maps,
    Mask,
    Numbers,
    Ragged,
    Table,
    Text,
    expect,
    offsets_of,
)
from tracekit.format.consistency import MAY_BE_HIGH, MAY_BE_LOW, VOLUME_OF, Bound, contradict, exceeds, too_few
from tracekit.format.encoding import Shape, shape_of
from tracekit.format.findings import BrokenRules, Finding, quote
from tracekit.format.trace import Trace
from tracekit.schema import Client, Round, Run

LISTED = 100
_NOT_VALUES = {"id", "round", "changes", "origins"}


def checked(trace: Trace) -> Trace:
    """`trace` itself, unless it breaks a rule."""
    if findings := list(_findings(trace)):
        raise BrokenRules(findings)
    trace.found_valid = True
    return trace


def _findings(trace: Trace) -> Iterator[Finding]:
    run, clients, rounds = tables(trace)
    later = [Place(name, column, None) for name, column in trace.later.items()]
    for root in (run, clients, rounds, *later):
        for place in root.walk():
            for rule in (minimum, finite, allowed, text, unique_keys):
                yield from rule(place)
    changes = clients["changes"]
    for place in (clients, changes["items"]):
        if len(place.column):
            profiles = _Profiles(place)
            for profile_rule in (origin_fields, withheld, label_sum, distinct_labels, min_count):
                yield from profile_rule(profiles)
    yield from start_time(run["started"])
    yield from client_ids(clients["id"])
    yield from rising("rising-changes", changes["items"]["round"], expect(changes.column, Lists).owners)
    yield from rising("rising-rounds", rounds["round"], np.zeros(len(rounds.column), int))
    yield from known_clients(rounds["clients"]["items"]["id"], trace.ids)
    yield from one_entry(rounds["clients"])


@dataclass(frozen=True)
class Place:
    """A column that can say where in the trace its rows are. It has no `shape` in a later version's field."""

    name: str
    column: Column
    shape: Shape | None
    parent: "Place | None" = None

    def __getitem__(self, name: str) -> "Place":
        """A table's field, a list's `items`, or a map's `keys` or `values`."""
        column = self.column.columns[name] if isinstance(self.column, Table) else getattr(self.column, name)
        shape = Shape("text") if name == "keys" else self.shape and self.shape.members.get(name)
        return Place(name, column, shape, self)

    def walk(self) -> Iterator["Place"]:
        """This column and all inside it, but for those that hold no value."""
        column = self.column
        if len(column) and (column.known is None or column.known.any()):
            yield self
            inner = {Lists: ["items"], Maps: ["keys", "values"]}.get(type(column), [])
            for name in column.columns if isinstance(column, Table) else inner:
                yield from self[name].walk()

    def value(self, row: int) -> str:
        return quote(self.column.read(row, row + 1)[0])

    def findings(self, rule: str, wrong: Mask, problem: Callable[[int], str]) -> Iterator[Finding]:
        """A finding for each of the first wrong rows, and one that counts the rest."""
        if not wrong.any():
            return
        rows = np.flatnonzero(wrong)
        for row in rows[:LISTED].tolist():
            yield Finding(rule, self.describe(row), problem(row))
        if len(rows) > LISTED:
            first, rest = int(rows[LISTED]), len(rows) - LISTED
            yield Finding(rule, self.describe(first), f"{problem(first)}, the first of {rest:,} more like this", rest)

    def describe(self, row: int) -> str:
        """The row's path as in the JSON form, with the round and client that it is about."""
        path, about = self._trace_back(row)
        return f"{path} ({', '.join(about)})" if about else path

    def _trace_back(self, row: int) -> tuple[str, list[str]]:
        about = []
        if isinstance(self.column, Table) and self.shape:
            names = {"id": "client", "round": "round"}
            about = [f"{word} {self[name].value(row)}" for name, word in names.items() if name in self.shape.members]
        if self.parent is None:
            return (f"{self.name}[{row}]" if about else self.name), about
        outer, step = self.parent.column, f".{self.name}"
        if isinstance(outer, Ragged):
            entry, row = row, int(np.searchsorted(outer.offsets, row, "right")) - 1
            step = f"[{self.parent['keys'].value(entry) if isinstance(outer, Maps) else entry - outer.offsets[row]}]"
        path, outer_about = self.parent._trace_back(row)
        return path + ("" if isinstance(outer, Choice) else step), outer_about + about


def tables(trace: Trace) -> tuple[Place, Place, Place]:
    """The run, the clients and the rounds."""
    return (
        Place("run", trace.run_table, shape_of(Run)),
        Place("clients", trace.client_table, shape_of(Client)),
        Place("rounds", trace.round_table, shape_of(Round)),
    )


# Rules for one column, which follow from its shape.


def minimum(place: Place) -> Iterator[Finding]:
    column, least = place.column, place.shape and place.shape.minimum
    if isinstance(column, Numbers) and least is not None:
        wrong = (column.values < least) & column.mask
        yield from place.findings("minimum", wrong, lambda row: f"is {place.value(row)}, but cannot be below {least}")


def finite(place: Place) -> Iterator[Finding]:
    column = place.column
    if isinstance(column, Numbers) and place.shape and place.shape.finite:
        wrong = ~np.isfinite(column.values) & column.mask
        yield from place.findings("finite", wrong, lambda row: f"is {place.value(row)}, but must be a finite number")


def allowed(place: Place) -> Iterator[Finding]:
    column, names = place.column, place.shape and place.shape.allowed
    if isinstance(column, Text) and names:
        wrong, listed = (column.positions_in(names) < 0) & column.mask, ", ".join(names)
        yield from place.findings("allowed", wrong, lambda row: f"is {place.value(row)}, but must be one of {listed}")


def text(place: Place) -> Iterator[Finding]:
    column = place.column
    if not isinstance(column, Text):
        return
    # One pass over all the names clears nearly every column, with no call for each name.
    joined = "".join(column.names)
    if not _bad_character(joined) and max(map(len, column.names)) * 4 <= limits.TEXT_BYTES:
        return
    faults = [_text_fault(name) for name in column.names]
    wrong = np.array(faults, bool)[column.codes] & column.mask
    yield from place.findings("text", wrong, lambda row: f"is {place.value(row)}, which {faults[column.codes[row]]}")


def _text_fault(string: str) -> str | None:
    """Why a trace cannot hold `string`, if it cannot."""
    if fault := _bad_character(string):
        return fault
    return f"is longer than {limits.TEXT_BYTES:,} bytes" if len(string.encode()) > limits.TEXT_BYTES else None


def _bad_character(string: str) -> str | None:
    try:
        string.encode()
    except UnicodeEncodeError:
        return "is not valid Unicode"
    return "has a NUL character" if "\0" in string else None


def unique_keys(place: Place) -> Iterator[Finding]:
    column = place.column
    if isinstance(column, Maps) and len(column.keys) > 1:
        pairs = column.owners * len(column.keys.names)
        pairs += column.keys.codes
        yield from place["keys"].findings("unique-keys", _repeats(pairs), lambda _: "is given more than once")


def _repeats(numbers: Ints) -> Mask:
    """Which numbers equal an earlier one."""
    repeated = np.zeros(len(numbers), bool)
    if (numbers[1:] <= numbers[:-1]).any():
        ordered = np.sort(numbers)
        equal = ordered[1:] == ordered[:-1]
        if equal.any():
            repeated[np.argsort(numbers, kind="stable")[1:][equal]] = True
    return repeated


# Rules for profiles, which hold for clients and for their changes alike.


class _Profiles:
    """A table of profiles, with the origins of its values."""

    def __init__(self, place: Place) -> None:
        self.place, self.table = place, expect(place.column, Table)
        self.origins = self.table.maps("origins")
        self.fields = self.table.columns.keys() - _NOT_VALUES

    @cached_property
    def owners(self) -> Ints:
        """The row of each entry in `origins`."""
        return self.origins.owners

    def marked(self, field: str, *origins: str) -> Mask:
        """The rows in which `field` has one of `origins`."""
        rows = np.zeros(len(self.table), bool)
        if field in self.origins.keys.names:
            chosen = expect(self.origins.values, Text).positions_in(origins) >= 0
            rows[self.owners[chosen & self.origins.keys.equals(field)]] = True
        return rows

    def bound(self, field: str, values: Ints) -> Bound:
        """`values`, which `field` states or implies, with the rows in which they bound the true ones."""
        known = self.table.columns[field].mask
        return Bound(values, known & ~self.marked(field, *MAY_BE_HIGH), known & ~self.marked(field, *MAY_BE_LOW))


def origin_fields(profiles: _Profiles) -> Iterator[Finding]:
    keys, fields = profiles.origins.keys, profiles.fields
    wrong = np.array([name not in fields and not name.startswith("custom.") for name in keys.names], bool)[keys.codes]
    yield from profiles.place["origins"]["keys"].findings("origin-fields", wrong, lambda _: "names no value")


def withheld(profiles: _Profiles) -> Iterator[Finding]:
    keys, custom = profiles.origins.keys, profiles.table.maps("custom")
    entries = np.flatnonzero(expect(profiles.origins.values, Text).equals("withheld"))
    if not len(entries):
        return
    rows, codes = profiles.owners[entries], keys.codes[entries].astype(np.int64)
    dotted = Text(custom.keys.codes, [f"custom.{name}" for name in custom.keys.names]).positions_in(keys.names)
    present = np.isin(codes * len(custom) + rows, dotted.astype(np.int64) * len(custom) + custom.owners)
    for name in profiles.fields.intersection(keys.names):
        given = np.diff(custom.offsets) > 0 if name == "custom" else profiles.table.columns[name].mask
        present |= given[rows] & (codes == keys.names.index(name))
    wrong = np.zeros(len(keys), bool)
    wrong[entries[present]] = True
    yield from profiles.place["origins"]["keys"].findings("withheld", wrong, lambda _: "is withheld, but has a value")


def label_sum(profiles: _Profiles) -> Iterator[Finding]:
    for field, volume_field in VOLUME_OF.items():
        yield from _label_sum(profiles, field, volume_field)


def _label_sum(profiles: _Profiles, field: str, volume_field: str) -> Iterator[Finding]:
    counts, volume = profiles.table.maps(field), profiles.table.numbers(volume_field).values
    if not counts.mask.any():
        return
    entries = expect(counts.values, Numbers).values
    wrong = contradict(profiles.bound(field, _row_sums(counts, entries)), profiles.bound(volume_field, volume))
    if entries.sum(dtype=float) >= 2.0**63:  # Such a sum wraps around, and could land on the volume.
        wrong |= np.bincount(counts.owners, entries, len(counts)) > 2.0**63

    def problem(row: int) -> str:
        total, stated = sum(counts.read(row, row + 1)[0].values()), profiles.place[volume_field].value(row)
        return f"adds up to {total}, but {volume_field} is {stated}"

    yield from profiles.place[field].findings("label-sum", wrong, problem)


def distinct_labels(profiles: _Profiles) -> Iterator[Finding]:
    table, place = profiles.table, profiles.place["distinct_labels"]
    if not place.column.mask.any():
        return
    counts, volume, distinct = table.maps("label_counts"), table.numbers("volume"), table.numbers("distinct_labels")
    held = _row_sums(counts, expect(counts.values, Numbers).values > 0)
    stated = profiles.bound("distinct_labels", distinct.values)
    wrong = contradict(stated, profiles.bound("label_counts", held))
    yield from place.findings(
        "distinct-labels", wrong, lambda row: f"is {place.value(row)}, but label_counts has {held[row]} with samples"
    )
    many = exceeds(stated, profiles.bound("volume", volume.values))
    yield from place.findings(
        "distinct-labels", many & ~wrong, lambda row: f"is {place.value(row)}, but volume is {volume.values[row]}"
    )


def min_count(profiles: _Profiles) -> Iterator[Finding]:
    least = profiles.table.numbers("min_count")
    if not least.mask.any():
        return
    for field in VOLUME_OF:
        counts = profiles.table.maps(field)
        entries = expect(counts.values, Numbers).values
        floor = np.where(least.mask & profiles.marked(field, "suppressed"), least.values, 0)[counts.owners]
        wrong = too_few(entries, floor)
        yield from profiles.place[field]["values"].findings("min-count", wrong, lambda _: "is below min_count")


def _row_sums(counts: Maps, entries: Ints | Mask) -> Ints:
    return np.diff(offsets_of(entries)[counts.offsets])


# Rules that tie rows together: who the clients are, and the order of events.


def start_time(place: Place) -> Iterator[Finding]:
    started = place.column.read()[0]
    try:
        valid = started is None or datetime.fromisoformat(started).tzinfo is not None
    except ValueError:
        valid = False
    if not valid:
        yield Finding("start-time", place.describe(0), f"is {place.value(0)}, not an ISO 8601 time with a UTC offset")


def client_ids(place: Place) -> Iterator[Finding]:
    ids = expect(place.column, Text)
    yield from place.findings("client-ids", _repeats(ids.codes), lambda _: "is also an earlier client's id")
    if "" in ids.names:
        yield from place.findings("client-ids", ids.equals(""), lambda _: "is empty")


def rising(rule: str, place: Place, owners: Ints) -> Iterator[Finding]:
    """The round numbers that are not above the one before them with the same owner."""
    numbers = expect(place.column, Numbers).values
    wrong = np.zeros(len(owners), bool)
    wrong[1:] = (numbers[1:] <= numbers[:-1]) & (owners[1:] == owners[:-1])
    yield from place.findings(rule, wrong, lambda row: f"comes after round {numbers[row - 1]}")


def known_clients(place: Place, fleet: list[str]) -> Iterator[Finding]:
    ids = expect(place.column, Text)
    if not set(fleet).issuperset(ids.names):
        yield from place.findings("known-clients", ids.positions_in(fleet) < 0, lambda _: "is not among the clients")


def one_entry(lists: Place) -> Iterator[Finding]:
    place = lists["items"]
    ids, phases = expect(place["id"].column, Text), expect(place["phase"].column, Text)
    triples = (expect(lists.column, Lists).owners * len(phases.names) + phases.codes) * len(ids.names)
    wrong = _repeats(triples + ids.codes)
    yield from place.findings("one-entry", wrong, lambda row: f"is a second entry for {place['phase'].value(row)}")
