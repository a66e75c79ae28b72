"""`import_trace`: tells what kind of file it has been given, and hands it to its reader."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError, check_keywords, public
from tracekit.files import PathLike
from tracekit.format import from_document
from tracekit.format.documents import loads
from tracekit.format.findings import BrokenRules
from tracekit.format.trace import Trace
from tracekit.wording import counted
from tracekit_formats.cells import MOST_BYTES, sheet_rows, text_rows
from tracekit_formats.fleets import (
    PFLLIB_KEY,
    is_count_map,
    is_thesis_file,
    read_count_map,
    read_leaf,
    read_pfllib,
    read_thesis,
)
from tracekit_formats.layouts import read_table
from tracekit_formats.matrices import read_npy
from tracekit_formats.merging import merged_files
from tracekit_formats.options import Document, Options
from tracekit_formats.sheets import read_sheet

log = logging.getLogger("tracekit")
_MOST_FINDINGS = 50
_FOR_TABLES = ("where", "decimal")
_FOR_COLUMNS = ("client_column", "label_column", "count_column", "ignore_columns", "keep_columns")


@public
def import_trace(path: PathLike, *more: PathLike, **options: Any) -> Trace:
    """The trace in a CSV, TSV, .xlsx, .npy or JSON file, or in several that each hold a part of it.

    The keywords are the fields of `Options`, such as `client_column="center"` or `where="fold=train"`.
    """
    check_keywords("import_trace", options, [field.name for field in fields(Options)])
    chosen = Options(**options)
    held_out = [Path(each).expanduser() for each in chosen.evaluation or ()]
    paths = [Path(each).expanduser() for each in (path, *more)]
    paths = [each for each in paths if each not in held_out] + held_out
    suffixes = {each.suffix.lower() for each in paths}
    unused = {
        **dict.fromkeys(_FOR_TABLES if suffixes <= {".json", ".npy"} else (), "tables"),
        **dict.fromkeys(_FOR_COLUMNS if suffixes == {".npy"} else (), "tables"),
        **({} if ".xlsx" in suffixes else {"sheet": ".xlsx files"}),
        **({} if ".json" in suffixes else {"data": "the thesis's client file"}),
    }
    for name, kind in unused.items():
        if getattr(chosen, name):
            raise TracekitError(f"--{name.replace('_', '-').removesuffix('s')} is only for {kind}.")
    traces = []
    for each in paths:
        with _concerning(each), _each_note_once():
            traces.append(from_document(_read(each, chosen)))
    trace = traces[0]
    if len(paths) > 1 or held_out:
        trace = from_document(merged_files(paths, [each.to_dict() for each in traces], held_out))
    # JSON may be an export, which must come back as it is.
    return (
        trace
        if any(len(part.rounds) and each.suffix.lower() == ".json" for each, part in zip(paths, traces, strict=True))
        else _from_round_1(trace)
    )


def _from_round_1(trace: Trace) -> Trace:
    """A log in which clients train in round 0 counts from 0. In a trace, round 0 comes before any training."""
    first = trace.rounds[:1]
    if not first or first[0].round or not any(entry.phase == "train" for entry in first[0].clients):
        return trace
    log.info("Clients train in its round 0, so its rounds are numbered from 1 instead.")
    document = trace.to_dict()
    return from_document(document | {"rounds": [each | {"round": each["round"] + 1} for each in document["rounds"]]})


@contextmanager
def _each_note_once() -> Iterator[None]:
    """Each split of a table is read by itself, and would repeat the notes."""
    seen: Counter[str] = Counter()

    def is_new(record: logging.LogRecord) -> bool:
        seen[record.getMessage()] += 1
        return seen[record.getMessage()] == 1

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def _concerning(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenRules as error:
        # `validate` reads only HDF5, so this is the one place where they can all be seen.
        lines = [str(finding) for finding in error.findings[:_MOST_FINDINGS]]
        if more := sum(finding.count for finding in error.findings[_MOST_FINDINGS:]):
            lines.append(f"And {counted(more, 'more finding')}.")
        raise TracekitError(
            f"Cannot import {path}: " + "\n  ".join(["it breaks these rules."] * (len(lines) > 1) + lines)
        ) from None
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


def _text(path: Path, options: Options) -> Document:
    return read_table(read_sheet(*text_rows(path, options), options))


def _workbook(path: Path, options: Options) -> Document:
    return read_table(read_sheet(sheet_rows(path, options), None, options))


def _json(path: Path, options: Options) -> Any:
    content = loads(path.read_bytes())
    if isinstance(content, dict) and "clients" not in content and is_thesis_file(content):
        return read_thesis(content, options)
    if options.data is not None:
        raise TracekitError("--data is only for the thesis's client file, and this is not one.")
    if not isinstance(content, dict):
        return content
    if "clients" not in content and is_count_map(content):
        return read_count_map(content, options)
    if options.client_column or options.label_column or options.count_column or options.ignore_columns:
        log.info("%s has no columns, so the options that name one do not apply to it.", path)
    if PFLLIB_KEY in content:
        return read_pfllib(content)
    if "users" in content:
        return read_leaf(content, options)
    if not get_close_matches("clients", [key.lower() for key in content], 1):
        raise TracekitError(
            "it has neither the key `clients`, as tracekit's JSON does, nor `users`, as LEAF's does, "
            "and it is not PFLlib's config.json, {client: count} or {client: {label: count}}."
        )
    return content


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
