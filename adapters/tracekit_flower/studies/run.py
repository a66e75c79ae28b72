"""`study`: make the runs that are missing, then write what they show."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike as OsPathLike
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tracekit.comparison import comparable
from tracekit.errors import ReplayError, TracekitError, check_keywords, public
from tracekit.files import PathLike
from tracekit.format import as_trace, fingerprint, load
from tracekit.format.trace import Curve, Trace
from tracekit.planning.factors import Names
from tracekit.planning.limits import check_whole
from tracekit.study.analysis import Analysis, analysis_of, choose_metric, curve_rows, outcome, run_rows
from tracekit.study.arms import EVERYTHING, REFERENCE, Arm, parse_variation
from tracekit.study.conclusions import conclusions
from tracekit.study.results import LEAST_PAIRS
from tracekit.wording import counted
from tracekit_flower.config import parse_overrides
from tracekit_flower.engines import usable_cores
from tracekit_flower.replays.settings import Settings
from tracekit_flower.studies.design import (
    Cell,
    Design,
    Pair,
    arms_for_factors,
    arms_for_variation,
    check_variation,
    make_pairs,
)
from tracekit_flower.studies.folder import Folder
from tracekit_flower.studies.scheduler import Progress, Scheduler

log = logging.getLogger("tracekit")
Input = Trace | PathLike
DEFAULT_PAIRS, MOST_SEEDS = 5, 1000


@public
def study(
    traces: Input | Sequence[Input],
    output: PathLike,
    *,
    seeds: int | None = None,
    metric: str | None = None,
    vary: str | None = None,
    arms: Names = None,
    report: bool = True,
    force: bool = False,
    on_progress: Callable[[Progress], object] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Find which factors matter on these fleets or, with `vary`, which setting wins. Returns what `study.json` holds.

    Parameters
    ----------
    output
        The study's folder. Runs that it already has, made with the very same settings, are not made again.
    seeds
        Runs of each arm for each trace. By default, enough for five pairs of a trace and a seed.
    metric
        A curve such as "loss" or "evaluate.accuracy". By default an accuracy, central if there is one.
    vary
        A setting and its values, such as "strategy=fedavg,fedprox:mu=0.01" or "learning-rate=0.01,0.1".
    arms
        The names of the arms to run, if not all.
    report
        Whether to draw `report.html` and the figures.
    force
        Use `output` even if it holds other things.
    **settings
        Those of `replay`. In a study of factors, `batch_size`, `epochs` and `fraction` apply where the factor is off.
    """
    check_keywords("study", settings, [*vars(Settings()), "seeds", "metric", "vary", "arms", "report", "force"])
    given = Settings(**settings)
    check_whole("--seeds", seeds, most=MOST_SEEDS)
    check_whole("--seed", given.seed, 0)
    check_whole("--workers", given.workers)
    variation = None if vary is None else parse_variation(vary)
    if variation and arms is not None:
        raise TracekitError("--arms chooses among the arms of a study of factors. With --vary, each value is an arm.")
    folder = Folder(output, force=force)
    fleets, names = _inputs(traces)
    common = given
    if not given.app and (variation or (metric or "").startswith("evaluate.")):
        common = replace(given, run_config={"fraction-evaluate": 1.0} | parse_overrides(given.run_config))
    every = arms_for_variation(variation, common) if variation else arms_for_factors(fleets, common, arms)
    pairs = make_pairs(fleets, seeds or math.ceil(DEFAULT_PAIRS / len(fleets)), common)
    # The arm with everything goes first: it shows soonest whether the app takes every factor.
    order = every if variation else sorted(every[1:], key=lambda arm: arm.name != EVERYTHING)
    design = Design(fleets, common)
    cells, failures = _cells(design, order, pairs)
    order = [arm for arm in order if arm.name in cells]
    if not all(cell.rounds for cell in cells[order[0].name]):
        raise TracekitError("A study needs at least one round. Raise --rounds.")
    described = [design.described(source, order[0]) for source in range(len(fleets))]
    if variation and not failures:
        check_variation(variation, cells, described[0])
    _announce(described, len(order), len(pairs))

    with folder.claimed():
        sources = [folder.keep(fleet, name) for fleet, name in zip(fleets, names, strict=True)]
        cores = given.workers or usable_cores()
        # Flower's runtime takes a whole machine or cluster for one run.
        at_once = cores if given.engine == "local" and not given.ray_address else 1
        runs = Scheduler(folder, [sources[pair.source] for pair in pairs], cores, at_once, on_progress)
        runs.add(cells)
        first = load(runs.first() or _give_up(runs.failures)).curves
        metric = choose_metric(metric, first, set.intersection(*(set(fleet.curves) for fleet in fleets)))
        reason = "the settings are compared with each other" if variation else None
        for fleet, about in zip(fleets, described, strict=True):
            reason = reason or _why_no_reference(fleet, about, given, metric, first[metric])
        if reason and not variation:
            log.info("The reference is a replay with every factor and a seed of its own, since %s.", reason)
            runs.add({REFERENCE: [design.cell(every[0], pair, own_seed=True) for pair in pairs]})
        outcomes = {
            arm: [
                outcome(load(path), path.relative_to(folder.path).as_posix(), sources[pair.source], metric)
                for pair, path in zip(pairs, paths, strict=True)
            ]
            for arm, paths in runs.finish().items()
        }
        if not reason:
            recorded = [outcome(fleet, source, source, metric) for fleet, source in zip(fleets, sources, strict=True)]
            outcomes[REFERENCE] = [recorded[pair.source] for pair in pairs]
            every[0] = Arm(REFERENCE, "Recorded run")
        failures |= runs.failures
        if not variation and (REFERENCE in failures or len(outcomes) == 1):
            _give_up({REFERENCE: failures[REFERENCE]} if REFERENCE in failures else failures)
        if not outcomes:
            _give_up(failures)
        return _publish(analysis_of(metric, every, outcomes, reason, variation, failures), folder, report=report)


def _cells(design: Design, arms: Sequence[Arm], pairs: Sequence[Pair]) -> tuple[dict[str, list[Cell]], dict[str, str]]:
    """Each arm's runs, and the causes of those arms with whose settings the app fails even in a rehearsal."""
    cells, failures = {}, {}
    for arm in arms:
        try:
            cells[arm.name] = [design.cell(arm, pair) for pair in pairs]
        except ReplayError as error:
            if "run_config" not in arm.changes:  # Then the others would fail alike.
                raise
            failures[arm.name] = str(error)
    if not cells:
        _give_up(failures)
    for name, cause in failures.items():
        log.warning("The arm %s failed: %s", name, cause)
    return cells, failures


def _give_up(failures: Mapping[str, str]) -> NoReturn:
    arm, cause = next(iter(failures.items()))
    raise ReplayError(f"The study has nothing to compare. In the arm {arm}: {cause}")


def _inputs(traces: Input | Sequence[Input]) -> tuple[list[Trace], list[str]]:
    given = [traces] if isinstance(traces, Trace | str | OsPathLike) else traces
    fleets = list(map(as_trace, given))
    names = ["trace" if isinstance(trace, Trace) else Path(trace).stem for trace in given]
    if not fleets:
        raise TracekitError("There is nothing to study. Name at least one trace.")
    marks = list(map(fingerprint, fleets))
    if len(set(marks)) < len(marks):
        twins = " and ".join(name for name, mark in zip(names, marks, strict=True) if marks.count(mark) > 1)
        raise TracekitError(f"The traces {twins} are the same. Name it once, and pass --seeds for more runs.")
    return fleets, names


def _announce(described: Sequence[dict[str, Any]], arms: int, pairs: int) -> None:
    kinds = {" on ".join(filter(None, (about.get("workload"), about.get("dataset")))) for about in described}
    if len(kinds) > 1:
        raise TracekitError(
            f"The traces would be replayed differently ({' and '.join(sorted(kinds))}), so their curves cannot be "
            "averaged. Choose one --model and --data for all."
        )
    log.info("Studying %s: %s, with %s each.", kinds.pop(), counted(arms, "arm"), counted(pairs, "run"))
    if pairs < LEAST_PAIRS:
        log.warning("With fewer than %s runs an arm, nothing can be told from noise. Raise --seeds.", LEAST_PAIRS)


def _why_no_reference(
    trace: Trace, described: Mapping[str, Any], settings: Settings, metric: str, replayed: Curve
) -> str | None:
    """Why replays of this workload, with a curve like `replayed`, cannot be measured against the recorded run."""
    if metric not in trace.curves:
        return f"the trace has no curve of {metric}"
    rounds, values = trace.curves[metric]
    if not (np.isin(rounds, replayed.rounds) & (rounds > 0) & np.isfinite(values)).any():
        return f"the trace has no value of {metric} in the rounds that were replayed"
    if reason := comparable(trace, Trace([], run={name: described.get(name) for name in ("workload", "dataset")})):
        return reason
    recorded = trace.run.config
    changed = {
        "--scale": settings.scale != 1,
        "--clients": settings.clients,
        "--deadline": settings.deadline,
        "--strategy": settings.strategy and described.get("config", {}).get("strategy", "") != recorded.get("strategy"),
        "--run-config": any(recorded.get(key) != value for key, value in parse_overrides(settings.run_config).items()),
        "--node-config": settings.node_config,
    }
    if flags := [flag for flag, given in changed.items() if given]:
        return f"with {' and '.join(flags)}, the replays are not of the run that was recorded"
    return None


def _publish(analysis: Analysis, folder: Folder, *, report: bool) -> dict[str, Any]:
    document = analysis.to_dict(conclusions(analysis))
    folder.publish(document, {"runs.csv": run_rows(analysis), "curves.csv": curve_rows(analysis)})
    if report:
        from tracekit import reports

        log.info("Drawing the report.")
        reports.report([folder.path], folder.path / "report.html", figures=folder.path / "figures", force=True)
    return document
