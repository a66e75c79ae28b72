"""What every reader is given, `ImportOptions`, and what it returns, a `Document`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tracekit.errors import TracekitError, check_type
from tracekit.files import PathLike

Document = dict[str, Any]
"""A trace, or part of one, in the shape of its JSON."""


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """The keywords of `import_trace`."""

    client_column: str | None = None
    """The column of client ids, or "none": each row of counts is then a client, and all samples are one client's."""
    label_column: str | None = None
    """The column of labels, in a table with one row a sample, or "none" to keep only the volumes."""
    count_column: str | None = None
    """The column that says how many samples a row stands for, or "none" if each is one."""
    where: str | Sequence[str] | Mapping[str, Any] | None = None
    """Keep only the rows with these values, each given as COLUMN=VALUE."""
    ignore_columns: Sequence[str] | None = None
    keep_columns: Sequence[str] | None = None
    """Columns to take as they stand, whatever they look like: as a label's counts, as classes, or as custom values."""
    evaluation: Sequence[PathLike] | None = None
    """Further files, whose counts are those of evaluation samples."""
    sheet: str | None = None
    """The worksheet of an .xlsx file that has several."""
    encoding: str = "utf-8"
    decimal: str | None = None
    """The decimal mark, where the numbers do not show which it is."""
    case_sensitive: bool = False
    """Whether ids and labels that differ only in letter case are meant to be different."""
    data: PathLike | None = None
    """The data set that the sample indices in the thesis's client file point into."""

    def __post_init__(self) -> None:
        for field in fields(self):
            check_type(f"import_trace(): {field.name}", getattr(self, field.name), field.type)
        if self.decimal not in (None, ".", ","):
            raise TracekitError(f"--decimal is . or , and not {self.decimal!r}.")

    def conditions(self) -> list[tuple[str, str]]:
        """`where`, as pairs of a title and a value."""
        if isinstance(self.where, Mapping):
            return [(str(title), str(value)) for title, value in self.where.items()]
        pairs = []
        for condition in [self.where] if isinstance(self.where, str) else self.where or ():
            title, equals, value = condition.partition("=")
            if not equals:
                raise TracekitError(f"--where needs COLUMN=VALUE, such as fold=train, not {condition!r}.")
            pairs.append((title.strip(), value.strip()))
        return pairs
