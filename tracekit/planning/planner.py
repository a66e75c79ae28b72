"""`plan`: which factors a trace has, and those that are on put together."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tracekit.errors import TracekitError, public
from tracekit.files import PathLike
from tracekit.format import as_trace, fingerprint
from tracekit.format.columns import Ints, Text
from tracekit.format.trace import Trace
from tracekit.planning import limits, scalars
from tracekit.planning.app_data import AppFit, AppSamples
from tracekit.planning.factors import (
    BATCH_SIZE,
    EPOCHS,
    FACTORS,
    SCALARS,
    Names,
    Scalar,
    choose_factors,
    named_to_leave,
    training_work,
)
from tracekit.planning.fleet import Fleet, knows, read_fleet, resample
from tracekit.planning.labels import Classes, LabelMap, check_classes, find_supply
from tracekit.planning.mixes import evaluation_counts, lay_out, training_mixes
from tracekit.planning.multiples import without_schedule
from tracekit.planning.optimization import Optimization
from tracekit.planning.participation import PHASES, default_rounds, make_schedule, read_picks, trained_in_round_0
from tracekit.planning.plans import Plan
from tracekit.planning.rounding import Floats, row_sums
from tracekit.planning.steps import plan_caps, recorded_batches, with_steps
from tracekit.planning.timing import Clock, evaluation_work, read_speeds, server_times
from tracekit.wording import counted


@public
def plan(
    trace: Trace | PathLike,
    *,
    only: Names = None,
    exclude: Names = None,
    leave: Names = None,
    rounds: int | None = None,
    seed: int | None = None,
    fraction: float | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    scale: float = 1.0,
    labels: str | None = None,
    label_map: LabelMap = None,
    clients: int | None = None,
    deadline: float | None = None,
    classes: Classes | None = None,
    timing_from: Trace | PathLike | None = None,
    app_values: Mapping[str, float | None] | None = None,
    app_samples: AppSamples | None = None,
) -> Plan:
    """Decide what each client does in each round of a replay of `trace`.

    Parameters
    ----------
    only, exclude
        Factors, as a sequence or a comma-separated string; also "all" or "none". By default, all that the trace has.
    leave
        Factors to leave to the app. With `app_values`, so are those that neither the trace nor the call has.
    rounds
        By default, up to the trace's last round. Past that, the recorded schedule starts over.
    seed
        Of samples and client sampling. The default is fixed, but never the trace's own.
    fraction, batch_size, epochs
        Fixed values that take the place of the factors participation, batch-size and epochs.
    scale
        Multiplies every client's volume.
    labels
        "exact", or "distinct" for the thesis's Algorithm 1. By default, the best that is known of each client.
    label_map
        Classes for the trace's labels: a mapping, "cat=3,dog=5", or "order".
    clients
        The size of a fleet to draw from the recorded one.
    deadline
        Simulated seconds after which the server stops waiting for a client.
    classes
        The data set's samples by class name, for training and for evaluation. By default it is made to measure.
    timing_from
        Another trace, from whose clients of the same ids the speeds are taken.
    app_values
        For a replay into an app: its own value of each scalar factor, or None if it does not tell.
    app_samples
        For a replay into an app: what its rehearsals showed of its data.

    Examples
    --------
    >>> fleet = Trace([{"id": "a", "label_counts": {"cat": 6}}, {"id": "b", "label_counts": {"dog": 2}}])
    >>> [client.label_counts for client in plan(fleet, only="labels").to_trace().clients]
    [{'cat': 4}, {'dog': 4}]
    """
    limits.check_whole("--rounds", rounds, 0, limits.MAX_ROUNDS)
    limits.check_whole("--seed", seed, 0)
    fixed = _fixed_values(locals())
    limits.check_whole("--clients", clients, most=limits.MAX_CLIENTS)
    limits.check_positive("--fraction", fraction, 1)
    limits.check_positive("--scale", scale)
    limits.check_positive("--deadline", deadline)
    check_classes(classes)
    trace = as_trace(trace)
    timed = trace if timing_from is None else as_trace(timing_from)
    flags = {name: f"--{name}" for name in fixed}
    if fraction is not None:
        flags["participation"] = "--fraction"
    available = _available(trace, timed)
    settled = {**flags, "volume": "--scale"} if scale != 1 else flags
    named = named_to_leave(leave, only, settled)
    lacking = [name for name in FACTORS if app_values is not None and name not in (*available, *settled)]
    left = tuple(name for name in FACTORS if name in (*named, *lacking))
    factors, notes = choose_factors(available, only, exclude, flags)
    factors = tuple(name for name in factors if name not in left)
    if named:
        notes.append(f"Left to the app: {', '.join(named)}.")
    if "participation" in lacking and "participation" not in named:
        notes.append("The trace does not say who trained when, so the app picks its clients.")
    _require("timing", factors, {"--deadline": deadline, "timing_from": timing_from})
    mode = _label_mode(trace, factors, labels)
    seed = default_seed(trace) if seed is None else int(seed)

    picks = read_picks(trace)
    fleet = recorded = without_schedule(with_steps(trace, read_fleet(trace), picks["train"]), picks["train"])
    sources: Ints = np.arange(len(trace.ids))
    if clients is not None:
        copied = (recorded.counts.nnz + recorded.eval_counts.nnz + len(recorded.roster.owner)) * clients / len(sources)
        _check_label_counts(copied)
        fleet, sources = resample(recorded, clients, seed)
        notes.append(f"The fleet is {counted(clients, 'whole client')} drawn from the trace's {len(trace.ids):,}.")
    rounds = default_rounds(trace, picks["train"]) if rounds is None else int(rounds)
    schedule = make_schedule(trace, picks, fleet.roster, sources, fraction, seed, on="participation" in factors)
    if "participation" in left:
        schedule = replace(schedule, size=len(sources), imposed=False)
    limits.check_size(
        "The plan would have {} turns", schedule.sizes(rounds)[0], limits.MAX_TURNS, "Lower --rounds or --clients."
    )
    fit = AppFit(app_samples or AppSamples(), fleet, factors, left, seed)
    fleet, mode = fit.fleet, "exact" if "labels" in fit.taken else mode
    if clients is None and not knows(trace, "volume", "label_counts"):  # The app's were the same in the recording.
        recorded = fleet
    supply, mapped = find_supply(fleet, classes, label_map)
    notes += mapped + schedule.notes(rounds)
    if "participation" in factors and (early := trained_in_round_0(trace)):
        notes.append(
            f"Round 0 is the evaluation before training, so the {counted(early, 'training turn')} in it cannot be "
            "replayed. If the trace counts its rounds from 0, add 1 to each."
        )

    kept = {each: (app_values or {}).get(each.name) for each in SCALARS if each.name in left and not each.relative}
    planned, said = _scalar_values(fleet, factors, fixed, kept)
    unrecorded = tuple(scalar for scalar in kept if not knows(trace, scalar.field))
    notes += said
    values = fleet.values
    common = scalars.common_volume(fleet, sum(classes[0].values()) if classes else scalars.SAMPLES)
    sizes = scalars.volumes(fleet, values["volume"], common, scale, on=fit.has_volumes)
    unknown = np.isnan(values["volume"])
    if "volume" in factors or (unknown.all() and "volume" not in left):
        notes += scalars.unknown_note(fleet, unknown, "volumes", f"{max(common * scale, common > 0):,.0f} samples")

    sizes, planned[BATCH_SIZE] = fit.without_batches_of_one(sizes, planned[BATCH_SIZE], fixed)

    # A client without a mix of its own gets the pooled one, which has every label.
    own = np.fmax(np.diff(fleet.counts.indptr), values["distinct_labels"]) * (mode is not None)
    widths = np.where((own > 0) & (values["suppressed"] == 0), own, len(supply.classes))
    _check_label_counts(np.minimum(widths, sizes).sum())
    mixes, mixed = training_mixes(fleet, sizes, supply, mode, seed)
    train = mixes.counts(sizes, fleet.roster.owner, seed)
    evaluate = evaluation_counts(
        fleet, mixes, train, supply, scale, seed, volume=fit.has_volumes, exact=mode == "exact"
    )
    train = fit.within_sites(train, supply.classes, "train", exact=mode == "exact")
    evaluate = fit.within_sites(evaluate, supply.classes, "evaluate", exact=False)
    notes += fit.notes + ([] if "labels" in left else mixed)

    # Samples are dealt in the order in which clients first train. A run's trace knows nothing of those that never did,
    # and its seed could not reproduce it if they came before the others.
    first_rounds = schedule.first_rounds(rounds)
    places = np.argsort(np.argsort(first_rounds[schedule.by_id], kind="stable"))[fleet.roster.owner]
    shares = lay_out(train, places)
    own_batches = BATCH_SIZE.name in factors or BATCH_SIZE.name not in (*available, *fixed, *named)
    caps = None
    if EPOCHS.name not in (*fixed, *left):
        caps = plan_caps(trace, recorded, picks["train"], fleet, sources, on=EPOCHS.name in factors)
    if caps:
        notes.append("Clients took a number of steps and not of epochs, so the plan gives them steps too.")
    result = Plan(
        factors=factors,
        seed=seed,
        rounds=rounds,
        notes=(*notes, *([] if fit.keeps_partitions else supply.reuse_note(shares.totals))),
        parent=fingerprint(trace),
        roster=fleet.roster,
        supply=supply,
        values=planned | {scalar: np.full(len(sizes), own) for scalar, own in kept.items() if own},
        optimization=Optimization.of(fleet, with_accumulation=own_batches),
        train=shares,
        evaluate=lay_out(evaluate, places),
        evaluation_recorded=knows(trace, "eval_volume", "eval_label_counts"),
        schedule=schedule,
        clock=None,
        caps=caps,
        batches=recorded_batches(fleet, planned[BATCH_SIZE], sizes),
        insisted=(*fixed, "volume") if scale != 1 else tuple(fixed),
        left=left,
        kept=kept,
        unrecorded=unrecorded,
        units={scalar: scalars.common_value(scalar, fleet) for scalar in planned if scalar.relative},
    )
    if "timing" not in factors:
        return result
    if timed is not trace:
        picks = read_picks(timed)
        recorded = with_steps(timed, read_fleet(timed), picks["train"])
        sources = Text.of(trace.ids).positions_in(timed.ids)[sources]
    speeds = read_speeds(timed, recorded, picks, common)
    # Evaluation that the plan leaves to the app still takes time, which then counts as the server's.
    phases = [speeds[phase] for phase in PHASES if phase == "train" or phase in schedule.recorded]
    # What the trace lacks and the app keeps was the same in the recording, whose speeds rest on the defaults.
    timed_values = {**result.values, **{scalar: planned[scalar] for scalar in unrecorded}}
    clock = Clock(
        speeds,
        *server_times(timed, phases, failures=bool(schedule.recorded) and deadline is None),
        roster=fleet.roster,
        sources=sources,
        work={
            "train": training_work({scalar.field: each for scalar, each in timed_values.items()}, sizes),
            "evaluate": evaluation_work(recorded, row_sums(evaluate)),
        },
        scales_evaluation=recorded.mean(recorded.values["eval_volume"]) is not None,
        first_rounds=first_rounds,
        own_rounds=timed is trace,
        deadline=deadline,
    )
    return replace(result, clock=clock, notes=(*result.notes, *clock.notes()))


def default_seed(trace: Trace) -> int:
    """A fixed seed that is not the trace's own, with which a fidelity figure would be a tautology."""
    return int(trace.run.seed == 0)


def _check_label_counts(amount: float) -> None:
    what = "The plan's clients would have {} label counts in all"
    limits.check_size(what, amount, limits.MAX_LABEL_COUNTS, "Draw a smaller fleet with --clients.")


def available_factors(trace: Trace) -> tuple[str, ...]:
    """The factors that `trace` knows for at least one client."""
    rows, rounds = trace.client_round_table, trace.round_table
    training = rows.text("phase").equals("train") & (rounds.numbers("round").values[rounds.lists("clients").owners] > 0)
    timed = rows.columns["seconds"].mask | rows.columns["round_trip_seconds"].mask
    timed = (timed | rows.columns["simulated_seconds"].mask) & rows.text("status").equals("ok")
    has = {
        **{scalar.name: _has(trace, scalar) for scalar in SCALARS},
        "volume": knows(trace, "volume", "label_counts"),
        "labels": knows(trace, "label_counts", "distinct_labels"),
        "participation": training.any(),
        "timing": (training & timed).any(),
    }
    return tuple(factor for factor in FACTORS if has[factor])


def _has(trace: Trace, scalar: Scalar) -> bool:
    if not scalar.relative or not knows(trace, scalar.field):
        return knows(trace, scalar.field)
    return scalars.clients_differ(scalar, without_schedule(read_fleet(trace), read_picks(trace)["train"]))


def _available(trace: Trace, timed: Trace) -> list[str]:
    """The factors of `trace` when its speeds are taken from `timed`."""
    available = set(available_factors(trace))
    if timed is not trace:
        if "timing" not in available_factors(timed):
            raise TracekitError("The trace given as timing_from has no clients' training times.")
        if set(trace.ids).isdisjoint(timed.ids):
            raise TracekitError("The trace given as timing_from has none of this trace's client ids.")
        available.add("timing")
    return [factor for factor in FACTORS if factor in available]


def _fixed_values(keywords: Mapping[str, Any]) -> dict[str, int]:
    """The values that a call gives all clients in place of scalar factors, by factor."""
    given = {scalar.name: keywords[scalar.field] for scalar in SCALARS if scalar.has_flags}
    for name, value in given.items():
        limits.check_whole(f"--{name}", value, most=limits.MAX_SAMPLES)
    return {name: value for name, value in given.items() if value is not None}


def _scalar_values(
    fleet: Fleet, factors: Sequence[str], fixed: Mapping[str, int], kept: Collection[Scalar]
) -> tuple[dict[Scalar, Floats], list[str]]:
    """Each row's value of each scalar factor, and notes on those that the trace lacks."""
    values, notes = {}, []
    for scalar in SCALARS:
        is_on = scalar.name in factors
        if scalar.relative and not is_on:
            continue
        common = fixed.get(scalar.name) or scalars.common_value(scalar, fleet)
        values[scalar] = scalars.scalar_values(scalar, fleet, common, on=is_on)
        unknown = np.isnan(fleet.values[scalar.field])
        if scalar in kept and unknown.all():
            notes.append(f"The trace has no {scalar.plural}, so the app keeps its own.")
        elif is_on or (unknown.all() and scalar.name not in fixed):
            notes += scalars.unknown_note(fleet, unknown, scalar.plural, f"{scalar.planned(common):,}")
    return values, notes


def _require(factor: str, factors: Sequence[str], options: dict[str, object]) -> None:
    for flag, value in options.items():
        if value is not None and factor not in factors:
            raise TracekitError(
                f"{flag} needs the factor {factor}, which is turned off or which the trace lacks. "
                f"The factors that are on: {', '.join(factors) or 'none'}."
            )


def _label_mode(trace: Trace, factors: Sequence[str], labels: str | None) -> str | None:
    if labels not in (None, "exact", "distinct"):
        raise TracekitError(f"--labels is exact or distinct, not {labels!r}.")
    _require("labels", factors, {f"--labels {labels}": labels})
    if labels == "exact" and not knows(trace, "label_counts"):
        raise TracekitError("--labels exact needs label counts, but the trace has only numbers of distinct labels.")
    return (labels or "exact") if "labels" in factors else None
