"""How a ServerApp that `tracekit record` sent off tells the command where the trace is, and how the run ended."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from flwr.serverapp import ServerApp

from tracekit.files import write_atomically
from tracekit_flower.recorder.attach import RecordedServerApp
from tracekit_flower.recorder.options import Options
from tracekit_flower.recorder.recorder import Recorder

MARK = "tracekit-status "
OUTPUT_FILE, STATUS_FILE = "output", "status.json"


@dataclass(frozen=True)
class Status:
    """What the server knows at the start of the run, and again at its end."""

    path: str
    finished: bool
    failure: str | None
    """Why the trace could not be written."""
    all_failed: bool

    @classmethod
    def parse(cls, text: str | bytes) -> "Status | None":
        with suppress(ValueError, TypeError):
            return cls(**json.loads(text))
        return None


def reporting(app: ServerApp, *, path: str, folder: str, **keywords: Any) -> ServerApp:
    """`app`, recorded. `folder` is the command's scratch folder, which exists only if this is the command's machine.

    There it holds the trace's full path, which so stays out of the bundle that nodes get. Elsewhere `path` is used.
    """
    with suppress(OSError):
        path = json.loads(Path(folder, OUTPUT_FILE).read_bytes())

    def tell(recorder: Recorder) -> None:
        book, failure = recorder.book, recorder.failure
        reason = None if failure is None else failure.strerror or str(failure)
        all_failed = book.has_requests and not book.has_successes
        text = json.dumps(asdict(Status(str(recorder.path), bool(book.ledger.run.finished), reason, all_failed)))
        with suppress(OSError):
            if Path(folder, OUTPUT_FILE).exists():
                write_atomically(Path(folder, STATUS_FILE), text.encode())
                return
        print(f"\n{MARK}{text}", flush=True)

    return RecordedServerApp(app, replace(Options.given(path, keywords), tell=tell))
