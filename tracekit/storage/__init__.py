"""Traces on disk: HDF5 files, the journal of a run in progress, and the JSON form."""

from tracekit.storage.documents import from_document, from_json, to_json
from tracekit.storage.fingerprints import fingerprint
from tracekit.storage.traces import as_trace, load, move, remove, save
from tracekit.storage.writer import Writer

__all__ = [
    "Writer",
    "as_trace",
    "fingerprint",
    "from_document",
    "from_json",
    "load",
    "move",
    "remove",
    "save",
    "to_json",
]
