"""The server's side of a replay: the workload's ServerApp behind the grids that steer, record and check it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flwr.serverapp import Grid

from tracekit.errors import TracekitError
from tracekit.format.trace import Trace
from tracekit.planning import Plan
from tracekit.planning.plans import PHASES
from tracekit.schema import Round, Run, Source
from tracekit_flower.recorder.server.recorder import Recorder
from tracekit_flower.recorder.server.rounds import Emit, Fields
from tracekit_flower.recorder.sink import Sink
from tracekit_flower.replays.builtin import BuiltinWorkload
from tracekit_flower.replays.grids import DeliveryGrid, Participation, ParticipationGrid
from tracekit_flower.replays.preparation import Prepared
from tracekit_flower.replays.sampling import planned_sampling
from tracekit_flower.replays.verification import Verification, as_planned
from tracekit_flower.replays.workload import Forecast

log = logging.getLogger("tracekit")
OnRound = Callable[[Round], object] | None


@dataclass(frozen=True)
class Served:
    """How a run ended. It is a value, so that the partial trace of a failed run comes back from another process too."""

    trace: Trace
    path: Path | None
    result: object
    """What the workload returned: for the built-in one, the final model."""
    stopped_by: BaseException | None
    differences: tuple[str, ...] = ()
    """What differed from the recording, in sentences."""
    forecasts: Sequence[Forecast] | None = None
    """What a dry run has found out about the user's app."""

    @classmethod
    def of(cls, sink: Sink, result: object, stopped_by: BaseException | None) -> "Served":
        return cls(sink.trace, sink.path, result, stopped_by or sink.failure)


def serve(prepared: Prepared, source: Source, path: Path | None, on_round: OnRound, grid: Grid) -> Served:
    """Run the workload's server, and keep its trace at `path`."""
    sink = Sink(path)
    return Served.of(sink, *serve_to(prepared, source, sink, on_round, grid))


def serve_to(
    prepared: Prepared, source: Source, emit: Emit, on_round: OnRound, grid: Grid
) -> tuple[object, BaseException | None]:
    """Run the workload's server, and `emit` its records. Return its result, and what stopped it if anything did."""
    plan, workload = prepared.plan, prepared.workload
    verification = Verification(plan, workload, plain_loop=isinstance(workload, BuiltinWorkload))
    last_round = 0

    participation = Participation(plan, grid.get_node_ids(), lambda round: recorder.begin_round(round))

    def store_factors() -> None:
        if source == "replay":
            recorder.update_run(**verification.run_fields())

    def finished(fields: Fields) -> None:
        nonlocal last_round
        round = Round(**fields)
        last_round = round.round
        try:
            participation.check()
            verification.close(round)
        finally:
            store_factors()
        if on_round:
            on_round(round)

    known: Fields = {"source": source, "seed": plan.seed, "model_seed": prepared.model_seed, "parent": plan.parent}
    if source == "replay":
        known |= verification.run_fields()
    recorder = Recorder(
        emit,
        Run(**{**workload.describe(), **known}).model_dump(),
        client_ids=dict(zip(participation.nodes, plan.ids, strict=True)),
        label_names=workload.label_names(plan),
        amend=partial(_on_the_clock, plan),
        on_round=finished,
    )
    result, stopped_by = None, None
    try:
        with recorder, planned_sampling(participation), ExitStack() as ending:
            ending.callback(store_factors)  # A factor that fails in mid-round may have held until then.
            recorded = recorder.grid(DeliveryGrid(grid, participation, verification))
            result = workload.serve(ParticipationGrid(recorded, participation), plan)
            participation.check()
    except (TracekitError, KeyboardInterrupt) as error:
        stopped_by = error
    if not stopped_by and last_round < plan.rounds:
        log.warning("The app ended after round %s of the plan's %s.", last_round, plan.rounds)
    return result, stopped_by


def _on_the_clock(plan: Plan, fields: Fields) -> Fields:
    """A round's `fields` with its simulated times, if the plan has a clock."""
    if plan.clock is None or not 0 < fields["round"] <= plan.rounds:
        return fields
    round = Round(**fields)
    phases = [phase for phase in PHASES if phase == "train" or as_planned(plan, round, phase)]
    seconds = {
        (plan.ids[turn.client], phase): turn.simulated_seconds
        for phase in phases
        for turn in plan.turns(round.round, phase) or ()
    }
    entries = [
        {**entry, "simulated_seconds": seconds.get((entry["id"], entry["phase"]))} for entry in fields["clients"]
    ]
    waits = [[each["simulated_seconds"] or 0 for each in entries if each["phase"] == phase] for phase in phases]
    total = plan.clock.server_seconds(round.round) + sum(max(each, default=0) for each in waits)
    return {**fields, "clients": entries, "simulated_seconds": total}
