"""The assignments of a trial: a few of the plan's, cut down to a few batches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tracekit.planning import Plan
from tracekit.planning.assignments import Assignment, Share
from tracekit.planning.factors import BATCH_SIZE, EPOCHS, Scalar
from tracekit.planning.participation import NEVER
from tracekit.planning.rounding import row_sums
from tracekit.schema import Phase
from tracekit_flower.replays.app.samples import SampleSet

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
