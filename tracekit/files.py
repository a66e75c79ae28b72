"""Where output goes, and how it gets there without harming what is already on disk."""

import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from tracekit.errors import TracekitError

PathLike = str | os.PathLike[str]


def numbered(path: Path) -> Iterator[Path]:
    """`trace.h5`, `trace-2.h5`, `trace-3.h5` and so on."""
    yield path
    for number in count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def output_path(path: PathLike | None, default: str, *, force: bool = False, inputs: Iterable[PathLike] = ()) -> Path:
    """The file to write: `path` if it is free or `force` is set, and with no `path` the first free default name.

    It is never one of the `inputs`, under any name. Another process may take the name before it is written, so write
    it with `replace=force`, or a default name with `write_numbered`.
    """
    if path is None:
        return next(candidate for candidate in numbered(Path(default)) if not os.path.lexists(candidate))
    target = Path(path).expanduser()
    if target.is_dir():
        raise TracekitError(f"{target} is a folder. Name a file, such as {target / default}.")
    for source in (Path(source).expanduser() for source in inputs):
        if target.exists() and source.exists() and target.samefile(source):
            raise TracekitError(f"{target} is an input of this command, and is never replaced. Choose another name.")
    if target.exists() and not target.is_file():
        raise TracekitError(f"{target} is not a regular file, and is never replaced. Choose another name.")
    if os.path.lexists(target) and not force:
        raise _taken(target)
    return target


def write_atomically(path: Path, content: bytes | memoryview, *, replace: bool = True) -> None:
    """Leave either the whole of `content` at `path` or what was there before, whenever the process dies.

    Unless `replace` is set, a name that is taken raises `TracekitError`, even if it was taken a moment ago.
    """
    with _staged(path, content) as file:
        if replace:
            _replace(file, path)
        elif not _claim(file, path):
            raise _taken(path)


def write_numbered(path: Path, content: bytes | memoryview) -> Path:
    """Write the whole of `content` under the first free name of `numbered(path)`, and return that name."""
    with _staged(path, content) as file:
        return next(candidate for candidate in numbered(path) if _claim(file, candidate))


def claim_folder(path: Path, mode: int = 0o777) -> Path:
    """Make the first folder of `numbered(path)` whose name is free, and return it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    names = numbered(path)
    while True:
        with suppress(FileExistsError):
            folder = next(names)
            folder.mkdir(mode)
            return folder


def _taken(path: Path) -> TracekitError:
    return TracekitError(f"{path} already exists. Choose another name, or pass --force to replace it.")


def _temporary(path: Path) -> Path:
    return path.with_name(f"tracekit-{secrets.token_hex(6)}.tmp")


@contextmanager
def _staged(path: Path, content: bytes | memoryview) -> Iterator[BinaryIO]:
    """A file in the folder of `path` with `content` on disk. An `OSError` names `path`, which is what users know."""
    temporary = _temporary(path)
    try:
        with suppress(FileExistsError):  # A file in the folder's place gets a plainer error below.
            path.parent.mkdir(parents=True, exist_ok=True)
        with _unnamed(path.parent) or temporary.open("x+b") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            yield file
    except OSError as error:
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def _unnamed(folder: Path) -> BinaryIO | None:
    """A new file with no name, of which a kill leaves nothing. Only Linux has them, and not on every file system."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


def _link(file: BinaryIO, path: Path) -> None:
    """Make `path` a hard link to `file`, which may have no name yet."""
    if isinstance(file.name, int):
        # Only when it is given a descriptor does Python make the call that follows the link in /proc.
        os.link(f"/proc/self/fd/{file.name}", path, src_dir_fd=file.name)
    else:
        os.link(file.name, path)


def _claim(file: BinaryIO, path: Path) -> bool:
    """Give `file` the name `path` if that is free, in one step where the file system has hard links."""
    try:
        _link(file, path)
    except FileExistsError:
        return False
    except OSError:
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        try:
            _replace(file, path)
        except OSError:
            path.unlink()
            raise
    return True


def _replace(file: BinaryIO, path: Path) -> None:
    """Give `file` the name `path`, in place of whatever has it."""
    if isinstance(file.name, str):
        file.close()  # Windows renames no file that is open.
        Path(file.name).replace(path)
        return
    temporary = _temporary(path)
    try:
        try:
            _link(file, temporary)
        except OSError:
            file.seek(0)
            with temporary.open("xb") as copy:
                copy.write(file.read())
                copy.flush()
                os.fsync(copy.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
