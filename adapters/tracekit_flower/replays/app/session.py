"""One import of an app, with the process-wide things that belong to it: modules, paths and environment."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from functools import reduce
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest.mock import patch

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from tracekit.errors import TracekitError
from tracekit_flower.confinement.mirror import PREFIX, Mirror
from tracekit_flower.project import Component, Project
from tracekit_flower.replays.app import trackers


class Session:
    """Inside `active()` a sandbox's process is this import's. A rehearsal's and the real one do not see each other."""

    def __init__(self, project: Project, mirror: Mirror) -> None:
        self.project, self.mirror = project, mirror
        self._names = project.modules - sys.stdlib_module_names
        self._modules: dict[str, ModuleType] = {}
        self._others: set[str] = set()
        self._directory = mirror.folder
        self._path = [str(mirror.folder / root) for root in project.roots] + [os.path.abspath(p) for p in sys.path]  # noqa: PTH100
        self._environment = {**os.environ, **trackers.offline_environment(mirror.folder)}
        self._apps: dict[Component, Any] = {}
        self._libraries = sorted(project.libraries)
        self.label_key: str | int | None = None
        """What the app tells `record` about its batches."""
        invalidate_caches()  # An earlier mirror may have had the same path.

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._own_process())
            stack.enter_context(redirect_stdout(sys.stderr))  # It is not buffered, so prints show as they happen.
            while self._libraries:  # They must be there to be patched, and an app may import them in mid-call.
                if find_spec(name := self._libraries.pop()):
                    import_module(name)
            stack.enter_context(trackers.offline())
            stack.enter_context(patch.object(import_module("tracekit_flower"), "record", self._record))
            yield

    def load(self, component: Component) -> Any:
        """The app's ServerApp or ClientApp. The session must be active."""
        if component not in self._apps:
            self._apps[component] = self._import(component)
        return self._apps[component]

    def _record(self, app: Any, *args: Any, **options: Any) -> Any:
        """The replay records the run itself, so `record(app)` in the app's code hands the app back as it is."""
        self.label_key = options.get("label_key", self.label_key)
        return app

    def _import(self, component: Component) -> Any:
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

    @contextmanager
    def _own_process(self) -> Iterator[None]:
        path, environment = sys.path[:], dict(os.environ)
        hidden = self._take_modules()
        sys.modules.update(self._modules)
        sys.path[:] = self._path
        _change_environment(environment, self._environment)
        try:
            with chdir(self._directory):
                try:
                    yield
                finally:
                    self._directory = self._directory.cwd()
        finally:
            self._modules = self._take_modules()
            sys.modules.update(hidden)
            self._path, self._environment = sys.path[:], dict(os.environ)
            sys.path[:] = path
            _change_environment(self._environment, environment)

    def _take_modules(self) -> dict[str, ModuleType]:
        """Take the app's modules, and any that have their names, out of `sys.modules`."""
        new = sys.modules.keys() - self._others
        taken = {name: sys.modules.pop(name) for name in new if self._owns(name)}
        self._others |= new - taken.keys()
        return taken

    def _owns(self, name: str) -> bool:
        fields = getattr(sys.modules[name], "__dict__", {})
        place = fields.get("__file__") or getattr(fields.get("__path__"), "_path", None)
        return name.partition(".")[0] in self._names or PREFIX in str(place)


def _change_environment(old: Mapping[str, str], new: Mapping[str, str]) -> None:
    for name in old.keys() - new.keys():
        del os.environ[name]
    os.environ.update(new.items() - old.items())
