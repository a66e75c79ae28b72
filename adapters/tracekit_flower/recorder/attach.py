"""`record`: one line that attaches the right half of the recorder to whatever it is given."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

from flwr.app import Context
from flwr.server import Server
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import Strategy

from tracekit.errors import TracekitError, public
from tracekit.files import PathLike
from tracekit.patches import Shared, intercepted, patched
from tracekit_flower.recorder.client import record_client
from tracekit_flower.recorder.options import Options, recording
from tracekit_flower.recorder.server.grid import is_simulated
from tracekit_flower.recorder.server.hooks import own_watcher
from tracekit_flower.recorder.server.proxies import is_simulation, watch_proxies
from tracekit_flower.recorder.server.recorder import Recorder
from tracekit_flower.recorder.server.watcher import layers, with_argument

App = TypeVar("App")


@public
def record(app: App, path: PathLike | None = None, **options: Any) -> App:
    """Attach the recorder to one side of a Flower app, and return what to use in its place.

    Parameters
    ----------
    app
        On the server, a ServerApp or a strategy. On a client, a ClientApp, a `client_fn` or a client.
    path
        On the server, where the trace goes: `trace.h5` by default. If that is taken, it gets a number.
    **options
        On the server: `keep_config`, the keys of the run configuration whose strings are kept; `dataset` and
        `workload`, the names of the data set and of the model; `keep_labels` and `keep_update_norms`, to keep those
        under a strategy that applies differential privacy; `roll_call`, to ask recorded clients for their ids before
        round 1. On a client: the options of `tracekit_flower.recorder.client.record_client`.
    """
    if not isinstance(app, ServerApp | Strategy | LegacyStrategy):
        if path is not None:
            raise TracekitError(
                f"record() was given a path and a {type(app).__name__}. Only the server writes a trace: "
                "give the path with the ServerApp or the strategy, and call record(app) alone on a client."
            )
        try:
            return record_client(app, **options)
        except (TypeError, ValueError) as error:  # The client half knows nothing of our errors.
            raise TracekitError(str(error)) from None
    chosen = Options.given(path, options)
    if isinstance(app, ServerApp):
        return RecordedServerApp(app, chosen)  # type: ignore[return-value]
    if own_watcher() is None:
        _mark(app, chosen)
    return app


def _on_grid(options: Options, grid: Grid, config: Any) -> AbstractContextManager[Recorder]:
    return recording(options, is_simulated(grid), config, getattr(grid.run, "fab_id", None))


class RecordedServerApp(ServerApp):
    """A ServerApp that runs another one, recorded."""

    def __init__(self, app: ServerApp, options: Options) -> None:
        super().__init__()
        self.app, self.options = app, options

    def __call__(self, grid: Grid, context: Context) -> None:
        if own_watcher() is not None:  # `tracekit record` or a replay is recording already.
            self.app(grid, context)
            return
        with _on_grid(self.options, grid, context.run_config) as recorder:
            self.app(recorder.grid(grid, roll_call=self.options.roll_call), context)

    def main(self) -> Any:
        return self.app.main()

    def lifespan(self) -> Any:
        return self.app.lifespan()


_marked: dict[int, Options] = {}


def _options_for(strategy: object) -> Options | None:
    """The options that `strategy` was recorded with, unless something further out is recording already."""
    marked = (_marked[id(layer)] for layer in layers(strategy) if id(layer) in _marked)
    return None if own_watcher() else next(marked, None)


def _start(strategy: Strategy, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if (options := _options_for(strategy)) is None:
        return method(*arguments, **keywords)
    with ExitStack() as stack:

        def recorded(grid: Grid) -> Grid:
            return stack.enter_context(_on_grid(options, grid, {})).grid(grid, roll_call=options.roll_call)

        arguments, keywords = with_argument(method, "grid", recorded, arguments, keywords)
        # Looked up again, now that the recorder's hooks are in place.
        return (strategy.start if own_watcher() else method)(*arguments, **keywords)


@cache
def _starts_of(family: type) -> Shared:
    return Shared(lambda: intercepted(family, {"start": _start}))


def _fit(server: Server, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if (options := _options_for(getattr(server, "strategy", None))) is None:
        return method(*arguments, **keywords)
    manager = server.client_manager()
    with recording(options, is_simulation(manager), {}, None) as recorder:
        watch_proxies(recorder, manager)
        return method(*arguments, **keywords)


@contextmanager
def _watching_servers() -> Iterator[None]:
    flowers_workflow = DefaultWorkflow.__call__

    def workflow(self: DefaultWorkflow, grid: Grid, context: Context) -> None:
        if (options := _options_for(getattr(context, "strategy", None))) is None:
            return flowers_workflow(self, grid, context)
        with _on_grid(options, grid, context.run_config) as recorder:
            return flowers_workflow(self, recorder.grid(grid, roll_call=options.roll_call), context)

    with intercepted(Server, {"fit": _fit}), patched(DefaultWorkflow, "__call__", workflow):
        yield


_SERVERS = Shared(_watching_servers)


def _mark(strategy: Any, options: Options) -> None:
    """Watch whatever may run `strategy`, be it a Server or a strategy around it, for as long as it lives."""
    stack = ExitStack()
    for patch in map(_starts_of, Strategy.__subclasses__()) if isinstance(strategy, Strategy) else [_SERVERS]:
        stack.enter_context(patch.held())
    _marked[id(strategy)] = options
    stack.callback(_marked.pop, id(strategy), None)
    weakref.finalize(strategy, stack.close)
