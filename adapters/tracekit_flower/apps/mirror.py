"""A stand-in for an app's folder. Relative paths lead to the same files, but what is written stays out of it."""

import os
import secrets
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from tracekit.files import numbered
from tracekit.seeds import derive_seed
from tracekit_flower.apps.project import files_of

PREFIX = "tracekit-app-"
# A link is replaced by a copy when Python or torch opens it for writing (see writes.py). Other writers, such as C
# libraries and sub-processes, cannot be caught, so files are copied beforehand, as far as these limits go.
_WRITTEN_NATIVELY = frozenset(
    {".h5", ".hdf5", ".keras", ".safetensors", ".ubj", ".model", ".json", ".onnx", ".ckpt", ".db", ".sqlite", ".log"}
)
_SMALL = 1 << 20
_MOST_FILES, _MOST_BYTES = 1000, 512 << 20


class Mirror:
    """Real folders that hold copies of the app's files, up to a limit, and links to the rest.

    The folders above the app's are mirrored too, so that `../data` resolves. A pickled Mirror does not own its files.
    """

    def __init__(self, app: Path) -> None:
        self.app = app
        self.top = _claim(app)
        self.folder = self.top / "root" / app.relative_to(app.anchor)
        self._token = self.top / secrets.token_hex(8)
        self._remove: weakref.finalize | None = weakref.finalize(self, _remove, self.top, os.getpid())
        self._copies: dict[Path, tuple[int, int]] = {}
        self._token.touch()
        self.folder.mkdir(parents=True)
        self._link_surroundings()
        self._fill()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_remove": None}

    def is_here(self) -> bool:
        """Whether this process sees the disk on which the mirror was made."""
        return self._token.exists()

    def collect(self, output: Path) -> list[Path]:
        """Move what was written here to `output`, without replacing anything there."""
        moved = []
        for file in [file for file in files_of(self.top / "root") if self._was_written(file)]:
            inside = file.is_relative_to(self.folder)
            name = file.relative_to(self.folder) if inside else Path("outside", file.relative_to(self.top / "root"))
            target = next(path for path in numbered(output / name) if not os.path.lexists(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            moved.append(Path(shutil.move(file, target)))
        return moved

    def remove(self) -> None:
        if self._remove:
            self._remove()

    def keep(self) -> None:
        """Leave the files on disk, as when they could not be collected."""
        if self._remove:
            self._remove.detach()

    def _was_written(self, file: Path) -> bool:
        return not file.is_symlink() and file.is_file() and self._copies.get(file) != _stamp(file)

    def _link_surroundings(self) -> None:
        for real, here in zip(self.app.parents, self.folder.parents, strict=False):
            with suppress(PermissionError):
                for entry in real.iterdir():
                    if not os.path.lexists(here / entry.name):
                        (here / entry.name).symlink_to(entry)

    def _fill(self) -> None:
        wanted = []
        for entry in list(files_of(self.app)):
            here = self.folder / entry.relative_to(self.app)
            if entry.is_symlink() and not (entry.suffix == ".py" and entry.is_file()):
                target = Path(os.path.realpath(entry))
                here.symlink_to(
                    self.folder / target.relative_to(self.app) if target.is_relative_to(self.app) else target
                )
            elif entry.is_dir():
                here.mkdir()
            elif entry.suffix == ".py":  # `Path(__file__).resolve()` must not lead back to the app's folder.
                self._copy(entry, here)
            else:
                here.symlink_to(entry)
                if entry.is_file():
                    size = entry.stat().st_size
                    likely = entry.suffix in _WRITTEN_NATIVELY or size <= _SMALL
                    wanted.append((not likely, len(entry.parts), size, entry, here))
        # Of too many files, those deep down are a data set. Of too many bytes, the unlikely ones are.
        nearest, room = sorted(wanted, key=lambda file: file[1:])[:_MOST_FILES], _MOST_BYTES
        for _, _, size, entry, here in sorted(nearest):
            if size <= room and os.access(entry, os.R_OK):
                here.unlink()
                self._copy(entry, here)
                room -= size

    def _copy(self, source: Path, here: Path) -> None:
        shutil.copy2(source, here)
        self._copies[here] = _stamp(here)


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _claim(app: Path) -> Path:
    """The same name each time if it is free, because libraries cache what they derive from a file under its path."""
    first = Path(tempfile.gettempdir()).resolve() / f"{PREFIX}{derive_seed(0, str(app)) % 16**8:08x}"
    candidates = numbered(first)
    while True:
        with suppress(FileExistsError):
            (top := next(candidates)).mkdir(mode=0o700)
            return top


def _remove(top: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(top, ignore_errors=True)
