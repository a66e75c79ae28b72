"""Recording an app that has not been edited: copy it, run the copy, and account for what came of it."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracekit.errors import ReplayError, TracekitError
from tracekit.files import numbered, output_path
from tracekit.storage import load, remove, save
from tracekit.trace import Trace
from tracekit_flower import probe
from tracekit_flower.recorder import bundle
from tracekit_flower.recorder.flwr_run import Followed, flwr_run
from tracekit_flower.recorder.notes import logger
from tracekit_flower.recorder.status import OUTPUT_FILE, STATUS_FILE, Status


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
        probe.Options(**client)
    except ValueError as error:
        raise TracekitError(str(error)) from None
    typed = output_path(output, "trace.h5", force=force)
    target, app = typed.absolute(), app.expanduser().resolve()
    with tempfile.TemporaryDirectory(prefix="tracekit-", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        (scratch / OUTPUT_FILE).write_text(json.dumps(str(target)))
        copy = scratch / "app"
        bundle.build(app, copy, client, {**server, "path": str(output or typed), "folder": str(scratch)})
        before = bundle.files_in(copy)
        if target.exists():
            logger.info("%s is replaced once the run has finished. Until then the trace has a numbered name.", typed)
        followed = flwr_run(copy, arguments, scratch)
        _rescue(copy, before, target)
        local = (scratch / STATUS_FILE).exists()
        status = Status.parse((scratch / STATUS_FILE).read_bytes()) if local else followed.status
    if status is None or not status.finished or status.failure or status.all_failed:
        if local and status and not followed.outlives_us and Path(status.path).exists():
            save(load(status.path), status.path, force=True)  # Takes in the journal of a server that was stopped.
        _complain(status, followed, "" if local else " on the SuperLink's machine")
    assert status is not None
    if not local:
        return Recording(status.path, None)
    trace, path = load(status.path), Path(status.path)
    if force and output is not None and path != target:
        save(trace, target, force=True)
        remove(path)
        path = target
    return Recording(str(typed.with_name(path.name)), trace)


def _complain(status: Status | None, followed: Followed, where: str) -> None:
    if followed.interrupted:
        if followed.outlives_us:
            logger.warning("The run goes on, and is still recorded. `flwr stop %s` ends it.", followed.run_id)
        if status is not None:
            logger.warning("The finished rounds are in %s%s.", status.path, where)
        raise KeyboardInterrupt
    if status is None:
        raise ReplayError(
            "The run failed before its ServerApp started, so there is no trace. Flower's output says why."
        )
    if status.failure:
        raise ReplayError(f"The trace could not be written to {status.path}{where}: {status.failure}.")
    what = "Every client failed" if status.all_failed else "The run did not finish"
    raise ReplayError(f"{what}. Flower's output says why. The finished rounds are in {status.path}{where}.")


def _rescue(copy: Path, before: Mapping[Path, int], trace: Path) -> None:
    """Keep what the app wrote beside its own code, which older simulations run straight from the copy."""
    written = [path for path, time in bundle.files_in(copy).items() if time != before.get(path)]
    if written := [path for path in written if path != Path("pyproject.toml")]:
        folder = next(path for path in numbered(trace.with_name(f"{trace.stem}-files")) if not path.exists())
        for path in written:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(copy / path, folder / path)
        logger.info("What the app wrote into its own folder is in %s.", folder)
