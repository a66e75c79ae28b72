"""Counting the passes that an app makes in three short turns, each with another value in its epochs keys."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from tracekit.planning import Plan
from tracekit.planning.assignments import Assignment
from tracekit.planning.factors import EPOCHS
from tracekit_flower.confinement.mirror import Mirror
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.confinement.sandbox import Sandbox
from tracekit_flower.recorder.client.pytorch.hooks import watching
from tracekit_flower.recorder.client.pytorch.inference import infer_training
from tracekit_flower.recorder.client.pytorch.loop import Loop
from tracekit_flower.replays.app.client import AppClientMaker
from tracekit_flower.replays.app.epochs import CountedPasses
from tracekit_flower.replays.app.rehearsal import FunctionApp, Stopped
from tracekit_flower.replays.app.trial.client import no_lasting_writes
from tracekit_flower.replays.app.trial.verdicts import cut_down, extremes
from tracekit_flower.replays.workload import add_assignment

_MOST_STEPS = 500


def count_passes(plan: Plan, maker: AppClientMaker) -> list[CountedPasses]:
    """What the app does in the turns. `maker` has a mirror in which the replay will not run."""
    assignments, allowed = _short_turns(plan), maker.mirror.allowed
    if not assignments:
        return []
    with ExitStack() as stack:
        if allowed:  # These turns run to their end, and must leave nothing where the replay would find it.
            mirror = Mirror(maker.mirror.app)
            stack.callback(mirror.remove)
            maker = replace(maker, rules=Rules(mirror), mirror=mirror)
        sandbox = stack.enter_context(closing(Sandbox(maker.rules, maker.project.slow_imports)))
        return sandbox.call(partial(_take, maker, assignments, allowed))


def _short_turns(plan: Plan) -> list[Assignment]:
    """They differ in client, seed, epochs and batches, so that a loop that depends on any of those shows it."""
    turns = extremes(plan, [EPOCHS])
    if not turns:
        return []
    return [
        replace(cut_down(turn, turn, batches), round=epochs, values={**turn.values, EPOCHS.field: epochs}, steps=None)
        for turn, epochs, batches in ((turns[0], 1, 2), (turns[-1], 7, 3), (turns[0], 4, 3))
    ]


def _take(maker: AppClientMaker, assignments: Sequence[Assignment], allowed: Sequence[Path]) -> list[CountedPasses]:
    """The loop is watched from here, since an app that fails after its training makes no report."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    assert maker.data.training
    counted, loop = [], Loop("train")

    def watched(app: ClientApp, message: Message, context: Context) -> Message:
        with watching(loop):
            reply: Message = app(message, context)
        return reply

    def limit(*_: object) -> None:
        if loop.steps >= _MOST_STEPS:
            raise Stopped

    with no_lasting_writes(maker.mirror.folder, allowed), register_optimizer_step_pre_hook(limit):
        client = replace(maker, wrap=lambda app: FunctionApp(partial(watched, app)))()
        for assignment in assignments:
            loop = Loop("train")
            message, context = maker.data.training.unpack()
            add_assignment(message, assignment)
            with suppress(Stopped):
                failed = client(message, context).has_error()
            if loop.steps >= _MOST_STEPS:
                return [CountedPasses(assignment.epochs, None, len(loop.passes), False)]
            seen = infer_training(loop, None, {})
            epochs = None if "epochs" in seen.partial else seen.values.get("epochs")
            passes = sum(one.steps > 0 for one in loop.passes)
            counted.append(CountedPasses(assignment.epochs, epochs, passes, failed))
    return counted
