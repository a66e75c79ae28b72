"""`replay` and `deploy`: the same plan and the same app, on a simulation's engine or on a real deployment's."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from tracekit.errors import TracekitError
from tracekit.files import PathLike, numbered, output_path
from tracekit.planning import available_factors
from tracekit.schema import Round, Source
from tracekit.storage import as_trace, save
from tracekit.trace import Trace
from tracekit.wording import counted
from tracekit_flower import engines
from tracekit_flower.replaying.preparation import Prepared, prepare
from tracekit_flower.replaying.serving import Served, serve
from tracekit_flower.replaying.settings import Settings
from tracekit_flower.replaying.verification import explain_unverified

log = logging.getLogger("tracekit")
_rounds = logging.getLogger("tracekit.rounds")
_rounds.setLevel(logging.DEBUG)
OnRound = Callable[[Round], object] | None
OnStart = Callable[[Prepared], object] | None
RUNTIMES = ("superlink", "grpc")


def replay(
    trace: Trace | PathLike,
    output: PathLike | None = None,
    *,
    dry_run: bool = False,
    force: bool = False,
    on_start: OnStart = None,
    on_round: OnRound = None,
    **settings: Any,
) -> Trace:
    """Rebuild the chosen factors of `trace` in a Flower simulation, and return the simulation's own trace.

    Parameters
    ----------
    output
        Where to keep that trace, from the first round on. With None it is only returned.
    dry_run
        Train nothing, and return the planned clients and rounds.
    force
        Replace `output` if it exists, once the run has come to its end.
    on_start, on_round
        Called with the prepared run, and with each finished round.
    **settings
        The fields of `Settings`, such as `only="labels"`, `rounds=20` or `app="my-app"`.

    Raises
    ------
    ReplayError
        If a client raised, or if a factor did not take effect.
    """
    options = Settings(**settings)
    if options.engine not in ("local", "flower"):
        raise TracekitError(f"--engine is local or flower, not {options.engine!r}.")
    path = _target(output, force)
    folder = next(
        name for name in numbered(Path(f"{(path or Path('replay')).with_suffix('')}-files")) if not name.exists()
    )
    prepared = prepare(as_trace(trace), options, folder.absolute())
    announce(prepared, "Planned" if dry_run else "Replaying")
    if dry_run:
        planned = prepared.plan.to_trace()
        if path:
            save(planned, path, force=force)
        return planned
    engine = "flower" if options.ray_address else options.engine
    served = execute(prepared, engine, path, ray_address=options.ray_address, on_start=on_start, on_round=on_round)
    explain_unverified(prepared.plan, prepared.workload, served.trace.run.unverified_factors)
    return served.trace


def deploy(
    trace: Trace | PathLike,
    output: PathLike | None = None,
    *,
    runtime: str = "superlink",
    force: bool = False,
    on_start: OnStart = None,
    on_round: OnRound = None,
    **settings: Any,
) -> Trace:
    """Run the fleet of `trace` as a real Flower deployment on this machine, one process a client, and record it.

    `runtime` is "superlink", for a SuperLink and SuperNodes, or "grpc", for `start_server` and `start_client`.
    The other parameters are those of `replay`, without the ones that choose an app or an engine.
    """
    if runtime not in RUNTIMES:
        raise TracekitError(f"--runtime is {' or '.join(RUNTIMES)}, not {runtime!r}.")
    for name in ("app", "engine", "ray_address", "deadline", "timing_from", "exclude"):
        if name in settings:
            raise TypeError(f"deploy() takes no keyword {name!r}")
    path, trace = _target(output, force), as_trace(trace)
    # A deployment has a real clock.
    exclude = "timing" if "timing" in available_factors(trace) else None
    prepared = prepare(trace, Settings(exclude=exclude, **settings))
    announce(prepared, "Deploying")
    return execute(replace(prepared, workers=None), runtime, path, on_start=on_start, on_round=on_round).trace


def execute(
    prepared: Prepared,
    engine: str,
    path: Path | None = None,
    *,
    ray_address: str | None = None,
    on_start: OnStart = None,
    on_round: OnRound = None,
) -> Served:
    """Run a prepared plan on one of the engines. What is at `path` is replaced only by a finished run."""
    if on_start:
        on_start(prepared)
    source: Source = "deployment" if engine in RUNTIMES else "replay"
    with _within_reach(on_round, engine) as callback:
        served = engines.run(
            engine,
            partial(serve, prepared, source, path, callback),
            prepared.workload.client(prepared.plan),
            len(prepared.plan.ids),
            workers=prepared.workers,
            ray_address=ray_address,
            ship=prepared.ship,
        )
    if served.stopped_by:
        if served.path and served.path.exists():
            rounds = sum(number > 0 for number in served.trace.round_table.numbers("round").values)
            log.warning("Stopped. The trace so far, with %s, is in %s.", counted(rounds, "round"), served.path)
        raise served.stopped_by
    if path and served.path and served.path != path:
        save(served.trace, path, force=True)
        served.path.unlink()
    return served


def _target(output: PathLike | None, force: bool) -> Path | None:
    if output is None:
        return None
    path = output_path(output, "replay.h5", force=force).absolute()
    # The recorder goes on without its file, as it must in production. A replay without one is lost time.
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=path.parent):
        return path


def announce(prepared: Prepared, verb: str) -> None:
    plan, about = prepared.plan, prepared.workload.describe()
    data = f" on {about['dataset']}" if about.get("dataset") else ""
    size = f"{counted(len(plan.ids), 'client')} for {counted(plan.rounds, 'round')}"
    log.info("%s %s: %s%s, seed %s.", verb, size, about.get("workload"), data, plan.seed)
    log.info("Factors: %s.", ", ".join(plan.factors) or "none (blind)")
    for note in plan.notes:
        log.info("%s", note)


def _log_round(round: Round) -> None:
    _rounds.debug("", extra={"round": round.model_dump()})


@contextmanager
def _within_reach(on_round: OnRound, engine: str) -> Iterator[OnRound]:
    """A SuperLink runs the server in another process, from which only log records come back while it runs."""
    if engine != "superlink" or on_round is None:
        yield on_round
        return

    def divert(record: logging.LogRecord) -> bool:
        on_round(Round(**vars(record)["round"]))
        return False

    _rounds.addFilter(divert)
    try:
        yield _log_round
    finally:
        _rounds.removeFilter(divert)
