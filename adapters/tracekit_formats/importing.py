"""`import_trace`: hands each file to its reader, validates what that returns, and merges the files into one trace."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError, check_keywords, public
from tracekit.files import PathLike
from tracekit.format import from_document
from tracekit.format.findings import BrokenRules
from tracekit.format.trace import Trace
from tracekit.wording import counted
from tracekit_formats.fleet_files import read_json, read_npy
from tracekit_formats.label_counts import with_evaluation
from tracekit_formats.names import split_of, splits_in
from tracekit_formats.options import Document, ImportOptions
from tracekit_formats.table_files import MOST_BYTES, WORKBOOKS, open_sheet
from tracekit_formats.table_kinds import read_table

log = logging.getLogger("tracekit")
_MOST_FINDINGS = 50
_FOR_COLUMNS = ("client_column", "label_column", "count_column", "ignore_columns", "keep_columns")
_ADVICE = {
    **dict.fromkeys((".h5", ".hdf5"), "a trace needs no import, and other HDF5 files cannot be read."),
    **dict.fromkeys(
        (".pkl", ".pickle", ".pt", ".pth"), "pickles can run code, so they are never loaded. Save it as CSV."
    ),
    **dict.fromkeys((".xls", ".ods", ".numbers", ".parquet"), "that format cannot be read. Save it as .xlsx or CSV."),
    **dict.fromkeys((".npz", ".zip", ".gz"), "it is an archive. Unpack it, and import the file inside."),
}
_MATCHED_BY = {"clients": ("id", "phase"), "rounds": ("round",), "changes": ("round",)}


@public
def import_trace(path: PathLike, *more: PathLike, **options: Any) -> Trace:
    """The trace in a CSV, TSV, .xlsx, .npy or JSON file, or in several that each hold a part of it.

    The keywords are the fields of `ImportOptions`, such as `client_column="center"` or `where="fold=train"`.
    """
    check_keywords("import_trace", options, [field.name for field in fields(ImportOptions)])
    chosen = ImportOptions(**options)
    held_out = [Path(each).expanduser() for each in chosen.evaluation or ()]
    paths = [Path(each).expanduser() for each in (path, *more)]
    paths = [each for each in paths if each not in held_out] + held_out
    _refuse_unused(chosen, {each.suffix.lower() for each in paths})
    parts = [_import_file(each, chosen) for each in paths]
    trace = parts[0]
    if len(paths) > 1 or held_out:
        trace = from_document(_merge_files(paths, [part.to_dict() for part in parts], held_out))
    # JSON may be an export, which must come back as it is.
    if any(len(part.rounds) and each.suffix.lower() == ".json" for each, part in zip(paths, parts, strict=True)):
        return trace
    return _from_round_1(trace)


def _refuse_unused(options: ImportOptions, suffixes: set[str]) -> None:
    """Refuse an option that applies to none of the files."""
    for names, kind, unused in (
        (["where", "decimal"], "tables", suffixes <= {".json", ".npy"}),
        (_FOR_COLUMNS, "tables", suffixes == {".npy"}),
        (["sheet"], ".xlsx files", suffixes.isdisjoint(WORKBOOKS)),
        (["data"], "the thesis's client file", ".json" not in suffixes),
    ):
        for name in names:
            if unused and getattr(options, name):
                raise TracekitError(f"--{name.replace('_', '-').removesuffix('s')} is only for {kind}.")


def _import_file(path: Path, options: ImportOptions) -> Trace:
    """One file's trace. Each note is logged once, though each split of a table is read by itself."""
    notes = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in notes
        notes.add(record.getMessage())
        return new

    log.addFilter(is_new)
    try:
        return from_document(_read(path, options))
    except BrokenRules as error:
        # `validate` reads only HDF5, so this is the one place where they can all be seen.
        lines = [str(finding) for finding in error.findings[:_MOST_FINDINGS]]
        if more := sum(finding.count for finding in error.findings[_MOST_FINDINGS:]):
            lines.append(f"And {counted(more, 'more finding')}.")
        if len(lines) > 1:
            lines.insert(0, "it breaks these rules.")
        raise TracekitError(f"Cannot import {path}: " + "\n  ".join(lines)) from None
    except TracekitError as error:
        raise TracekitError(f"Cannot import {path}: {error}") from None
    finally:
        log.removeFilter(is_new)


def _read(path: Path, options: ImportOptions) -> Document:
    if not path.exists():
        raise TracekitError("it does not exist. Check the name and the folder.")
    if not path.is_file():
        raise TracekitError("it is not a file.")
    if path.stat().st_size > MOST_BYTES:
        raise TracekitError(f"it is larger than the limit of {MOST_BYTES >> 30} GiB.")
    suffix = path.suffix.lower()
    if suffix in _ADVICE:
        raise TracekitError(_ADVICE[suffix])
    if suffix == ".json":
        return read_json(path, options)
    if suffix == ".npy":
        return read_npy(path)
    return read_table(open_sheet(path, options))


def _from_round_1(trace: Trace) -> Trace:
    """The trace with each round's number raised by 1, if clients train in round 0. That comes before any training."""
    first = trace.rounds[:1]
    if not first or first[0].round or not any(entry.phase == "train" for entry in first[0].clients):
        return trace
    log.info("Clients train in its round 0, so its rounds are numbered from 1 instead.")
    document = trace.to_dict()
    return from_document(document | {"rounds": [each | {"round": each["round"] + 1} for each in document["rounds"]]})


def _merge_files(paths: Sequence[Path], documents: Sequence[Document], held_out: Collection[Path]) -> Document:
    """One trace. The counts in the files `held_out`, or else in those named like `test.csv`, are for evaluation."""
    files = list(zip(paths, documents, strict=True))
    counting = [path for path, document in files if _has(document, "volume")]
    if lacking := [path for path in held_out if path not in counting]:
        raise TracekitError(f"--evaluation: {lacking[0]} has no counts of samples.")
    if not held_out:
        split_already = {path for path, document in files if _has(document, "eval_volume")}
        held_out = [path for path in counting if path not in split_already and _named_for_evaluation(path, counting)]
    if held_out:
        log.info("Took the counts in %s for those of evaluation samples.", ", ".join(map(str, held_out)))
    result: Document = {}
    for path, document in files:
        result = _merge(result, document | {"clients": []} if path in held_out else document)
    result["rounds"] = sorted(result.get("rounds", []), key=lambda entry: entry["round"])
    if evaluation := [document["clients"] for path, document in files if path in held_out]:
        result["clients"] = with_evaluation(result["clients"], evaluation)
    return result


def _has(document: Document, field: str) -> bool:
    return any(client.get(field) is not None for client in document["clients"])


def _named_for_evaluation(path: Path, paths: Sequence[Path]) -> bool:
    """Whether its name or its folder's says so, and that of another file does not."""
    if any(splits_in(each.stem) != splits_in(path.stem) for each in paths):
        return splits_in(path.stem) - set.intersection(*(splits_in(each.stem) for each in paths)) == {"evaluate"}
    return split_of(path.parent.name) == "evaluate" and any(split_of(each.parent.name) == "train" for each in paths)


def _merge(old: Any, new: Any, place: str = "", name: str = "") -> Any:
    """Two files' values for the key `name` as one. Clients are matched by id and rounds by number, and must agree."""
    if old is None or new is None:
        return new if old is None else old
    if isinstance(old, dict) and name not in ("label_counts", "eval_label_counts"):
        return {key: _merge(old.get(key), new.get(key), f"{place} {key}", key) for key in old | new}
    if isinstance(old, list) and name in _MATCHED_BY:
        entries = {tuple(map(entry.get, _MATCHED_BY[name])): entry for entry in old}
        for entry in new:
            key = tuple(map(entry.get, _MATCHED_BY[name]))
            entries[key] = _merge(entries.get(key), entry, f"{place} {key[0]!r}:")
        return list(entries.values())
    if old != new and repr(old) != repr(new) and name != "source":
        message = f"The files disagree about{place} is {old!r} in one and {new!r} in another."
        if name in ("volume", "label_counts"):
            message += " If one holds evaluation samples, give it as --evaluation FILE."
        raise TracekitError(message)
    return old
