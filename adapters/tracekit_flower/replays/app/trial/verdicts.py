"""Judging a trial's turns, factor by factor, with the verification of a replay."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tracekit.errors import ReplayError
from tracekit.format.columns import Ints
from tracekit.planning import Plan
from tracekit.planning.assignments import Assignment
from tracekit.planning.factors import Scalar
from tracekit.planning.participation import OK, Picks
from tracekit.planning.steps import capped_work
from tracekit.schema import ClientRound, Phase, Profile, Round
from tracekit_flower.recorder.profiles import read_profile
from tracekit_flower.recorder.server.messages import Report
from tracekit_flower.replays.app.trial.client import Lookups
from tracekit_flower.replays.forecasts import Result
from tracekit_flower.replays.verification import Verification
from tracekit_flower.replays.workload import Workload


@dataclass(frozen=True)
class TrialTurn:
    """What came of one assignment."""

    assignment: Assignment
    reports: dict[Phase, Report | None]
    weight: float | None
    lookups: Lookups
    failure: str | None = None

    def profile(self) -> Profile:
        """What was seen of the client's training."""
        report = self.reports.get("train")
        return read_profile(report.profile if report else {})

    def found(self, scalar: Scalar) -> Any:
        """The value that the client trained with, or None if it was not seen."""
        return getattr(self.profile(), scalar.field)


class Verdict(NamedTuple):
    result: Result
    seen: str = ""
    """What speaks against the factor, as a sentence."""
    topic: str | None = None
    """What to ask `Workload.advice` for."""


def with_picks(plan: Plan, clients: Ints) -> Plan:
    """`plan` with these `clients` in every round."""
    picks = Picks(np.ones_like(clients), clients, np.full(len(clients), OK), clients)
    everyone = np.arange(len(plan.ids))
    schedule = replace(plan.schedule, recorded={"train": picks}, listed=np.array([1]), sources=everyone, imposed=True)
    return replace(plan, schedule=schedule, clock=plan.clock and replace(plan.clock, deadline=None))


def judge(factor: str, turns: Sequence[TrialTurn], plan: Plan, workload: Workload) -> Verdict:
    """What a replay would make of a round of these turns, if `factor` were its only one."""
    alone = replace(
        with_picks(plan, np.sort([turn.assignment.index for turn in turns])),
        factors=(factor,),
        insisted=(),
        units={scalar: unit for scalar, unit in plan.units.items() if scalar.name == factor},
    )
    alone = replace(alone, clock=alone.clock if factor == "timing" else None)
    asked = _Topics(workload)
    verification = _QuietVerification(alone, asked, plain_loop=False)
    asked.topics.clear()
    for turn in turns:
        for phase, report in turn.reports.items():
            verification.compare(turn.assignment, phase, report)
    with suppress(ReplayError):
        verification.close(_round_of(turns, alone))
    if verification.failures:
        seen = verification.failures[0].replace("and the plan has", "and was to have")
        return Verdict("does not follow", f"In a trial turn, {seen}.", [*asked.topics, factor][0])
    if factor in verification.run_fields()["factors"]:
        return Verdict("follows")
    return Verdict("cannot be observed", topic=factor)


def _round_of(turns: Sequence[TrialTurn], plan: Plan) -> Round:
    """The round as a replay would store it, with the simulated times of the assigned work."""
    entries = [ClientRound(id=turn.assignment.id, weight=turn.weight) for turn in turns]
    if plan.clock is None:
        return Round(round=1, clients=entries)
    assumed = {scalar.field: scalar.default for scalar in plan.unrecorded}
    assignments = [turn.assignment for turn in turns]
    work = np.array(
        [capped_work({**each.values, **assumed}, each.samples("train"), each.steps) for each in assignments]
    )
    clients = np.array([each.index for each in assignments])
    seconds = plan.clock.turns(1, "train", clients, np.full(len(turns), OK), work)[1].tolist()
    timed = [entry.model_copy(update={"simulated_seconds": time}) for entry, time in zip(entries, seconds, strict=True)]
    return Round(round=1, clients=timed, simulated_seconds=plan.clock.server_seconds(1) + max(seconds))


class _QuietVerification(Verification):
    """Keeps what it has seen against a factor, and tells the user nothing."""

    failures: tuple[str, ...] = ()

    def note(self, topic: str, text: str) -> None:
        pass

    def _failed(self, factors: Sequence[str], round: int, seen: str) -> str:
        self.failures += (seen,)
        return super()._failed(factors, round, seen)


class _Topics:
    """A workload that keeps the topics on which its advice is asked for."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.topics: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._workload, name)

    def advice(self, factor: str) -> str:
        self.topics.append(factor)
        return self._workload.advice(factor)
