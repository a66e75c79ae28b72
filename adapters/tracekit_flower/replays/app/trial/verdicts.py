"""A trial's turns: cutting a few of the plan's down to a few batches, and judging them as a replay would."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tracekit.errors import ReplayError
from tracekit.format.columns import Ints
from tracekit.planning import Plan
from tracekit.planning.assignments import Assignment, Share
from tracekit.planning.factors import BATCH_SIZE, EPOCHS, Scalar
from tracekit.planning.participation import NEVER, OK, Picks
from tracekit.planning.rounding import row_sums
from tracekit.planning.steps import capped_work
from tracekit.schema import ClientRound, Phase, Profile, Round
from tracekit_flower.recorder.profiles import read_profile
from tracekit_flower.recorder.server.messages import Report
from tracekit_flower.replays.app.samples import SampleSet
from tracekit_flower.replays.app.trial.client import Lookups
from tracekit_flower.replays.verification import Verification
from tracekit_flower.replays.workload import Result, Workload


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


_MOST_EPOCHS, _MOST_STEPS, _MOST_EVALUATED = 20, 40, 64
_SMALL_SIZES = (4, 6, 10)


def extremes(plan: Plan, scalars: Sequence[Scalar]) -> list[Assignment]:
    """The first turns of the clients with the lowest and the highest value of each of `scalars`, as round 1."""
    rounds = plan.schedule.first_rounds(plan.rounds)
    clients = np.flatnonzero(rounds != NEVER)
    rows = plan.roster.rows(clients, rounds[clients])
    works = (row_sums(plan.train.counts)[rows] > 0) & (plan.values[EPOCHS][rows] > 0)
    clients, rows = clients[works], rows[works]
    if not len(clients):
        return []
    differing = [values for values in (plan.values[scalar][rows] for scalar in scalars) if np.ptp(values)]
    places = [place for values in differing for place in (values.argmin(), values.argmax())] or [0, -1]
    chosen = dict.fromkeys(clients[places].tolist())
    return [replace(plan.assignment(client, int(rounds[client])), round=1) for client in chosen]


def with_trial_values(turns: Sequence[Assignment], own: Mapping[Scalar, int | None]) -> list[Assignment]:
    """`turns` with small values of the scalars in `own`, which differ from the app's own and from each other.

    The epochs stay near the plan's, so that a limit which the plan would meet shows.
    """
    values = [dict(turn.values) for turn in turns]
    if BATCH_SIZE in own:
        sizes = [size for size in _SMALL_SIZES if size != own[BATCH_SIZE]]
        for each, size in zip(values, sizes, strict=False):
            each[BATCH_SIZE.field] = size
    if EPOCHS in own:
        taken = {own[EPOCHS]}
        for each in values:
            wanted = min(each[EPOCHS.field], _MOST_EPOCHS)
            each[EPOCHS.field] = next(n for n in (*range(wanted, 0, -1), wanted + 1, wanted + 2) if n not in taken)
            taken.add(each[EPOCHS.field])
    caps = [turn.steps and min(turn.steps, _MOST_STEPS) if EPOCHS in own else turn.steps for turn in turns]
    return [replace(turn, values=each, steps=cap) for turn, each, cap in zip(turns, values, caps, strict=True)]


def within(turn: Assignment, sets: Mapping[Phase, SampleSet], names: Mapping[str, str]) -> Assignment:
    """`turn` with the classes of `sets`, for a plan that did not choose its samples. `names` are those of labels."""
    shares: dict[str, Any] = {
        phase: {names[label]: (0, count) for label, count in samples.counts().items() if names[label] in share}
        for phase, samples in sets.items()
        if names and (share := getattr(turn, phase))
    }
    return replace(turn, **{phase: share for phase, share in shares.items() if share})


def cut_down(turn: Assignment, planned: Assignment, batches: int, *, all_classes: bool = False) -> Assignment:
    """`turn` with about so many `batches`. Its last batch is short, or has one sample, only if the `planned` is so."""
    size, rest = turn.batch_size, planned.samples("train") % planned.batch_size
    rest = rest if size == planned.batch_size else min(rest, 2)
    classes = sum(count > 0 for _, count in turn.train.values())
    if all_classes:
        batches = max(batches, -(-2 * classes // size))
    volume = batches * size + rest
    if volume > turn.samples("train") and size == planned.batch_size:
        volume = turn.samples("train")
    evaluated = min(turn.samples("evaluate"), max(_MOST_EVALUATED, len(turn.evaluate) * all_classes))
    if turn.batches and (volume, size) != (planned.samples("train"), planned.batch_size):
        volume, turn = batches * size, replace(turn, batches=batches)
    return replace(turn, train=_resized(turn.train, volume), evaluate=_resized(turn.evaluate, evaluated))


def _resized(share: Share, size: int) -> Share:
    """`size` samples, dealt evenly over the classes that `share` has, as far as they go."""
    names = [name for name, (_, count) in share.items() if count]
    there = np.array([share[name][1] for name in names], np.int64)
    if size > there.sum():
        there *= -(-size // there.sum())
    counts = np.zeros_like(there)
    while missing := size - counts.sum():
        unfilled = np.flatnonzero(counts < there)[:missing]
        counts[unfilled] += np.minimum((there - counts)[unfilled], missing // len(unfilled))
    return {name: (share[name][0], count) for name, count in zip(names, counts.tolist(), strict=True) if count}
