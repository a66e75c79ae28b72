"""A run recorded for its user: the options, what the trace says about the run, and the lines in its log."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit.files import PathLike
from tracekit.schema import Run
from tracekit.wording import counted
from tracekit_flower.recorder.server import values
from tracekit_flower.recorder.server.notes import in_flower_log, logger
from tracekit_flower.recorder.server.recorder import Recorder


@dataclass(frozen=True)
class Options:
    """The keywords of `record` on a server."""

    path: Path
    keep_config: Collection[str] = ()
    dataset: str | None = None
    workload: str | None = None
    keep_labels: bool = False
    keep_update_norms: bool = False
    roll_call: bool = False
    tell: Callable[[Recorder], None] = lambda recorder: None
    """Called before the app starts, which it may prevent by raising, and when it has ended. Not a keyword."""

    @classmethod
    def given(cls, path: PathLike | None, keywords: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)][1:-1]
        if unknown := sorted(keywords.keys() - set(known)):
            raise TracekitError(
                f"record() has no option {unknown[0]!r} for a server, which takes {', '.join(known)}. "
                "Privacy options go with the client's record()."
            )
        listed = keywords.get("keep_config") or ()
        keys = [key.strip() for item in ([listed] if isinstance(listed, str) else listed) for key in item.split(",")]
        # The app may change its working directory before the run starts.
        target = Path(path or "trace.h5").expanduser().absolute()
        return cls(target / "trace.h5" if os.path.isdir(target) else target, **{**keywords, "keep_config": keys})  # noqa: PTH112


@contextmanager
def recording(options: Options, simulated: bool, config: Mapping[str, Any], app: str | None) -> Iterator[Recorder]:
    """A running Recorder that tells in Flower's log where the trace is, and what it could not see."""
    workload = options.workload or app
    run = Run(
        source="simulation" if simulated else "deployment",
        config=values.settings(config, options.keep_config),
        dataset=values.text(str(options.dataset)) if options.dataset else None,
        workload=values.text(str(workload)) if workload else None,
    )
    recorder = Recorder(options.path, run=run)
    recorder.book.on_privacy = partial(_respect_privacy, recorder, options)
    never_opened = False
    with in_flower_log():
        try:
            with recorder:
                never_opened = recorder.failure is not None
                options.tell(recorder)
                if never_opened:
                    recorder.book.ledger.warn_of_failure()
                else:
                    logger.info("Recording to %s", recorder.path)
                recorder.guard(recorder.book.look_for_privacy, config)
                yield recorder
            _advise(recorder)
        finally:
            if recorder.failure is None:
                logger.info("The trace is in %s", recorder.path)
            elif recorder.saved_rounds or not never_opened:
                reason = recorder.failure.strerror or str(recorder.failure)
                logger.warning("%s", unwritten(str(recorder.path), reason, recorder.saved_rounds))
            options.tell(recorder)


def unwritten(path: str, reason: str, saved: int) -> str:
    """What to say of a trace that could not be finished."""
    kept = f"That file and the journal beside it hold {counted(saved, 'round')}." if saved else "No round was saved."
    return f"The trace could not be written to {path}: {reason}. {kept}"


def _respect_privacy(recorder: Recorder, options: Options, sign: str) -> None:
    """Clients may not see that the app adds noise, so what they would have withheld is left out here."""
    if not options.keep_update_norms:
        recorder.book.withhold_norms()
    if not options.keep_labels:
        recorder.book.withhold_labels()
        logger.warning(
            "The app uses differential privacy, to judge by %s, so by default the trace has no label counts and no "
            "update norms. To keep them, pass `--labels exact --update-norms` to `tracekit record`; or else "
            '`labels="exact", update_norms=True` to the client\'s record() and `keep_labels=True, '
            "keep_update_norms=True` to the server's.",
            sign,
        )


def _advise(recorder: Recorder) -> None:
    book = recorder.book
    if not book.has_trained:
        logger.warning("No client trained, so the trace says nothing about training.")
    elif not book.has_reports:
        logger.warning(
            "No client sent a report, so batch sizes, epochs and labels are unknown and volumes are unverified. "
            "To record them, add `app = record(app)` to the ClientApp."
        )
    elif nameless := sum(member.claim is None for member in book.roster.by_name.values()):
        logger.info(
            "%d of %d clients go by their node id, because they gave no id of their own. A node gives one when it "
            "first answers, if its node config has `tracekit-id` or its record() has `client_id`.",
            nameless,
            len(book.roster.by_name),
        )
    if book.number and not book.has_central_metrics and not recorder.watcher.saw_strategy:
        logger.info("No central metrics were seen. In a loop of your own, pass them to `record_metrics({...})`.")
