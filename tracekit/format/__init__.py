"""The trace format: a trace in memory, its rules, its HDF5 and JSON files, and the journal of a run in progress."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit.format.documents import from_document as from_document
    from tracekit.format.documents import from_json as from_json
    from tracekit.format.documents import to_json as to_json
    from tracekit.format.findings import Finding as Finding
    from tracekit.format.layout import fingerprint as fingerprint
    from tracekit.format.storage import as_trace as as_trace
    from tracekit.format.storage import load as load
    from tracekit.format.storage import move as move
    from tracekit.format.storage import remove as remove
    from tracekit.format.storage import save as save
    from tracekit.format.storage import validate as validate
    from tracekit.format.writer import Writer as Writer

__all__, __getattr__ = exports(__name__)
