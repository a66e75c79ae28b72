"""`replay` and `deploy`: the same plan and the same app, on a simulation's engine or on a real deployment's."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from flwr.clientapp import ClientApp

from tracekit import validate
from tracekit.errors import TracekitError, public
from tracekit.files import PathLike, output_path
from tracekit.format import as_trace, load, move, save
from tracekit.format.trace import Trace
from tracekit.planning import available_factors
from tracekit.schema import Round, Source
from tracekit.wording import counted
from tracekit_flower import engines
from tracekit_flower.replays.preparation import Prepared, prepare
from tracekit_flower.replays.sandboxed import run_sandboxed
from tracekit_flower.replays.server import OnRound, Served, serve, serve_to
from tracekit_flower.replays.settings import Settings
from tracekit_flower.replays.verification import explain_unverified

log = logging.getLogger("tracekit")
_rounds = logging.getLogger("tracekit.rounds")
_rounds.setLevel(logging.DEBUG)
OnStart = Callable[[Prepared], object] | None
RUNTIMES = ("superlink", "grpc")
_NOT_DEPLOYED = ("app", "engine", "ray_address", "deadline", "timing_from", "exclude", "leave")


@dataclass(frozen=True)
class Output:
    """Where a run's trace is to go. If that name is taken, and not to be `replaced`, the trace gets a numbered one."""

    path: Path
    replaced: bool = False

    @classmethod
    def checked(cls, path: PathLike, force: bool, trace: Trace | PathLike, settings: Settings) -> "Output":
        """Refuses a name that is taken, one of the run's inputs, or a place that cannot be written."""
        target = output_path(path, "replay.h5", force=force, inputs=settings.files_read(trace))
        if target.exists() and _may_be_read(target, settings):
            raise TracekitError(
                f"{path} is not a trace, and may be an input of this command, so it is not replaced. "
                "Choose another name."
            )
        return cls.writable(target, force)

    @classmethod
    def writable(cls, path: Path, replaced: bool = False) -> "Output":
        """The recorder goes on without its file, as it must in production. A replay without one is lost time."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise TracekitError(f"Cannot write {path}: {error.strerror}. Choose another place with -o.") from None
        return cls(path.absolute(), replaced)


def _may_be_read(file: Path, settings: Settings) -> bool:
    """An app may read any file at all, and the built-in workload any in its folder of data."""
    in_data = settings.data and file.resolve().is_relative_to(Path(settings.data).expanduser().resolve())
    return bool((settings.app or in_data) and file.stat().st_size and validate(file))


@public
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
        Only return the planned clients and rounds. With an `app`, also log whether it will follow each factor.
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
    options = Settings.of("replay", settings)
    target = None if output is None else Output.checked(output, force, trace, options)
    served = run_replay(as_trace(trace), options, target, dry_run=dry_run, on_start=on_start, on_round=on_round)
    _warn_of(() if dry_run else served.differences)
    for forecast in served.forecasts or ():
        log.log(logging.WARNING if forecast.advice else logging.INFO, "%s", forecast)
    return served.trace


def run_replay(
    trace: Trace,
    settings: Settings,
    output: Output | None,
    *,
    dry_run: bool = False,
    on_start: OnStart = None,
    on_round: OnRound = None,
) -> Served:
    """`replay`, which also tells where its trace went."""
    if settings.engine not in ("local", "flower"):
        raise TracekitError(f"--engine is local or flower, not {settings.engine!r}.")
    prepared = prepare(trace, settings, dry_run=dry_run)
    announce(prepared, "Planned" if dry_run else "Replaying")
    if dry_run:
        planned = prepared.plan.to_trace()
        path = save(planned, output.path, output.replaced, numbered=not output.replaced) if output else None
        forecasts = prepared.app.forecasts(prepared.plan) if prepared.app else None
        return Served(planned, path, None, None, tuple(prepared.differences.before(prepared.plan)), forecasts)
    address = settings.ray_address
    engine = "flower" if address else settings.engine
    served = execute(prepared, engine, output, ray_address=address, on_start=on_start, on_round=on_round)
    explain_unverified(prepared.plan, prepared.workload, served.trace.run.unverified_factors)
    return served


@public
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
    options = Settings.of("deploy", settings, without=_NOT_DEPLOYED)
    target = None if output is None else Output.checked(output, force, trace, options)
    served = run_deployment(as_trace(trace), options, target, runtime, on_start=on_start, on_round=on_round)
    _warn_of(served.differences)
    return served.trace


def run_deployment(
    trace: Trace,
    settings: Settings,
    output: Output | None,
    runtime: str,
    *,
    on_start: OnStart = None,
    on_round: OnRound = None,
) -> Served:
    """`deploy`, which also tells where its trace went."""
    if runtime not in RUNTIMES:
        raise TracekitError(f"--runtime is {' or '.join(RUNTIMES)}, not {runtime!r}.")
    # A deployment has a real clock.
    exclude = "timing" if "timing" in available_factors(trace) else None
    prepared = prepare(trace, replace(settings, exclude=exclude))
    announce(prepared, "Deploying")
    return execute(replace(prepared, workers=None), runtime, output, on_start=on_start, on_round=on_round)


def execute(
    prepared: Prepared,
    engine: str,
    output: Output | None = None,
    *,
    ray_address: str | None = None,
    on_start: OnStart = None,
    on_round: OnRound = None,
) -> Served:
    """Run a prepared plan on one of the engines. What is at the output's path is replaced only by a finished run."""
    if on_start:
        on_start(prepared)
    path = output.path if output else None
    client = prepared.workload.client(prepared.plan)
    run = partial(_on_engine, prepared, client, engine, ray_address)
    try:
        if prepared.app:
            served = run_sandboxed(prepared.app.sandbox(), partial(run, serve_to), path, on_round)
        else:
            served = run(serve, path, on_round)
        path = served.path
        if served.stopped_by:
            _say_what_is_kept(served.path)
            raise prepared.app.with_causes(served.stopped_by, prepared.plan) if prepared.app else served.stopped_by
        if output and path and path != output.path and output.replaced:
            move(path, output.path)
            path = output.path
        return replace(served, path=path, differences=tuple(prepared.differences.after(prepared.plan, served.trace)))
    finally:
        if prepared.app:
            prepared.app.collect(Path(f"{(path or Path('replay')).with_suffix('')}-files").absolute())


def _on_engine(
    prepared: Prepared,
    client: Callable[[], ClientApp],
    engine: str,
    ray_address: str | None,
    server: Callable[..., Any],
    destination: object,
    on_round: OnRound,
) -> Any:
    """Call `server` on an engine: `serve` with a path as its `destination`, or `serve_to` with what takes records."""
    source: Source = "deployment" if engine in RUNTIMES else "replay"
    with _within_reach(on_round, engine) as callback:
        return engines.run(
            engine,
            partial(server, prepared, source, destination, callback),
            client,
            len(prepared.plan.ids),
            workers=prepared.workers,
            ray_address=ray_address,
            ship=prepared.app.ship if prepared.app else (),
        )


def _say_what_is_kept(path: Path | None) -> None:
    """The rounds are counted in the file, since a full disk holds fewer than were run."""
    if path and path.exists():
        rounds = sum(number > 0 for number in load(path).round_table.numbers("round").values)
        log.warning("Stopped. The trace so far, with %s, is in %s.", counted(rounds, "round"), path)


def announce(prepared: Prepared, verb: str) -> None:
    plan, about = prepared.plan, prepared.workload.describe()
    data = f" on {about['dataset']}" if about.get("dataset") else ""
    size = f"{counted(len(plan.ids), 'client')} for {counted(plan.rounds, 'round')}"
    strategy = f" with {name}" if (name := prepared.differences.expected.strategy) else ""
    log.info("%s %s: %s%s%s, seed %s.", verb, size, about.get("workload"), data, strategy, plan.seed)
    log.info("Factors: %s.", ", ".join(plan.factors) or "none (blind)")
    for note in plan.notes:
        log.info("%s", note)
    _warn_of(prepared.differences.before(plan))


def _warn_of(differences: Sequence[str]) -> None:
    for sentence in differences:
        log.warning("%s", sentence)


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
