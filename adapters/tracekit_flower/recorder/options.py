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
from tracekit_flower.recorder import values
from tracekit_flower.recorder.notes import in_flower_log, logger
from tracekit_flower.recorder.recorder import Recorder

_SERVER_SIDE_PRIVACY = ("DifferentialPrivacyServerSide", "DPFedAvg")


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
    """Called when the run starts and when it ends. Not a keyword."""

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
    recorder.watcher.on_strategy = partial(_respect_privacy, recorder, options)
    with in_flower_log():
        try:
            with recorder:
                if recorder.failure is None:
                    logger.info("Recording to %s", recorder.path)
                options.tell(recorder)
                yield recorder
            _advise(recorder)
        finally:
            if recorder.failure is None:
                logger.info("The trace is in %s", recorder.path)
            options.tell(recorder)


def _respect_privacy(recorder: Recorder, options: Options, strategies: list[Any]) -> None:
    """Clients cannot tell that the server adds the noise, so what they would have withheld is left out here."""
    if any(kind.__name__.startswith(_SERVER_SIDE_PRIVACY) for each in strategies for kind in type(each).__mro__):
        recorder.book.keeps_labels, recorder.book.keeps_norms = options.keep_labels, options.keep_update_norms
        if not options.keep_labels:
            recorder.notes.warn(
                "privacy",
                "The strategy applies differential privacy, so label counts are left out of the trace. "
                "To keep them, pass `keep_labels=True` to the server's record(), or --labels to `tracekit record`.",
            )


def _advise(recorder: Recorder) -> None:
    book = recorder.book
    if book.number and not book.has_reports:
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
