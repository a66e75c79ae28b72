"""What can be said about a file that is imported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracekit.files import PathLike

Document = dict[str, Any]
"""A trace, or part of one, in the shape of its JSON."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `import_trace`."""

    client_column: str | None = None
    """The column of client ids, or "none" to number the rows."""
    label_column: str | None = None
    """The column of labels, in a table with one row a sample."""
    count_column: str | None = None
    """In such a table, the column that says how many samples a row stands for."""
    where: str | Sequence[str] | Mapping[str, Any] | None = None
    """Keep only the rows with these values, each given as COLUMN=VALUE."""
    ignore_columns: Sequence[str] | None = None
    sheet: str | None = None
    """The worksheet of an .xlsx file that has several."""
    encoding: str = "utf-8"
    decimal: str | None = None
    """The decimal mark, where the numbers do not show which it is."""
    case_sensitive: bool = False
    """Whether ids and labels that differ only in letter case are meant to be different."""
    data: PathLike | None = None
    """The data set that the sample indices in the thesis's client file point into."""
