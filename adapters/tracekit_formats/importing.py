"""`import_trace`: tells what kind of file it has been given, and hands it to its reader."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit.files import PathLike
from tracekit.storage import from_document
from tracekit.storage.documents import loads
from tracekit.trace import Trace
from tracekit_formats.cells import MOST_BYTES, sheet_rows, text_rows
from tracekit_formats.curves import read_curves
from tracekit_formats.fleets import is_thesis_file, read_leaf, read_thesis
from tracekit_formats.holdings import read_holdings
from tracekit_formats.matrices import read_npy
from tracekit_formats.merging import merged
from tracekit_formats.options import Document, Options
from tracekit_formats.samples import read_samples
from tracekit_formats.sheets import Sheet, read_sheet

_FOR_TABLES = ("client_column", "label_column", "count_column", "where", "ignore_columns", "decimal")


def import_trace(path: PathLike, *more: PathLike, **options: Any) -> Trace:
    """The trace in a CSV, TSV, .xlsx, .npy or JSON file, or in several that each hold a part of it.

    The keywords are the fields of `Options`, such as `client_column="center"` or `where="fold=train"`.
    """
    chosen, paths = Options(**options), [Path(each).expanduser() for each in (path, *more)]
    suffixes = {each.suffix.lower() for each in paths}
    unused = {
        **dict.fromkeys(_FOR_TABLES if suffixes <= {".json", ".npy"} else (), "tables"),
        **({} if ".xlsx" in suffixes else {"sheet": ".xlsx files"}),
        **({} if ".json" in suffixes else {"data": "the thesis's client file"}),
    }
    for name, kind in unused.items():
        if getattr(chosen, name):
            raise TracekitError(f"--{name.replace('_', '-').removesuffix('s')} is only for {kind}.")
    traces = []
    for each in paths:
        with _concerning(each):
            traces.append(from_document(_read(each, chosen)))
    return traces[0] if not more else from_document(merged([trace.to_dict() for trace in traces]))


@contextmanager
def _concerning(path: Path) -> Iterator[None]:
    try:
        yield
    except TracekitError as error:
        raise TracekitError(f"Cannot import {path}: {error}") from None


def _read(path: Path, options: Options) -> Document:
    if not path.is_file():
        raise TracekitError(
            "it is not a file." if path.exists() else "it does not exist. Check the name and the folder."
        )
    if path.stat().st_size > MOST_BYTES:
        raise TracekitError(f"it is larger than the limit of {MOST_BYTES >> 30} GiB.")
    suffix = path.suffix.lower()
    if suffix in _ADVICE:
        raise TracekitError(_ADVICE[suffix])
    return _READERS.get(suffix, _text)(path, options)


def _table(sheet: Sheet) -> Document:
    options = sheet.options
    if options.label_column is None and (number := sheet.with_role("round")) is not None:
        return read_curves(sheet, sheet.titles[number])
    label = sheet.with_role("label", options.label_column, "--label-column")
    has_clients = options.label_column or options.count_column or sheet.client_column() is not None
    return read_samples(sheet, label) if label is not None and has_clients else read_holdings(sheet)


def _text(path: Path, options: Options) -> Document:
    return _table(read_sheet(*text_rows(path, options), options))


def _workbook(path: Path, options: Options) -> Document:
    return _table(read_sheet(sheet_rows(path, options), None, options))


def _json(path: Path, options: Options) -> Document:
    content = loads(path.read_bytes())
    if isinstance(content, dict) and "clients" not in content and is_thesis_file(content):
        return read_thesis(content, options)
    if options.data is not None:
        raise TracekitError("--data is only for the thesis's client file, and this is not one.")
    return read_leaf(content) if isinstance(content, dict) and "users" in content else content


_READERS: dict[str, Callable[[Path, Options], Document]] = {
    ".json": _json,
    ".npy": lambda path, options: read_npy(path),
    ".xlsx": _workbook,
    ".xlsm": _workbook,
}
_ADVICE = {
    **dict.fromkeys((".h5", ".hdf5"), "a trace needs no import, and other HDF5 files cannot be read."),
    **dict.fromkeys(
        (".pkl", ".pickle", ".pt", ".pth"), "pickles can run code, so they are never loaded. Save it as CSV."
    ),
    **dict.fromkeys((".xls", ".ods", ".numbers", ".parquet"), "that format cannot be read. Save it as .xlsx or CSV."),
    **dict.fromkeys((".npz", ".zip", ".gz"), "it is an archive. Unpack it, and import the file inside."),
}
