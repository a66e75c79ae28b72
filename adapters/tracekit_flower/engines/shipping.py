"""Our packages and an app's folder, for the machines of a Ray cluster, which share no disk with this one."""

import os
import shutil
from collections.abc import Iterator, Sequence
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

from tracekit.errors import TracekitError

MOST_MEGABYTES = 400  # Ray refuses packages of about 500 MB.
_PACKAGES = ("tracekit", "tracekit_flower", "tracekit_torch")
_CARGO = "tracekit_shipped"
_JUNK = {".git", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"}


def shipped(folder: Path) -> Path:
    """Where a client finds `folder`, one of the run's `ship` folders: its copy on a Ray cluster, or else itself."""
    cargo = _package(_CARGO)
    return copy if cargo and (copy := cargo / _place(folder)).is_dir() else folder


def stage(folders: Sequence[Path], scratch: Path) -> list[str]:
    """Copy what must travel into `scratch`, and return the packages for Ray's `py_modules`."""
    (scratch / _CARGO).mkdir()
    (scratch / _CARGO / "__init__.py").touch()
    targets = {scratch / name: source for name in _PACKAGES if (source := _package(name))}
    targets |= {scratch / _CARGO / _place(folder): folder for folder in folders}
    copies, size = [], 0
    for target, source in targets.items():
        for file in _files(source):
            copies.append((file, target / file.relative_to(source)))
            if (size := size + file.stat().st_size) > MOST_MEGABYTES * 1e6:
                raise TracekitError(
                    f"{source} holds over {MOST_MEGABYTES} MB, too much to send to the Ray cluster. "
                    "Move its data out, to a path that every machine has."
                )
    for file, copy in copies:
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    return [str(package) for name in (*_PACKAGES, _CARGO) if (package := scratch / name).is_dir()]


def _package(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _place(folder: Path) -> Path:
    return Path(sha256(os.fsencode(folder)).hexdigest()[:16], folder.name)


def _files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Follows links, since the other machines cannot, but not in a circle. Leaves out virtual environments."""
    above |= {folder.resolve()}
    for path in folder.iterdir():
        if path.is_file():
            yield path
        elif path.is_dir() and not (path.name in _JUNK or (path / "pyvenv.cfg").exists() or path.resolve() in above):
            yield from _files(path, above)
