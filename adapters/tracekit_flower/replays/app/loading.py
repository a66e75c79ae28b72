"""Loading an app into a process: its import, its random numbers, its libraries' patches and its errors.

An app only ever runs in a confined child process that serves one replay. So that process is set up once, and for good.
Only a rehearsal is undone, because the replay must see neither what it caches nor what it writes.
"""

import os
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce
from importlib import _bootstrap, import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from tracekit.errors import ReplayError, TracekitError
from tracekit.patches import patched
from tracekit_flower.confinement.mirror import PREFIX, Mirror
from tracekit_flower.project import Component, Project

DATA_SEED = 0
"""Whatever loads and splits the data does so under this seed, so that every process gets the same split."""
record_options: dict[str, Any] = {}
"""What the app's code has passed to `record` in this process."""
_other_modules: set[str] = set()  # Known not to be the app's. There are thousands, too many to look at each time.


class _ProcessState(NamedTuple):
    """The parts of a process that an import of the app has to itself."""

    modules: dict[str, ModuleType]
    path: list[str]
    environment: dict[str, str]
    folder: Path


class AppImport:
    """One import of an app, from a mirror of its folder. It shares no module and no global with another one."""

    def __init__(self, project: Project, mirror: Mirror) -> None:
        self.project, self.mirror = project, mirror
        path, environment = _set_up_process(project.libraries)
        roots = [str(mirror.folder / root) for root in project.roots]
        self._state = _ProcessState({}, roots + path, environment | _offline_environment(mirror.folder), mirror.folder)

    def enter(self) -> None:
        """Give the process to this import, for good."""
        self._swap(self._state)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Lend the process to this import, as a rehearsal does. The next block goes on where this one ends."""
        before = self._swap(self._state)
        try:
            yield
        finally:
            self._state = self._swap(before)

    def load(self, component: Component) -> Any:
        """The app's ServerApp or ClientApp. This import must have the process."""
        reference = self.project.components[component]
        module, _, attributes = reference.partition(":")
        where = f"{self.project.folder / 'pyproject.toml'} names {reference} as its {component}"
        try:
            loaded = import_module(module)
        except ModuleNotFoundError as error:
            if f"{module}.".startswith(f"{error.name}."):
                raise TracekitError(f"{where}, but the app has no module {error.name}.") from None
            raise TracekitError(
                f"The app imports {error.name}, which is not installed. Install the app's dependencies beside tracekit."
            ) from None
        try:
            app = reduce(getattr, attributes.split("."), loaded)
        except AttributeError:
            raise TracekitError(f"{where}, but {module} has no {attributes!r}.") from None
        kind = ServerApp if component == "serverapp" else ClientApp
        if not isinstance(app, kind):
            raise TracekitError(f"{where}, but that is a {type(app).__name__}, not a {kind.__name__}.")
        return app

    def _swap(self, state: _ProcessState) -> _ProcessState:
        """Put the process in `state`, and return the one that it was in."""
        names = sys.modules.keys() - _other_modules
        modules = {name: sys.modules.pop(name) for name in names if self._owns(name)}
        _other_modules.update(names - modules.keys())
        before = _ProcessState(modules, sys.path[:], dict(os.environ), Path.cwd())
        sys.modules.update(state.modules)
        sys.path[:] = state.path
        for name in before.environment.keys() - state.environment.keys():
            del os.environ[name]
        os.environ.update(state.environment.items() - before.environment.items())
        os.chdir(state.folder)
        return before

    def _owns(self, name: str) -> bool:
        """Whether a loaded module is from a mirror, or has a name that the app needs."""
        package = name.partition(".")[0]
        fields = getattr(sys.modules[name], "__dict__", {})
        file = fields.get("__file__") or getattr(fields.get("__path__"), "_path", None)
        return PREFIX in str(file) or (package in self.project.modules and package not in sys.stdlib_module_names)


@contextmanager
def explained(what: str, mirror: Mirror, advice: str = "") -> Iterator[None]:
    """Turn an exception in the app into a ReplayError that shows the app's lines, and not ours."""
    try:
        yield
    except TracekitError:
        raise
    except (Exception, SystemExit) as error:
        inside = str(mirror.folder)
        # The recorder's client half adds the client's id to the app's exception, or to a copy of it.
        tagged = "[tracekit-id=" in str(error)
        cause = error.__cause__ if tagged and error.__cause__ else error
        frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if frame.filename.startswith(inside)]
        lines = [f"{what}\n", *traceback.format_list(frames), *traceback.format_exception_only(cause), advice]
        text = re.sub(r" \[tracekit-id=.*\]", "", "".join(lines))
        raise ReplayError(text.replace(inside, str(mirror.app)).strip("\n")) from error


def reseed(seed: int) -> None:
    """Seed Python, NumPy and torch. In a process that runs an app, NumPy's unseeded new generators follow."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        # torch.manual_seed formats a stack trace for each kind of accelerator, which costs milliseconds.
        has_accelerator = torch.cuda.is_available() or torch.backends.mps.is_available()
        (torch if has_accelerator else torch.default_generator).manual_seed(seed)


@cache
def _set_up_process(libraries: frozenset[str]) -> tuple[list[str], dict[str, str]]:
    """Get this process ready for an app. Returns the path and the environment from which each import starts."""
    sys.stdout = sys.stderr  # It is not buffered, so prints show as they happen.
    for name in sorted(libraries & {"torch", "flwr_datasets"}):
        if find_spec(name):  # They must be there to be patched, and an app may import them in mid-call.
            import_module(name)
    vars(import_module("tracekit_flower"))["record"] = _skip_recording
    vars(np.random)["default_rng"] = _seeded_by_default(np.random.default_rng)
    vars(_bootstrap)["_find_and_load"] = partial(_import, vars(_bootstrap)["_find_and_load"])
    return [os.path.abspath(entry) for entry in sys.path], dict(os.environ)  # noqa: PTH100


def _skip_recording(app: Any, *args: Any, **options: Any) -> Any:
    """The replay records the run itself, so `record(app)` in the app's code hands the app back as it is."""
    record_options.update(options)
    return app


def _seeded_by_default(new_generator: Callable[[Any], np.random.Generator]) -> Callable[..., np.random.Generator]:
    def default_rng(seed: Any = None) -> np.random.Generator:
        return new_generator(np.random.randint(2**31, size=4) if seed is None else seed)

    return default_rng


def _import(find_and_load: Callable[..., ModuleType], name: str, *args: Any) -> ModuleType:
    """Import a module, take it offline if it is a tracker, and leave the random generators as they were.

    Libraries draw numbers as they are first imported, which would make a process's first call unlike its others.
    """
    if name in sys.modules:
        return find_and_load(name, *args)
    with ExitStack() as rewind:
        rewind.callback(random.setstate, random.getstate())
        rewind.callback(np.random.set_state, np.random.get_state())
        torch: Any = sys.modules.get("torch")
        # While torch is being imported itself, as by Keras, asking for its state would crash the process.
        if torch and not getattr(torch.__spec__, "_initializing", False):
            rewind.callback(torch.set_rng_state, torch.get_rng_state())
        module = find_and_load(name, *args)
    for function, replacement in _TRACKERS.get(name, {}).items():
        if hasattr(module, function):
            setattr(module, function, partial(replacement, getattr(module, function)))
    return module


def _offline_environment(folder: Path) -> dict[str, str]:
    """Variables that make experiment trackers write into `folder`, so that a replay is not among the user's runs."""
    return {
        "WANDB_MODE": "offline",
        "WANDB_DIR": str(folder),
        "MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri(),
        "MLFLOW_REGISTRY_URI": (folder / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "COMET_START_ONLINE": "0",
        "COMET_MODE": "offline",
        "COMET_OFFLINE_DIRECTORY": str(folder / "comet"),
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "offline",
    }


def _start_offline(start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("mode") not in ("disabled", "debug"):
        kwargs["mode"] = "offline"
    return start(*args, **kwargs)


# A destination that an app names in its code wins over the environment. So these replace the trackers' functions.
# Each is called with the function and its arguments.
_TRACKERS: dict[str, dict[str, Callable[..., Any]]] = {
    "wandb": {"init": _start_offline, "login": lambda *args, **kwargs: True},
    "neptune": {"init_run": _start_offline},
    "mlflow": dict.fromkeys(("set_tracking_uri", "set_registry_uri"), lambda *args, **kwargs: None),
}


def unpartitioned() -> ExitStack:
    """Make Flower Datasets hand over a whole split whichever partition is asked for, until the result is closed.

    So the app keeps its real `partition-id`, and a partition count that it hard-codes or caches does no harm.
    """
    patches = ExitStack()
    library = sys.modules.get("flwr_datasets")
    if library is None:
        return patches
    load = library.FederatedDataset.load_partition

    def load_whole(federated: Any, partition_id: int, split: str | None = None) -> Any:
        partitioner = federated.partitioners.get(split)
        if len(federated.partitioners) == 1 and not split:
            [partitioner] = federated.partitioners.values()
        if partitioner is None or not _splits_rows(type(partitioner)):
            return load(federated, partition_id, split)
        return partitioner.dataset

    patches.enter_context(patched(library.FederatedDataset, "load_partition", load_whole))
    for kind in _subclasses(library.partitioner.Partitioner):
        if "load_partition" in vars(kind) and _splits_rows(kind):
            patches.enter_context(patched(kind, "load_partition", lambda self, partition_id: self.dataset))
    return patches


def _splits_rows(kind: type) -> bool:
    return not (kind.__name__.startswith("Vertical") or hasattr(kind, "follows_replays"))


def _subclasses(kind: type) -> set[type]:
    children: list[type] = kind.__subclasses__()
    return {below for child in children for below in (child, *_subclasses(child))}
