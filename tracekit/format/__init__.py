"""The trace format: a trace in memory, its rules, its HDF5 and JSON files, and the journal of a run in progress."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit.format.documents import from_document as from_document
    from tracekit.format.documents import from_json as from_json
    from tracekit.format.documents import to_json as to_json
    from tracekit.format.findings import Finding as Finding
    from tracekit.format.fingerprints import fingerprint as fingerprint
    from tracekit.format.traces import as_trace as as_trace
    from tracekit.format.traces import load as load
    from tracekit.format.traces import move as move
    from tracekit.format.traces import remove as remove
    from tracekit.format.traces import save as save
    from tracekit.format.validation import validate as validate
    from tracekit.format.writer import Writer as Writer

_MODULES = {
    "Finding": "findings",
    "Writer": "writer",
    "as_trace": "traces",
    "fingerprint": "fingerprints",
    "from_document": "documents",
    "from_json": "documents",
    "load": "traces",
    "move": "traces",
    "remove": "traces",
    "save": "traces",
    "to_json": "documents",
    "validate": "validation",
}
__all__ = list(_MODULES)
__getattr__ = exports(__name__, _MODULES)
