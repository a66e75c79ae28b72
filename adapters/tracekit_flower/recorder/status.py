"""How a ServerApp that `tracekit record` sent off tells the command where the trace is, and how the run ended."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from tracekit.files import write_atomically
from tracekit_flower.recorder.attach import RecordedServerApp
from tracekit_flower.recorder.options import Options
from tracekit_flower.recorder.server.notes import in_flower_log, logger
from tracekit_flower.recorder.server.recorder import Recorder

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
                logger.error("%s", error)


def reporting(app: ServerApp, *, path: str, folder: str, **keywords: Any) -> ServerApp:
    """`app`, recorded. `folder` is the command's scratch folder, which exists only if this is the command's machine.

    There it holds the trace's full path, which so stays out of the bundle that nodes get. Elsewhere `path` is used.
    """
    local, status_file = False, Path(folder, STATUS_FILE)
    with suppress(OSError):
        path, local = json.loads(Path(folder, OUTPUT_FILE).read_bytes()), True

    def tell(recorder: Recorder) -> None:
        book, failure = recorder.book, recorder.failure
        reason = None if failure is None else failure.strerror or str(failure)
        finished = bool(book.ledger.run.finished)
        status = Status(str(recorder.path), finished, reason, book.has_trained, recorder.saved_rounds, local)
        text = json.dumps(asdict(status))
        if not (local and _written(status_file, text)):
            print(f"\n{MARK}{text}", flush=True)
        if reason and not recorder.guard.closed:
            # Only the server knows whether it can write there, and this run is for the sake of its trace.
            raise _UnwritableError(
                f"The app was not started, as the trace cannot be written to {status.path}: {reason}."
            )

    return _ReportingApp(app, replace(Options.given(path, keywords), tell=tell))


def _written(path: Path, text: str) -> bool:
    try:
        if path.with_name(OUTPUT_FILE).exists():  # The command may have gone, and its folder with it.
            write_atomically(path, text.encode())
            return True
    except OSError:
        with suppress(OSError):  # An earlier status must not pass for the last.
            path.unlink()
    return False
