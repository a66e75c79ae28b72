"""All the rules for what a trace holds, whichever form it came in."""

from collections.abc import Iterator

from tracekit.format import history, profiles, values
from tracekit.format.findings import BrokenRules, Finding
from tracekit.format.places import Place, tables
from tracekit.format.trace import Trace


def content_findings(trace: Trace) -> Iterator[Finding]:
    """Every breach of a rule for values or for their meaning."""
    run, clients, rounds = tables(trace)
    for root in (run, clients, rounds, *(Place(name, column, None) for name, column in trace.later.items())):
        for place in root.walk():
            for value_rule in values.RULES:
                yield from value_rule(place)
    for place in (clients, clients["changes"]["items"]):
        table = profiles.Profiles(place)
        for profile_rule in profiles.RULES if len(place.column) else ():
            yield from profile_rule(table)
    for history_rule in history.RULES:
        yield from history_rule(trace)


def checked(trace: Trace) -> Trace:
    """`trace` itself, unless it breaks a rule."""
    if findings := list(content_findings(trace)):
        raise BrokenRules(findings)
    trace.found_valid = True
    return trace
