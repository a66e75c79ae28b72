"""Other people's files, in and out. Nothing is ever unpickled."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit_formats.importing import import_trace as import_trace
    from tracekit_formats.objects import from_history as from_history
    from tracekit_formats.objects import from_partitioner as from_partitioner
    from tracekit_formats.objects import from_result as from_result
    from tracekit_formats.spreadsheets import export_csv as export_csv
    from tracekit_formats.spreadsheets import write_csv as write_csv
    from tracekit_formats.tidy import to_frames as to_frames

_MODULES = {
    "export_csv": "spreadsheets",
    "from_history": "objects",
    "from_partitioner": "objects",
    "from_result": "objects",
    "import_trace": "importing",
    "to_frames": "tidy",
    "write_csv": "spreadsheets",
}
__all__ = list(_MODULES)
__getattr__ = exports(__name__, _MODULES)
