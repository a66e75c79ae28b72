"""Validation of a file or of a trace in memory."""

from tracekit.errors import public
from tracekit.files import PathLike
from tracekit.format.findings import BrokenRules, Finding
from tracekit.format.trace import Trace
from tracekit.format.traces import load, storable


@public
def validate(trace: Trace | PathLike) -> list[Finding]:
    """Every rule that a trace, or the file at a path, breaks. The list is empty if it is valid.

    Values are judged once the file's structure is sound. Past 100 findings for one rule and field, one more
    finding counts the rest.

    >>> [finding.rule for finding in validate(Trace([{"id": "a", "volume": 3, "label_counts": {"cat": 2}}]))]
    ['label-sum']
    """
    try:
        if isinstance(trace, Trace):
            storable(trace)
        else:
            load(trace)
    except BrokenRules as error:
        return error.findings
    return []
