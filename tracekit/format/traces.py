"""Loading and saving whole traces."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tracekit.errors import TracekitError, public
from tracekit.files import PathLike, output_path, write_atomically, write_numbered
from tracekit.format import hdf5, journal
from tracekit.format.content import checked
from tracekit.format.findings import concerning
from tracekit.format.merging import take_in
from tracekit.format.packing import Tree, pack
from tracekit.format.trace import Trace
from tracekit.format.unpacking import unpack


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
            if not (pointer := journal.pointer(attributes)):
                return trace
            if lines := journal.open_journal(path, pointer[0]):
                with lines:
                    return take_in(trace, list(journal.read_entries(lines, pointer[1], trace.format_version)))
            # A writer drops its journal only after it has replaced the file that was just read.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                note = "%s is from an unfinished run, and may lack its last rounds: keep the file %s beside it."
                logging.getLogger("tracekit").warning(note, path, f"*.{pointer[0]}.journal")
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


def storable(trace: Trace) -> Tree:
    """The layout of `trace`, unless a reader would refuse it."""
    tree = pack(checked(trace))
    unpack(tree, trace.format_version)
    return tree


@public
def save(trace: Trace, path: PathLike, force: bool = False, *, numbered: bool = False) -> Path:
    """Write a valid trace to `path`, whole or not at all, and return where it went.

    An existing file is replaced only with `force`. With `numbered` none is: the trace takes the first free name of
    `trace.h5`, `trace-2.h5` and so on. Both hold when several processes save at once.
    """
    path = Path(path).expanduser() if numbered else output_path(path, "trace.h5", force=force)
    with concerning(f"{path} was not written, as the trace is not valid"):
        content = hdf5.image(storable(trace), trace.format_version)
    if numbered:
        return write_numbered(path, content)
    old_journal = journal_of(path)
    write_atomically(path, content, replace=force)
    if old_journal:
        old_journal.unlink(missing_ok=True)
    return path


def move(source: Path, target: Path) -> None:
    """Put the finished trace at `source` in the place of `target`, in the same folder. It needs no room on the disk."""
    old_journal = journal_of(target)
    source.replace(target)
    if old_journal:
        old_journal.unlink(missing_ok=True)


def remove(path: PathLike) -> None:
    """Delete the file at `path` if there is one, and its journal."""
    path = Path(path).expanduser()
    old_journal = journal_of(path)
    path.unlink(missing_ok=True)
    if old_journal:
        old_journal.unlink(missing_ok=True)


def journal_of(path: Path) -> Path | None:
    """Where the journal of the file at `path` would be, if that is an unfinished trace."""
    with suppress(TracekitError, OSError), _opened(path) as file:
        if pointer := journal.pointer(hdf5.read_attributes(file)):
            return journal.journal_path(path, pointer[0])
    return None
