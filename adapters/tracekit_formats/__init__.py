"""Other people's files, in and out. Nothing is ever unpickled.

`importing` sends JSON and .npy to `fleet_files`. Any other file is a table: `table_files` makes a `Sheet` of it, and
`table_kinds` hands that to `round_tables`, `sample_tables` or `client_tables`.
"""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit_formats.exporting import export_csv as export_csv
    from tracekit_formats.exporting import to_frames as to_frames
    from tracekit_formats.exporting import write_csv as write_csv
    from tracekit_formats.importing import import_trace as import_trace
    from tracekit_formats.python_objects import from_history as from_history
    from tracekit_formats.python_objects import from_partitioner as from_partitioner
    from tracekit_formats.python_objects import from_result as from_result

__all__, __getattr__ = exports(__name__)
