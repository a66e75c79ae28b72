"""Rules that tie a trace's rows together: who the clients are, and the order of events."""

from collections.abc import Iterator
from datetime import datetime

import numpy as np

from tracekit.format.columns import Ints, Numbers, expect
from tracekit.format.findings import Finding
from tracekit.format.places import Place, tables
from tracekit.format.trace import Trace
from tracekit.format.values import repeats


def start_time(trace: Trace) -> Iterator[Finding]:
    place = tables(trace)[0]["started"]
    started = place.column.read()[0]
    try:
        valid = started is None or datetime.fromisoformat(started).tzinfo is not None
    except ValueError:
        valid = False
    if not valid:
        yield Finding("start-time", place.describe(0), f"is {place.value(0)}, not an ISO 8601 time with a UTC offset")


def client_ids(trace: Trace) -> Iterator[Finding]:
    place, ids = tables(trace)[1]["id"], trace.client_table.text("id")
    yield from place.findings("client-ids", repeats(ids.codes), lambda _: "is also an earlier client's id")
    if "" in ids.names:
        yield from place.findings("client-ids", ids.equals(""), lambda _: "is empty")


def rising_changes(trace: Trace) -> Iterator[Finding]:
    owners = trace.client_table.lists("changes").owners
    yield from _rising("rising-changes", tables(trace)[1]["changes"]["items"]["round"], owners)


def rising_rounds(trace: Trace) -> Iterator[Finding]:
    yield from _rising("rising-rounds", tables(trace)[2]["round"], np.zeros(len(trace.rounds), int))


def _rising(rule: str, place: Place, owners: Ints) -> Iterator[Finding]:
    numbers, wrong = expect(place.column, Numbers).values, np.zeros(len(owners), bool)
    wrong[1:] = (numbers[1:] <= numbers[:-1]) & (owners[1:] == owners[:-1])
    yield from place.findings(rule, wrong, lambda row: f"comes after round {numbers[row - 1]}")


def known_clients(trace: Trace) -> Iterator[Finding]:
    ids, fleet = trace.client_round_table.text("id"), set(trace.ids)
    if not fleet.issuperset(ids.names):
        place, wrong = tables(trace)[2]["clients"]["items"]["id"], ids.positions_in(trace.ids) < 0
        yield from place.findings("known-clients", wrong, lambda _: "is not among the clients")


def one_entry(trace: Trace) -> Iterator[Finding]:
    ids, phases = trace.client_round_table.text("id"), trace.client_round_table.text("phase")
    triples = (trace.round_table.lists("clients").owners * len(phases.names) + phases.codes) * len(ids.names)
    place = tables(trace)[2]["clients"]["items"]
    yield from place.findings(
        "one-entry", repeats(triples + ids.codes), lambda row: f"is a second entry for {place['phase'].value(row)}"
    )


RULES = (start_time, client_ids, rising_changes, rising_rounds, known_clients, one_entry)
