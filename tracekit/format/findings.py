"""Findings: which rule is broken, where, and what to do about it."""

import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches

from tracekit.errors import InvalidTraceError
from tracekit.wording import counted

FIXES = {
    "hdf5": "Name a trace, or make one from other data with `tracekit import`.",
    "intact": "Copy the file again from where it was written.",
    "identity": "If it is meant to be a trace, set the root attributes format='tracekit' and format_version='1.0'.",
    "version": "Give the format version as text, such as '1.0'.",
    "newer-major": "Upgrade tracekit (the package fl-tracekit), or ask for the trace in an earlier version.",
    "links": "Store each column in the file itself, under one name.",
    "storage": "Store the values in the file itself.",
    "filters": "Write it with no filters, or with only shuffle, gzip and fletcher32, each once.",
    "written": "Write every value of the data set.",
    "limits": "Split the trace, or leave out what is past the limit.",
    "layout": "Store it in one of the specification's column layouts.",
    "lengths": "Give every column one value for each row of its table.",
    "offsets": "Start at 0 and add each row's number of entries, which is 0 for an unknown row.",
    "codes": "Give each row the position of its text in `names`, counting from 0.",
    "journal": "To keep the rounds before the damage, cut the journal off where that line begins.",
    "json": "Correct the JSON at that place.",
    "required": "Add it.",
    "known-fields": "Correct the name. A client's own values belong in `custom` or `metrics`.",
    "field-names": "Use letters, digits and underscores, and none of the layout's own words.",
    "type": "Correct it, or leave it out if it is unknown.",
    "minimum": "Correct it, or leave it unknown.",
    "finite": "Correct it, or leave it unknown.",
    "allowed": "Use one of those.",
    "text": "Use valid Unicode with no NUL character, within the limit on length.",
    "unique-keys": "Keep one of them.",
    "start-time": "Write it like 2025-01-31T09:30:00+00:00.",
    "client-ids": "Give each client a name of its own.",
    "rising-changes": "Sort the changes by round, with one for a round at most.",
    "rising-rounds": "Sort the rounds by number, and list each once.",
    "known-clients": "Add the client to `clients`, or correct the id.",
    "one-entry": "Keep one entry for each client and phase in a round.",
    "origin-fields": "Name a field of the profile, or `custom.NAME` for a custom value.",
    "withheld": "Remove the value, or correct its origin.",
    "label-sum": "Correct one of them, or mark the inexact one in `origins`.",
    "distinct-labels": "Correct it, or leave it unknown.",
    "min-count": "Leave out the labels that have fewer samples, or correct `min_count`.",
}
_short = reprlib.Repr()
_short.maxstring, _short.maxlevel, _short.maxlist, _short.maxdict = 60, 1, 3, 2
quote = _short.repr


@dataclass(frozen=True)
class Finding:
    """One breach of a rule, or with `count` above 1 a run of further breaches that are not listed singly."""

    rule: str
    place: str
    problem: str
    count: int = 1

    @property
    def fix(self) -> str:
        return FIXES[self.rule]

    def __str__(self) -> str:
        return f"{self.place} {self.problem}. {self.fix} [{self.rule}]"


class BrokenRules(InvalidTraceError):
    """A refusal that carries its findings. The message gives the first, on one line."""

    def __init__(self, findings: Sequence[Finding], subject: str = "This is not a valid trace") -> None:
        super().__init__(findings, subject)
        self.findings, self.subject = list(findings), subject

    def __str__(self) -> str:
        more = sum(finding.count for finding in self.findings) - 1
        first = f"{self.subject}: {self.findings[0]}"
        return f"{first} And {counted(more, 'more finding')}." if more else first


def broken(rule: str, place: str, problem: str) -> BrokenRules:
    """The error for one finding."""
    return BrokenRules([Finding(rule, place, problem)])


@contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Begin the message of a refusal from inside the block with `subject`."""
    try:
        yield
    except BrokenRules as error:
        raise BrokenRules(error.findings, subject) from None


def not_a_field(name: str, fields: Iterable[str]) -> str:
    """The problem with a name that the schema lacks, with the field that was probably meant."""
    guesses = get_close_matches(name[:100].lower(), list(fields), 1)
    return "is not a field of the format" + (f" (did you mean {guesses[0]!r}?)" if guesses else "")
