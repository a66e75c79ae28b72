"""A temporary copy of an app's folder, in which relative paths resolve as usual and writes change no original."""

import ctypes
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tracekit.files import claim_folder, numbered
from tracekit.seeds import derive_seed
from tracekit_flower.engines.processes import ProcessGroup
from tracekit_flower.project import copy_folder, files_of

PREFIX = "tracekit-app-"
# A link becomes a copy when it is written to. But code may resolve a path first, and programs such as tar keep a
# link as it is. So the nearest files of a folder are copied beforehand, as far as these limits go.
_MOST_FILES, MOST_BYTES = 1000, 512 << 20
MOST_ENTRIES = 20_000
"""A folder outside the app's is mirrored when something in it is written, unless it holds more than this."""
_LEAST_DOWNLOAD = 1 << 20
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Mirror:
    """Real folders that hold copies of the app's files, up to a limit, and links to the rest.

    The folders above the app's are mirrored too, so that `../data` resolves. What is `allowed` to change is always
    linked. The mirror is deleted when its maker ends, in whatever way; a pickled one does not own its files.
    The paths that are `left_out`, relative to the app's folder, are not in it.
    """

    def __init__(
        self, app: Path, allowed: Iterable[Path] = (), within: Path | None = None, left_out: Iterable[Path] = ()
    ) -> None:
        self.app, self.allowed, self.left_out = app, tuple(allowed), frozenset(left_out)
        # The same name each time if it is free, as libraries cache what they derive from a file under its path.
        name = f"{PREFIX}{derive_seed(0, str(app)) % 16**8:08x}"
        self.top = claim_folder((within or Path(tempfile.gettempdir()).resolve()) / name, mode=0o700)
        self.temporary = self.top / "tmp"
        """For the app's temporary files, which are no results."""
        self._root = self.top / "root"
        self._token = self.top / secrets.token_hex(8)
        self._cleaner: ProcessGroup | None = ProcessGroup(self.top)
        self._remove: weakref.finalize | None = weakref.finalize(self, _remove, self.top, self._cleaner, os.getpid())
        self._copies: dict[Path, tuple[int, int] | None] = {}
        self._token.touch()
        self._made = self._token.stat().st_ctime_ns
        self.temporary.mkdir()
        self.folder = app if self.allows(app) else self._root / app.relative_to(app.anchor)
        if self.folder != app:
            self.folder.mkdir(parents=True)
            self._link_surroundings()
            self._mirror(app, self.folder)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_remove": None, "_cleaner": None}

    def is_here(self) -> bool:
        """Whether this process sees the disk on which the mirror was made."""
        return self._token.exists()

    def is_new(self, path: Path) -> bool:
        """Whether `path` is still to be made, or was made or last changed after the mirror."""
        return not os.path.lexists(path) or path.lstat().st_ctime_ns > self._made

    def allows(self, path: Path) -> bool:
        """Whether the user lets the app change `path`. With a file go its companions, such as `results.db-journal`."""
        return any(
            path.is_relative_to(place)
            or (path.parent == place.parent and path.name.startswith(place.name) and self.is_new(path))
            for place in self.allowed
        )

    def take_over(self, link: Path, *, emptied: bool = False) -> bool:
        """Put a copy of its file, or a mirror of its folder, in the place of one of our links. Say if that worked.

        A file that is about to be `emptied` need not be copied.
        """
        target, spare = link.resolve(), self.top / secrets.token_hex(8)
        if target.is_dir():
            if self.top.is_relative_to(target) or any(islice(target.rglob("*"), MOST_ENTRIES, None)):
                return False
            self._mirror(target, spare)
            _exchange(spare, link)
        elif target.exists():
            if emptied:
                spare.touch()
            else:
                shutil.copy2(target, spare)
            spare.replace(link)
        else:
            link.unlink()
        return True

    def written(self) -> list[Path]:
        """The files that are new or changed, and the links to outside files that the app has renamed or copied."""
        # Each level is listed by itself, since the app's folder, or one above it, may look like an environment.
        levels = [folder for folder in (self.folder, *self.folder.parents) if folder.is_relative_to(self._root)]
        files = (file for level in levels for file in files_of(level, lambda path: path not in levels))
        return list(filter(self._was_written, files))

    def clean(self) -> "Mirror":
        """This mirror if nothing was written to it, or else a new one inside it that has only its downloads.

        Those are the new folders and files of a megabyte or more, which several clients had better not fetch at once.
        """
        written = self.written()
        if not written:
            return self
        fresh = Mirror(self.app, self.allowed, within=self.temporary, left_out=self.left_out)
        additions: dict[Path, list[Path]] = {}
        for name in (file.relative_to(self._root) for file in written):
            new = [part for part in (name, *name.parents) if not os.path.lexists(fresh._root / part)]
            if new:
                additions.setdefault(new[-1], []).append(name)
        for names in additions.values():
            if sum((self._root / name).stat().st_size for name in names) >= _LEAST_DOWNLOAD:
                for name in names:
                    fresh._add_download(name, self._root / name)
        return fresh

    def collect(self, files: Iterable[Path], output: Path) -> None:
        """Move written `files` to `output`, without replacing anything there."""
        room = MOST_BYTES
        for file in files:
            # What lies beside the app is named from the nearest folder that holds both.
            base = next(folder for folder in (self.folder, *self.folder.parents) if file.is_relative_to(folder))
            name = Path("" if base == self.folder else "outside", file.relative_to(base))
            target = next(path for path in numbered(output / name) if not os.path.lexists(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            if file.is_symlink() and file.stat().st_size <= room:
                room -= file.stat().st_size
                shutil.copy2(file, target)
            else:
                shutil.move(file, target)

    def remove(self) -> None:
        if self._remove:
            self._remove()

    def keep(self) -> None:
        """Leave the files on disk, as when they could not be collected."""
        if self._remove and self._cleaner:
            self._remove.detach()
            self._cleaner.close()

    def _add_download(self, name: Path, file: Path) -> None:
        """Hard-link `file` into this mirror, unless that would put it in one of the user's folders."""
        for folder in (self._root / parent for parent in reversed(name.parents)):
            if folder.is_symlink() and not folder.resolve().is_relative_to(self.top) and not self.take_over(folder):
                return
            folder.mkdir(exist_ok=True)
        os.link(file, self._root / name, follow_symlinks=False)

    def _was_written(self, file: Path) -> bool:
        original = Path(self.app.anchor, file.relative_to(self._root))
        if file.is_symlink():
            target = file.parent / file.readlink()
            is_moved = target != original and os.path.realpath(target) != os.path.realpath(original)
            return is_moved and not target.is_relative_to(self.top) and target.is_file()
        return file.is_file() and _stamp(file) not in (self._copies.get(file), _stamp(original))

    def _link_surroundings(self) -> None:
        """Fill the folders above the app's with links."""
        for real, here in zip(self.app.parents, self.folder.parents, strict=False):
            with suppress(PermissionError):
                for entry in real.iterdir():
                    if not os.path.lexists(here / entry.name):
                        (here / entry.name).symlink_to(entry)

    def _mirror(self, real: Path, mirrored: Path) -> None:
        """Give `mirrored` the folders of `real`, copies of its code and its nearest files, and links to the rest."""
        paths = list(files_of(real, lambda path: not (_stays_a_link(path) or self.allows(path) or self._lacks(path))))
        files = _files_to_copy(paths)
        copy_folder(real, mirrored, {*filter(Path.is_dir, paths), *files}.__contains__, self._link_for)
        for copy in (mirrored / file.relative_to(real) for file in files):
            self._copies[copy] = _stamp(copy)

    def _lacks(self, path: Path) -> bool:
        return bool(self.left_out) and path.is_relative_to(self.app) and path.relative_to(self.app) in self.left_out

    def _link_for(self, path: Path) -> Path | None:
        """Where the link that stands for `path` leads. A link into the app's folder must lead into the mirror."""
        if not _stays_a_link(path):
            return None if self._lacks(path) else path
        target = Path(os.path.realpath(path))
        return self.folder / target.relative_to(self.app) if target.is_relative_to(self.app) else target


def _stays_a_link(path: Path) -> bool:
    """Whether this is a link of the user's, other than one to code, which is copied."""
    return path.is_symlink() and not (path.suffix == ".py" and path.is_file())


def _files_to_copy(paths: Iterable[Path]) -> list[Path]:
    chosen, others = [], []
    for file in filter(Path.is_file, paths):
        if file.suffix == ".py":  # `Path(__file__).resolve()` must not lead back to the app's folder.
            chosen.append(file)
        else:
            others.append((len(file.parts), file.stat().st_size, file))
    # Of too many files, those deep down are a data set. Of too many bytes, the large ones are.
    nearest, room = sorted(others)[:_MOST_FILES], MOST_BYTES
    for _, size, file in sorted(nearest, key=lambda other: other[1]):
        if size <= room and os.access(file, os.R_OK):
            chosen.append(file)
            room -= size
    return chosen


def _exchange(folder: Path, link: Path) -> None:
    """Put `folder` in the place of `link`, through which other processes may be reading: in one step, if possible."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange is None or exchange(_AT_FDCWD, bytes(folder), _AT_FDCWD, bytes(link), _RENAME_EXCHANGE):
        link.unlink()
        folder.rename(link)


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _remove(top: Path, cleaner: ProcessGroup, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(top, ignore_errors=True)
        cleaner.close()
