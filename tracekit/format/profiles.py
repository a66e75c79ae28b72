"""Rules for what a client's values say about each other. They hold for clients and for their changes alike."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from tracekit.format.columns import Ints, Maps, Mask, Numbers, Table, Text, expect
from tracekit.format.consistency import MAY_BE_HIGH, MAY_BE_LOW, VOLUME_OF, Bound, contradict, exceeds, too_few
from tracekit.format.encoding import offsets_of
from tracekit.format.findings import Finding
from tracekit.format.places import Place

_NOT_VALUES = {"id", "round", "changes", "origins"}


class Profiles:
    """A table of profiles, and how far its values can be trusted."""

    def __init__(self, place: Place) -> None:
        self.place, self.table = place, expect(place.column, Table)
        self.origins = self.table.maps("origins")

    @cached_property
    def owners(self) -> Ints:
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


def _row_sums(counts: Maps, entries: Ints | Mask) -> Ints:
    return np.diff(offsets_of(entries)[counts.offsets])


def origin_fields(profiles: Profiles) -> Iterator[Finding]:
    keys, fields = profiles.origins.keys, profiles.table.columns.keys() - _NOT_VALUES
    wrong = np.array([name not in fields and not name.startswith("custom.") for name in keys.names], bool)[keys.codes]
    yield from profiles.place["origins"]["keys"].findings("origin-fields", wrong, lambda _: "names no value")


def withheld(profiles: Profiles) -> Iterator[Finding]:
    keys, custom = profiles.origins.keys, profiles.table.maps("custom")
    entries = np.flatnonzero(expect(profiles.origins.values, Text).equals("withheld"))
    if not len(entries):
        return
    rows, codes = profiles.owners[entries], keys.codes[entries].astype(np.int64)
    dotted = Text(custom.keys.codes, [f"custom.{name}" for name in custom.keys.names]).positions_in(keys.names)
    present = np.isin(codes * len(custom) + rows, dotted.astype(np.int64) * len(custom) + custom.owners)
    for name in (profiles.table.columns.keys() - _NOT_VALUES).intersection(keys.names):
        given = np.diff(custom.offsets) > 0 if name == "custom" else profiles.table.columns[name].mask
        present |= given[rows] & (codes == keys.names.index(name))
    wrong = np.zeros(len(keys), bool)
    wrong[entries[present]] = True
    yield from profiles.place["origins"]["keys"].findings("withheld", wrong, lambda _: "is withheld, but has a value")


def label_sum(profiles: Profiles) -> Iterator[Finding]:
    for counts, volume in VOLUME_OF.items():
        yield from _label_sum(profiles, counts, volume)


def _label_sum(profiles: Profiles, field: str, volume_field: str) -> Iterator[Finding]:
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


def distinct_labels(profiles: Profiles) -> Iterator[Finding]:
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


def min_count(profiles: Profiles) -> Iterator[Finding]:
    least = profiles.table.numbers("min_count")
    for field in VOLUME_OF if least.mask.any() else ():
        counts = profiles.table.maps(field)
        entries = expect(counts.values, Numbers).values
        floor = np.where(least.mask & profiles.marked(field, "suppressed"), least.values, 0)[counts.owners]
        wrong = too_few(entries, floor)
        yield from profiles.place[field]["values"].findings("min-count", wrong, lambda _: "is below min_count")


RULES = (origin_fields, withheld, label_sum, distinct_labels, min_count)
