"""`record`: one line that attaches the right half of the recorder to whatever it is given.

On a server it connects the recorder to a sink, and tells in Flower's log where the trace is.
"""

import logging
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from flwr.app import Context
from flwr.server import Server
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import Strategy

from tracekit.errors import TracekitError, public
from tracekit.files import PathLike
from tracekit.patches import Shared
from tracekit.wording import counted
from tracekit_flower import compat
from tracekit_flower.hooks import Proceed, ServerLoop, Subscriber, subscribed
from tracekit_flower.recorder.client import record_client
from tracekit_flower.recorder.server.grid import has_simulated_clients, is_simulated
from tracekit_flower.recorder.server.recorder import Recorder, ServerOptions, in_flower_log
from tracekit_flower.recorder.server.strategies import layers, own_watcher
from tracekit_flower.recorder.sink import Sink

log = logging.getLogger("tracekit")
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
    recording = ServerRecording.given(path, options)
    if isinstance(app, ServerApp):
        return RecordedServerApp(app, recording)  # type: ignore[return-value]
    if own_watcher() is None:
        _mark(app, recording)
    return app


@dataclass(frozen=True)
class ServerRecording:
    """How a server's runs are to be recorded."""

    path: Path
    options: ServerOptions
    tell: Callable[[Recorder, Sink, bool], None] = lambda recorder, sink, starting: None
    """Called before the app starts, which it may prevent by raising, and again when it has ended."""

    @classmethod
    def given(cls, path: PathLike | None, keywords: Mapping[str, Any]) -> "ServerRecording":
        """From the arguments of `record`."""
        known = [field.name for field in fields(ServerOptions)]
        if unknown := sorted(keywords.keys() - set(known)):
            raise TracekitError(
                f"record() has no option {unknown[0]!r} for a server, which takes {', '.join(known)}. "
                "Privacy options go with the client's record()."
            )
        listed = keywords.get("keep_config") or ()
        keys = [key.strip() for item in ([listed] if isinstance(listed, str) else listed) for key in item.split(",")]
        # The app may change its working directory before the run starts.
        target = Path(path or "trace.h5").expanduser().absolute()
        if os.path.isdir(target):  # noqa: PTH112
            target /= "trace.h5"
        return cls(target, ServerOptions(**{**keywords, "keep_config": keys}))

    @contextmanager
    def on_grid(self, grid: Grid, config: Mapping[str, Any]) -> Iterator[Grid]:
        """Record the run inside the block, which is given the Grid to use."""
        with self.running(is_simulated(grid), config, _app_of(grid)) as recorder:
            yield recorder.grid(grid, roll_call=self.options.roll_call)

    @contextmanager
    def running(self, simulated: bool, config: Mapping[str, Any], app: str | None) -> Iterator[Recorder]:
        """Record the run inside the block, and log where its trace is and what could not be seen."""
        sink = Sink(self.path)
        recorder = Recorder(sink, self.options.describe(simulated, config, app))
        never_opened = False
        with in_flower_log():
            try:
                with recorder:
                    never_opened = sink.failure is not None
                    self.tell(recorder, sink, True)
                    if never_opened:
                        sink.warn_of_failure()
                    else:
                        log.info("Recording to %s", sink.path)
                    recorder.respect_privacy(self.options, config)
                    yield recorder
                recorder.advise()
            finally:
                if sink.reason is None:
                    log.info("The trace is in %s", sink.path)
                elif sink.saved_rounds or not never_opened:
                    log.warning("%s", unwritten(str(sink.path), sink.reason, sink.saved_rounds))
                self.tell(recorder, sink, False)


def _app_of(grid: Grid | None) -> str | None:
    """The name of the app that `grid` serves, if Flower knows it."""
    return getattr(grid.run, "fab_id", None) if grid else None


def unwritten(path: str, reason: str, saved: int) -> str:
    """What to say of a trace that could not be finished."""
    kept = f"That file and the journal beside it hold {counted(saved, 'round')}." if saved else "No round was saved."
    return f"The trace could not be written to {path}: {reason}. {kept}"


class RecordedServerApp(ServerApp):
    """A ServerApp that runs another one, recorded."""

    def __init__(self, app: ServerApp, recording: ServerRecording) -> None:
        super().__init__()
        self.app, self.recording = app, recording

    def __call__(self, grid: Grid, context: Context) -> None:
        if own_watcher() is not None:  # `tracekit record` or a replay is recording already.
            self.app(grid, context)
            return
        with self.recording.on_grid(grid, context.run_config) as recorded:
            self.app(recorded, context)

    def main(self) -> Any:
        return self.app.main()

    def lifespan(self) -> Any:
        return self.app.lifespan()


class _MarkedStrategies(Subscriber):
    """Records any loop that runs a strategy which was given to `record`, or one that is wrapped around it."""

    def loop(self, loop: ServerLoop, proceed: Proceed) -> Any:
        recording = next((_marked[id(layer)] for layer in layers(loop.strategy) if id(layer) in _marked), None)
        if recording is None or own_watcher() is not None:
            return proceed()
        grid, context = compat.serving() or (None, None)
        config = context.run_config if context else {}
        with ExitStack() as stack:
            if isinstance(loop.owner, Server):
                manager = loop.owner.client_manager()
                running = recording.running(has_simulated_clients(manager), config, _app_of(grid))
                stack.enter_context(running).watch_proxies(manager)
            elif loop.arguments.get("grid") is not None:
                config = config if isinstance(loop.owner, Strategy) else loop.arguments["context"].run_config
                loop.arguments["grid"] = stack.enter_context(recording.on_grid(loop.arguments["grid"], config))
            return proceed()


_marked: dict[int, ServerRecording] = {}
_SUBSCRIPTION = Shared(lambda: subscribed(_MarkedStrategies()))


def _mark(strategy: object, recording: ServerRecording) -> None:
    """Have the runs of `strategy` recorded for as long as it lives."""
    stack = ExitStack()
    stack.enter_context(_SUBSCRIPTION.held())
    _marked[id(strategy)] = recording
    stack.callback(_marked.pop, id(strategy), None)
    weakref.finalize(strategy, stack.close)
