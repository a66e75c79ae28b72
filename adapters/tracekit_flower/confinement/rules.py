"""What becomes of each write of a confined app: it lands in the mirror, it goes to a cache, or it is refused."""

import errno
import json
import os
import shlex
import stat
import tempfile
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from tracekit.errors import ReplayError
from tracekit_flower.confinement.mirror import Mirror

# Caches in which libraries may change anything: in the home folder, in its cache folder, or named by a variable.
_CACHES = (".nv", ".triton")
_CACHES_IN_XDG = ("huggingface", "matplotlib", "torch", "torch_extensions")
_CACHE_VARIABLES = (
    *("$HF_HOME/hub", "$HF_HOME/datasets", "$HF_HOME/modules", "$HF_HOME/xet", "$TORCH_HOME/hub"),
    *("$HF_HUB_CACHE", "$HF_DATASETS_CACHE", "$HF_XET_CACHE", "$TORCHINDUCTOR_CACHE_DIR", "$TRITON_CACHE_DIR"),
)
# Download folders take only new files, since they may hold the user's own too.
_DOWNLOADS = ("nltk_data", "scikit_learn_data", "tensorflow_datasets", "Library/Caches")
_DOWNLOAD_VARIABLES = (
    *("$HF_HOME", "$TORCH_HOME", "$KERAS_HOME", "$FLWR_HOME", "$MPLCONFIGDIR"),
    *("$NLTK_DATA", "$SCIKIT_LEARN_DATA", "$TFDS_DATA_DIR"),
)


class Action(Enum):
    """What a call does to the path that it names."""

    CREATE = auto()
    """Makes it, and fails if it is there."""
    REMOVE = auto()
    REPLACE = auto()
    """Renames something else to it."""
    LINK = auto()
    """Gives it a second name, under which it could be changed."""
    CHANGE = auto()
    """Changes its content, mode, owner or times. This and the rest follow a link."""
    WRITE = auto()
    """Changes it, or makes it."""
    OVERWRITE = auto()
    UPDATE = auto()
    """Opens it to read and write. SQLite does so with every database, and makes do with reading if it must."""


WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MOST_NAMED = 5
_NOT_FOLLOWING_LINKS = (Action.CREATE, Action.REMOVE, Action.REPLACE)
_NEED_A_FILE = (Action.REMOVE, Action.LINK, Action.CHANGE)


def action_of_open(path: Path, flags: int) -> Action | None:
    """What `os.open` with these `flags` does to `path`, if anything."""
    if not flags & WRITING_FLAGS or flags & os.O_DIRECTORY:  # That is part of O_TMPFILE, for a file without a name.
        return None
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return Action.CREATE
    if flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_APPEND) and os.path.exists(path):  # noqa: PTH110
        return Action.UPDATE
    if not flags & os.O_CREAT:
        return Action.CHANGE
    return Action.OVERWRITE if flags & os.O_TRUNC else Action.WRITE


class _Refusal(NamedTuple):
    path: str
    to_allow: str
    action: str


class Rules:
    """Judges the writes of an app that runs in `mirror`. Any process on its machine may hold a copy."""

    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self._refusals = mirror.top / "refusals"
        home = Path.home()
        temporary = Path(tempfile.gettempdir())
        xdg = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
        caches = [home / name for name in _CACHES] + [xdg / name for name in _CACHES_IN_XDG]
        caches += [*temporary.glob("torchinductor_*"), Path(os.environ.get("RAY_TMPDIR", temporary), "ray")]
        caches += _named_by(_CACHE_VARIABLES)
        caches = [cache.resolve() for cache in caches]
        self._home = home.resolve()
        # A variable may name a folder that also holds the user's own files.
        own = (mirror.app, self._home, Path.cwd())
        self._caches = [cache for cache in caches if not any(folder.is_relative_to(cache) for folder in own)]
        others = [xdg, Path("/dev/shm"), *(home / name for name in _DOWNLOADS), *_named_by(_DOWNLOAD_VARIABLES)]
        self._for_new_files = [*caches, *(folder.resolve() for folder in others)]

    def judge(self, action: Action, path: Path) -> int:
        """Make ready for `action` on the absolute `path`. Return 0 if it may go ahead, or else its error number."""
        real = self.bring_in(action, path)
        if real is None or self._may_add(real):
            return 0
        if action is Action.LINK:
            return errno.EXDEV  # As between two disks, so the caller copies the file.
        if "__pycache__" not in real.parts and not _is_sqlite_companion(real):  # Their writers make do without.
            with self._refusals.open("a") as file:
                file.write(json.dumps(_Refusal(str(real), str(self._path_to_allow(action, real)), action.name)) + "\n")
        return errno.EACCES

    def bring_in(self, action: Action, path: Path) -> Path | None:
        """Replace the links through which `action` would leave the mirror. If it still would, return its real path."""
        follows = action not in _NOT_FOLLOWING_LINKS
        while True:
            real = _resolved(path, follows)
            if _is_harmless(action, real) or self._may_change(real):
                return None
            link = None if "__pycache__" in real.parts else self._outward_link(path, follows)
            if link is None or not self.mirror.take_over(link, emptied=action is Action.OVERWRITE):
                return real

    def refusal(self, failure: BaseException | None = None) -> ReplayError | None:
        """The error that names the refused writes. Files that were only opened for update count after a `failure`."""
        refusals = self._refused()
        certain = [refusal for refusal in refusals if refusal.action != Action.UPDATE.name]
        if not (certain or (refusals and isinstance(failure, ReplayError))):
            return None
        paths = list(dict.fromkeys(refusal.path for refusal in certain or refusals))
        places = list(dict.fromkeys(refusal.to_allow for refusal in certain or refusals))
        flags = " ".join(f"--allow-write {shlex.quote(place)}" for place in places[:_MOST_NAMED])
        text = (
            f"The app tried to write to {', '.join(paths[:_MOST_NAMED])}, which a replay cannot keep in its own "
            f"folder. That was refused. To let the app change what is there, add {flags}"
        )
        return ReplayError(text if certain else f"{failure}\n{text}")

    def only_read(self) -> list[str]:
        """The files that the app opened to read and write, and could only read."""
        return list(dict.fromkeys(it.path for it in self._refused() if it.action == Action.UPDATE.name))

    def _refused(self) -> list[_Refusal]:
        lines = self._refusals.read_text().splitlines() if self._refusals.exists() else []
        return [_Refusal(*json.loads(line)) for line in lines]

    def _path_to_allow(self, action: Action, real: Path) -> Path:
        """What to suggest for `--allow-write`: the path, or its folder if it is new or removed, as more will follow."""
        holds_more = any(
            folder.is_relative_to(real.parent) for folder in (self.mirror.app, self.mirror.top, self._home)
        )
        is_one_of_many = not os.path.lexists(real) or (action is Action.REMOVE and not real.is_dir())
        return real.parent if is_one_of_many and not holds_more else real

    def _may_change(self, real: Path) -> bool:
        """Whether `real` is in the mirror, in a place that the user allows, or in a library's own cache."""
        if real.is_relative_to(self.mirror.top) or real.is_relative_to("/proc") or self.mirror.allows(real):
            return True
        # Ray's driver keeps its logs wherever a running cluster keeps its own.
        of_ray = ((folder / "session_latest").is_symlink() for folder in (real, *real.parents))
        return any(map(real.is_relative_to, self._caches)) or any(of_ray)

    def _may_add(self, real: Path) -> bool:
        """Whether `real` is new, and in a download folder or a hidden one of the home, as for libraries' settings."""
        if not os.path.lexists(real) and any(cache.is_relative_to(real) for cache in self._for_new_files):
            return True
        if _is_sqlite_companion(real):
            return self.mirror.is_new(real)
        is_hidden = real.is_relative_to(self._home) and str(real.relative_to(self._home)).startswith(".")
        is_cache = is_hidden or any(map(real.is_relative_to, self._for_new_files))
        return is_cache and real != self._home and (self.mirror.is_new(real) or real.suffix == ".lock")

    def _outward_link(self, path: Path, follows: bool) -> Path | None:
        """The link through which `path` first leaves the mirror."""
        top = self.mirror.top
        for start in [*reversed(path.parents), *([path] if follows else [])]:
            entry = _resolved(start, follows=False)
            if entry.is_relative_to(top) and not _resolved(entry, follows=True).is_relative_to(top):
                target = entry.parent / entry.readlink()
                return self._outward_link(target, follows=True) or entry
        return None


def _named_by(variables: Iterable[str]) -> list[Path]:
    """The folders of those variables that are set."""
    parts = (variable.removeprefix("$").partition("/") for variable in variables)
    return [Path(os.environ[name], below).expanduser() for name, _, below in parts if os.environ.get(name)]


def _is_sqlite_companion(real: Path) -> bool:
    """Whether this is one of the two files that SQLite may keep beside a database, even if it only reads that."""
    return real.name.endswith(("-wal", "-shm")) and real.with_name(real.name[:-4]).is_file()


def _resolved(path: Path, follows: bool) -> Path:
    if follows or path.name in ("", ".."):
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def _is_harmless(action: Action, real: Path) -> bool:
    """Whether the call changes no file: the system refuses it anyway, or it writes to a device, pipe or socket."""
    try:
        mode = real.lstat().st_mode
    except FileNotFoundError:
        return action in _NEED_A_FILE or not real.parent.is_dir()
    except OSError:
        return True
    if action in _NOT_FOLLOWING_LINKS:
        return action is Action.CREATE
    return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
