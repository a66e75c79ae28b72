"""Trace files: loading, validating, saving, moving and removing them, each with its journal."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tracekit.errors import TracekitError, public
from tracekit.files import PathLike, output_path, write_atomically, write_numbered
from tracekit.format import hdf5, journal
from tracekit.format.findings import BrokenRules, Finding, concerning
from tracekit.format.layout import Tree, pack, unpack
from tracekit.format.rules import checked
from tracekit.format.trace import Trace


@public
def load(path: PathLike) -> Trace:
    """The valid trace at `path`, with every finished round if its run is still going on or was killed."""
    path = Path(path).expanduser()
    try:
        with concerning(f"{path} is not a valid trace"):
            return checked(_read(path))
    except MemoryError:
        raise TracekitError(f"{path} does not fit in the memory that is free. Open it on a larger machine.") from None


def _read(path: Path) -> Trace:
    while True:
        with _opened(path) as file:
            trace, attributes = hdf5.read_trace(file)
            pointer = journal.pointer(attributes)
            if not pointer:
                return trace
            token, offset = pointer
            if lines := journal.open_journal(path, token):
                with lines:
                    return journal.apply_entries(trace, list(journal.read_entries(lines, offset, trace.format_version)))
            # A writer drops its journal only after it has replaced the file that was just read.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                note = "%s is from an unfinished run, and may lack its last rounds: keep the file %s beside it."
                logging.getLogger("tracekit").warning(note, path, f"*.{token}.journal")
                return trace


def _opened(path: Path) -> BinaryIO:
    if not path.exists():
        raise TracekitError(f"{path} does not exist. Check the name and the folder.")
    if not path.is_file():
        raise TracekitError(f"{path} is {'a folder' if path.is_dir() else 'not a regular file'}. Name a trace file.")
    return path.open("rb")


def as_trace(trace: Trace | PathLike) -> Trace:
    """`trace` itself, or the trace at that path. Either way it is valid."""
    if not isinstance(trace, Trace):
        return load(trace)
    return trace if trace.found_valid else checked(trace)


@public
def validate(trace: Trace | PathLike) -> list[Finding]:
    """Every rule that a trace, or the file at a path, breaks. The list is empty if it is valid.

    Values are judged once the file's structure is sound. Past 100 findings for one rule and field, one more
    finding counts the rest.

    >>> [finding.rule for finding in validate(Trace([{"id": "a", "volume": 3, "label_counts": {"cat": 2}}]))]
    ['label-sum']
    """
    try:
        if isinstance(trace, Trace):
            _storable(trace)
        else:
            load(trace)
    except BrokenRules as error:
        return error.findings
    return []


@public
def save(trace: Trace, path: PathLike, force: bool = False, *, numbered: bool = False) -> Path:
    """Write a valid trace to `path`, whole or not at all, and return where it went.

    An existing file is replaced only with `force`. With `numbered` none is: the trace takes the first free name of
    `trace.h5`, `trace-2.h5` and so on. Both hold when several processes save at once.
    """
    path = Path(path).expanduser() if numbered else output_path(path, "trace.h5", force=force)
    with concerning(f"{path} was not written, as the trace is not valid"):
        content = hdf5.image(_storable(trace), trace.format_version)
    if numbered:
        return write_numbered(path, content)
    with _dropping_journal(path):
        write_atomically(path, content, replace=force)
    return path


def _storable(trace: Trace) -> Tree:
    """The layout of `trace`, unless a reader would refuse it."""
    tree = pack(checked(trace))
    unpack(tree, trace.format_version)
    return tree


def move(source: Path, target: Path) -> None:
    """Put the finished trace at `source` in the place of `target`, in the same folder. It needs no room on the disk."""
    with _dropping_journal(target):
        source.replace(target)


def remove(path: PathLike) -> None:
    """Delete the file at `path` if there is one, and its journal."""
    path = Path(path).expanduser()
    with _dropping_journal(path):
        path.unlink(missing_ok=True)


@contextmanager
def _dropping_journal(path: Path) -> Iterator[None]:
    """Delete the journal of the trace at `path`, once the block has replaced or deleted that trace."""
    old = journal_of(path)
    yield
    if old:
        old.unlink(missing_ok=True)


def journal_of(path: Path) -> Path | None:
    """Where the journal of the file at `path` would be, if that is an unfinished trace."""
    with suppress(TracekitError, OSError), _opened(path) as file:
        if pointer := journal.pointer(hdf5.read_attributes(file)):
            return journal.journal_path(path, pointer[0])
    return None
