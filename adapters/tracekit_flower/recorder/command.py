"""Recording an app that has not been edited: copy it, run the copy, and account for what came of it."""

import json
import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tracekit.errors import ReplayError, TracekitError
from tracekit.files import claim_folder, output_path
from tracekit.format import load, move, save
from tracekit.format.trace import Trace
from tracekit.wording import counted
from tracekit_flower.recorder import bundle
from tracekit_flower.recorder.attach import unwritten
from tracekit_flower.recorder.client import ClientOptions
from tracekit_flower.recorder.flwr_run import Followed, flwr_run
from tracekit_flower.recorder.status import OUTPUT_FILE, STATUS_FILE, Status

log = logging.getLogger("tracekit")


@dataclass(frozen=True)
class Recording:
    """Where a finished run's trace is. `trace` is None if that is on the SuperLink's machine."""

    path: str
    trace: Trace | None


def record_app(
    app: Path,
    output: Path | None,
    arguments: Sequence[str],
    *,
    client: Mapping[str, Any],
    server: Mapping[str, Any],
    force: bool = False,
) -> Recording:
    """Run the app in the folder `app` with `flwr run` and its `arguments`, recorded with the two halves' options."""
    try:
        ClientOptions(**client)
    except ValueError as error:
        raise TracekitError(str(error)) from None
    typed = (output or Path("trace.h5")).expanduser()
    replaces = force and output is not None
    target, app = typed.absolute(), app.expanduser().resolve()
    with tempfile.TemporaryDirectory(prefix="tracekit-", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        (scratch / OUTPUT_FILE).write_text(json.dumps(str(target)))
        copy = scratch / "app"
        bundle.build(app, copy, client, {**server, "path": str(output or typed), "folder": str(scratch)})
        before = bundle.files_in(copy)
        with suppress(PermissionError):  # The path may be meant for the SuperLink's machine.
            output_path(output, "trace.h5", force=force, inputs=[app / path for path in before])
            if replaces and target.exists():
                log.info("%s is replaced once the run has finished. Until then the new trace is numbered.", typed)
        followed = flwr_run(copy, arguments, scratch)
        _rescue(copy, before, target)
        status_file = scratch / STATUS_FILE
        status = Status.parse(status_file.read_bytes()) if status_file.exists() else followed.status
    if status is None or not status.finished or status.failure or not status.trained:
        _complain(status, followed)
    if not status.local:
        return Recording(status.path, None)
    trace, path = load(status.path), Path(status.path)
    if replaces and path != target:
        move(path, target)
        path = target
    return Recording(str(typed.with_name(path.name)), trace)


def _complain(status: Status | None, followed: Followed) -> NoReturn:
    if followed.interrupted:
        if followed.outlives_us:
            log.warning("The run goes on, and is still recorded. `flwr stop %s` ends it.", followed.run_id)
        if status is not None:
            log.warning("%s", _what_is_left(status, followed))
        raise KeyboardInterrupt
    if status is None:
        raise ReplayError(
            "The run failed before its ServerApp started, so there is no trace. Flower's output says why."
        )
    if status.failure:
        raise ReplayError(f"{_what_is_left(status, followed)} Put that right, or choose another path with -o.")
    what = _why_untrained(status) if status.finished else "The run did not finish. Flower's output says why."
    raise ReplayError(f"{what} {_what_is_left(status, followed)}")


def _why_untrained(status: Status) -> str:
    with suppress(TracekitError, OSError):
        if status.local:
            if load(status.path).client_round_table.text("phase").equals("train").any():
                return "No client trained. Flower's output says why."
            return "No client trained, as the server asked none to. Check its number of rounds and its strategy."
    return "No client trained. If the server asked any to, Flower's output says why."


def _what_is_left(status: Status, followed: Followed) -> str:
    """What the trace of a run that went wrong holds. A server that was killed has not told, so the file is asked."""
    where = status.path if status.local else f"{status.path} on the SuperLink's machine"
    if status.failure:
        return unwritten(where, status.failure, status.saved)
    if not status.local:
        return f"Any rounds that were saved are in {where}."
    try:
        trace = load(status.path)
    except (TracekitError, OSError) as error:
        return f"The trace cannot be read: {error}"
    if not followed.outlives_us:
        with suppress(OSError):  # Takes in the journal of a server that was stopped, if there is room.
            save(trace, status.path, force=True)
    return f"{where} holds {counted(rounds_in(trace), 'round')}."


def rounds_in(trace: Trace) -> int:
    """The number of rounds, not counting round 0."""
    return int((trace.round_table.numbers("round").values > 0).sum())


def _rescue(copy: Path, before: Mapping[Path, int], trace: Path) -> None:
    """Keep what the app wrote beside its own code, which older simulations run straight from the copy."""
    written = [path for path, time in bundle.files_in(copy).items() if time != before.get(path)]
    written = [path for path in written if path != Path("pyproject.toml")]
    if written:
        folder = claim_folder(trace.with_name(f"{trace.stem}-files"))
        for path in written:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(copy / path, folder / path)
        log.info("What the app wrote into its own folder is in %s.", folder)
