"""A run recorded for its user: the options, what the trace says about the run, and the lines in its log."""

import os
from collections.abc import Collection, Iterator, Mapping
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

# What `tracekit record` looks for in the run's log.
RECORDING, FINISHED, UNFINISHED = "Recording to ", "The trace is in ", "The run did not finish. Its trace is in "
_SERVER_SIDE_PRIVACY = ("DifferentialPrivacyServerSide", "DPFedAvg")


@dataclass(frozen=True)
class Options:
    """The keywords of `record` on a server."""

    path: Path
    keep_config: Collection[str] = ()
    dataset: str | None = None
    workload: str | None = None
    keep_labels: bool = False
    roll_call: bool = False

    @classmethod
    def given(cls, path: PathLike | None, keywords: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)][1:]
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
    recorder, outcome = Recorder(options.path, run=run), UNFINISHED
    if not options.keep_labels:
        recorder.watcher.on_strategy = partial(_respect_privacy, recorder)
    with in_flower_log():
        try:
            with recorder:
                if recorder.failure is None:
                    logger.info("%s%s", RECORDING, recorder.path)
                yield recorder
            _advise(recorder)
            outcome = FINISHED
        finally:
            if recorder.failure is None:
                logger.info("%s%s", outcome, recorder.path)


def _respect_privacy(recorder: Recorder, strategies: list[Any]) -> None:
    """Clients cannot tell that the server adds the noise, so their labels are left out here."""
    if any(kind.__name__.startswith(_SERVER_SIDE_PRIVACY) for each in strategies for kind in type(each).__mro__):
        recorder.book.withholding = True
        recorder.notes.warn(
            "privacy",
            "The strategy applies differential privacy, so labels and clients' update norms are left out of the trace. "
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
