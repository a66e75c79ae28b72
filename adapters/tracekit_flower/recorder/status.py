"""How a ServerApp that `tracekit record` sent off tells the command where the trace is, and how the run ended."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from tracekit.files import write_atomically
from tracekit_flower.recorder.attach import RecordedServerApp, ServerRecording
from tracekit_flower.recorder.server.recorder import Recorder, in_flower_log
from tracekit_flower.recorder.sink import Sink

log = logging.getLogger("tracekit")
MARK = "tracekit-status "
OUTPUT_FILE, STATUS_FILE = "output", "status.json"


@dataclass(frozen=True)
class Status:
    """What the server knows at the start of the run, and again at its end."""

    path: str
    finished: bool
    failure: str | None
    """Why the trace could not be written."""
    trained: bool
    """Whether any client trained."""
    saved: int
    """The rounds on disk."""
    local: bool
    """Whether the server is on the command's machine."""

    @classmethod
    def parse(cls, text: str | bytes) -> "Status | None":
        with suppress(ValueError, TypeError):
            return cls(**json.loads(text))
        return None


class _UnwritableError(Exception):
    pass


class _ReportingApp(RecordedServerApp):
    def __call__(self, grid: Grid, context: Context) -> None:
        try:
            super().__call__(grid, context)
        except _UnwritableError as error:  # Flower would print a traceback.
            with in_flower_log():
                log.error("%s", error)


def reporting(app: ServerApp, *, path: str, folder: str, **keywords: Any) -> ServerApp:
    """`app`, recorded. `folder` is the command's scratch folder, which exists only if this is the command's machine.

    There it holds the trace's full path, which so stays out of the bundle that nodes get. Elsewhere `path` is used.
    """
    local, status_file = False, Path(folder, STATUS_FILE)
    with suppress(OSError):
        path, local = json.loads(Path(folder, OUTPUT_FILE).read_bytes()), True

    def tell(recorder: Recorder, sink: Sink, starting: bool) -> None:
        status = Status(
            str(sink.path), bool(sink.run.finished), sink.reason, recorder.has_trained, sink.saved_rounds, local
        )
        text = json.dumps(asdict(status))
        if not (local and _written(status_file, text)):
            print(f"\n{MARK}{text}", flush=True)
        if starting and status.failure:
            # Only the server knows whether it can write there, and this run is for the sake of its trace.
            raise _UnwritableError(
                f"The app was not started, as the trace cannot be written to {status.path}: {status.failure}."
            )

    return _ReportingApp(app, replace(ServerRecording.given(path, keywords), tell=tell))


def _written(path: Path, text: str) -> bool:
    try:
        if path.with_name(OUTPUT_FILE).exists():  # The command may have gone, and its folder with it.
            write_atomically(path, text.encode())
            return True
    except OSError:
        with suppress(OSError):  # An earlier status must not pass for the last.
            path.unlink()
    return False
