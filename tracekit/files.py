"""Where output goes, and how it gets there without harming what is already on disk."""

import os
import secrets
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from tracekit.errors import TracekitError

PathLike = str | os.PathLike[str]


def numbered(path: Path) -> Iterator[Path]:
    """`trace.h5`, `trace-2.h5`, `trace-3.h5` and so on."""
    yield path
    for number in count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def output_path(path: PathLike | None, default: str, *, force: bool = False, inputs: Iterable[PathLike] = ()) -> Path:
    """The file to write: `path` if it is free or `force` is set, and with no `path` the first free default name.

    It is never one of the `inputs`, under any name.
    """
    if path is None:
        return next(candidate for candidate in numbered(Path(default)) if not candidate.exists())
    target = Path(path).expanduser()
    if target.is_dir():
        raise TracekitError(f"{target} is a folder. Name a file, such as {target / default}.")
    for source in (Path(source).expanduser() for source in inputs):
        if target.exists() and source.exists() and target.samefile(source):
            raise TracekitError(f"{target} is an input of this command, and is never replaced. Choose another name.")
    if target.exists() and not force:
        raise TracekitError(f"{target} already exists. Choose another name, or pass --force to replace it.")
    return target


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Leave either the whole of `content` at `path` or what was there before, whenever the process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
