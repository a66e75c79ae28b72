"""`gradients`: federated against centralized gradient variance, at the weights that a replay reaches."""

from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord

from tracekit.errors import TracekitError, check_keywords, public
from tracekit.files import PathLike
from tracekit.format import as_trace
from tracekit.format.trace import Trace
from tracekit.planning.assignments import SamplePool
from tracekit_flower.replays.builtin import BuiltinWorkload, from_record
from tracekit_flower.replays.preparation import prepare
from tracekit_flower.replays.run import OnRound, OnStart, announce, execute
from tracekit_flower.replays.settings import Settings
from tracekit_torch import load_data
from tracekit_torch.workload.variance import Variances, variances

MOST_CLIENTS = 5000  # Each has a gradient in memory, and a product with every other.


@public
def gradients(
    trace: Trace | PathLike, *, on_start: OnStart = None, on_round: OnRound = None, **settings: Any
) -> Variances:
    """Replay `trace` with the built-in workload, then measure the variances over every sample that a client holds.

    The keywords are those of `replay`. With `rounds=0` the gradients are those of the initial model.
    """
    check_keywords("gradients", settings, [*vars(Settings()), "on_start", "on_round"])
    if settings.get("app"):
        raise TracekitError("Gradients are measured with the built-in workload, so there can be no app.")
    prepared = prepare(as_trace(trace), Settings(**settings))
    plan, setup = prepared.plan, cast(BuiltinWorkload, prepared.workload).setup
    if len(plan.ids) > MOST_CLIENTS:
        raise TracekitError(f"Gradients take at most {MOST_CLIENTS:,} clients. Draw a smaller fleet with --clients.")
    data, last = load_data(setup), max(plan.rounds, 1)
    pool = SamplePool(data.train_targets, data.classes, plan.seed, data.train.endless)
    holdings = [pool.indices(plan.assignment(client, last).train) for client in range(len(plan.ids))]
    if not any(map(len, holdings)):
        raise TracekitError("No client holds a sample, so there is no gradient to measure.")
    announce(prepared, "Replaying")
    weights = from_record(cast(ArrayRecord, execute(prepared, "local", on_start=on_start, on_round=on_round).result))
    if not all(np.isfinite(values).all() for values in weights.values()):
        raise TracekitError("Training diverged, so the gradients are not numbers. Try fewer --rounds.")
    from tracekit_torch.workload.modules import sample_gradients

    picked = np.mean([sum(turn.status == "ok" for turn in plan.turns(round)) for round in range(1, last + 1)])
    return variances(sample_gradients(setup, weights), holdings, max(round(picked), 1), plan.seed)
