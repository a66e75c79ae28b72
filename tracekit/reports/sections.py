"""The sections of a page: about one trace, about several side by side, or about a study."""

import math
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path

import numpy as np

from tracekit.comparison.curves import comparable, compare_curves
from tracekit.format import load
from tracekit.format.trace import Trace
from tracekit.reports.curve_plots import (
    Series,
    curve_plots,
    curves_of,
    interval_figure,
    leading_metrics,
    matrix_figure,
    units_by_series,
)
from tracekit.reports.fleet_plots import distribution_plot, mix_plot, timeline_plot
from tracekit.reports.page import Block, Listing, Note, Plot, Section
from tracekit.statistics.fleet import AMOUNTS, SETTINGS, TITLES, fleet_values
from tracekit.statistics.summary import (
    Summary,
    describe_origins,
    describe_rounds,
    describe_run,
    describe_size,
    summarize,
)
from tracekit.study.arms import REFERENCE
from tracekit.study.results import Best, StudyResults, read_study
from tracekit.units import Unit, measured, points, squared_points
from tracekit.wording import counted, number, rough, shortened

_MOST_FLEETS, _MOST_COMPARED, _LISTED_CLIENTS, _LISTED_CURVES = 8, 20, 25, 200


def trace_sections(traces: Mapping[str, Trace]) -> list[Section]:
    """The page about traces, by name. The first is the reference."""
    summaries = {name: summarize(trace) for name, trace in traces.items()}
    series = [Series(name, [curves_of(trace)]) for name, trace in traces.items()]
    metrics = leading_metrics(series)
    first, reference = next(iter(traces.items()))
    caveats = [
        Note(f"The gap between {first} and {name} is no measure of fidelity: {reason}.", warning=True)
        for name, trace in traces.items()
        if trace.curves and reference.curves and (reason := comparable(reference, trace))
    ]
    plots = curve_plots(series, metrics, gaps=not caveats)
    curves = Section("Curves", [*caveats, *_best_values(summaries, series, metrics), *plots])
    if len(traces) > 1:
        distances = Section("Distances", _distances(traces, metrics[0]) if metrics else [])
        return [curves, distances, *_fleet_sections(traces, details=True)]
    return [
        Section("Run", _run(summaries[first])),
        curves,
        Section("Clients", _fleet(reference, "", details=True)),
        Section("Participation", timeline_plot("timeline", reference)),
    ]


def study_sections(folder: Path) -> list[Section]:
    """The page about a study: the thesis's Table 2 and Figures 1 to 5, and the ranking of the factors."""
    study = read_study(folder)
    recorded = REFERENCE if study.reference.kind == "trace" else None
    series = [
        Series(arm.title, [curves_of(load(folder / run)) for run in arm.runs], arm.panel or "", name != recorded)
        for name, arm in study.arms.items()
    ]
    metrics = list(dict.fromkeys([study.metric, *leading_metrics(series)]))
    # The study's figures are in the unit of the first arm that has the metric.
    units = {name: next((own[0] for own in units_by_series(series, name) if own), None) for name in metrics}
    traces = {name: load(folder / name) for name in study.traces}
    fleets = [fleet_values(trace).exact() for trace in traces.values()]
    distributions = distribution_plot("settings", fleets, SETTINGS) + distribution_plot("holdings", fleets, AMOUNTS)
    return [
        Section("Findings", _findings(study, units[study.metric])),
        Section("Arms", _arms(study, units)),
        Section("Curves", curve_plots(series, metrics, gaps=True)),
        Section("Fleets", distributions),
        *_fleet_sections(traces, details=False),
    ]


def _fleet_sections(traces: Mapping[str, Trace], *, details: bool) -> list[Section]:
    """A section for each trace. `details` are its distributions and its table of clients."""
    sections = []
    for position, (name, trace) in enumerate(traces.items(), 1):
        blocks = _run(summarize(trace))
        suffix = f"-{position}" if len(traces) > 1 else ""
        if position <= _MOST_FLEETS:
            blocks += [*_fleet(trace, suffix, details=details), *timeline_plot(f"timeline{suffix}", trace)]
        else:
            advice = "Report on this one alone to see its own."
            blocks.append(Note(f"Only the first {_MOST_FLEETS} traces' clients are drawn. {advice}"))
        sections.append(Section(name, blocks))
    return sections


def _run(summary: Summary) -> list[Block]:
    notes = [Note(" ".join([f"{describe_size(summary)}.", *describe_rounds(summary), *describe_origins(summary)]))]
    if summary.run["finished"] is False:
        notes.append(Note("Unfinished: the run is still going, or was stopped.", warning=True))
    return [*notes, Listing(["", ""], list(describe_run(summary).items()), text_columns=2)]


def _fleet(trace: Trace, suffix: str, *, details: bool) -> list[Block]:
    fleet = fleet_values(trace)
    plots = mix_plot(f"label-mixes{suffix}", trace.ids, fleet.mixes)
    if not details or not trace.ids:
        return [*plots]
    plots += distribution_plot(f"factors{suffix}", [fleet.exact()], SETTINGS + AMOUNTS)
    shown, known = fleet.sample(_LISTED_CLIENTS)
    rows = [[shortened(trace.ids[i], 60), *(each.text(i, "unknown") for each in known.values())] for i in shown]
    sample = f"{len(shown)} of {len(trace.ids):,} clients, from the largest to the smallest."
    header = ["client", *(TITLES[name] for name in known)]
    return [*plots, Listing(header, rows, sample if len(shown) < len(trace.ids) else "")]


def _best_values(summaries: Mapping[str, Summary], series: list[Series], metrics: list[str]) -> list[Block]:
    rows = [
        [
            metric,
            name,
            measured(curve.best, units[0]),
            number(curve.best_round),
            measured(curve.last, units[0]),
            number(curve.last_round),
        ]
        for metric in metrics
        for (name, summary), units in zip(summaries.items(), units_by_series(series, metric), strict=True)
        if (curve := summary.metrics.get(metric))
    ]
    if not rows:
        return []
    header = ["metric", "trace", "best", "in round", "last", "in round"]
    caption = f"The first {_LISTED_CURVES} of {len(rows):,} curves." if len(rows) > _LISTED_CURVES else ""
    if len(summaries) == 1:
        header, *rows = ([row[0], *row[2:]] for row in [header, *rows])
    return [Listing(header, rows[:_LISTED_CURVES], caption, text_columns=len(header) - 4)]


def _distances(traces: Mapping[str, Trace], metric: str) -> list[Block]:
    having = [(name, trace) for name, trace in traces.items() if metric in trace.curves]
    shown = having[:_MOST_COMPARED]
    notes, in_points = [], False
    values = np.where(np.eye(len(shown)), 0.0, np.nan)
    for (i, (name_a, a)), (j, (name_b, b)) in combinations(enumerate(shown), 2):
        curve = compare_curves(metric, a.curves[metric], b.curves[metric])
        if curve.mse is not None and not comparable(a, b):
            values[i, j] = values[j, i] = squared_points(curve.mse, curve.unit)
            in_points |= curve.unit is not None
            if curve.notes and i == 0:
                notes.append(Note(f"With {name_a} as A and {name_b} as B: {' '.join(curve.notes)}"))
    if np.isfinite(values).sum() <= len(shown):
        return []
    caption = f"The mean squared error between each two curves of {metric}, over the rounds that both have."
    if np.isnan(values).any():
        caption += " A dash: no such round, or other data or another model."
    if len(having) > len(shown):
        caption += f" Only the first {_MOST_COMPARED} traces are compared."
    figure = matrix_figure([name for name, _ in shown], values, _mse_title(in_points))
    return [Plot("mse-matrix", figure, caption), *notes]


def _mse_title(in_points: bool) -> str:
    return "MSE (squared points)" if in_points else "MSE"


def _findings(study: StudyResults, unit: Unit | None) -> list[Block]:
    blocks: list[Block] = [Note(sentence) for sentence in study.conclusions]
    if study.reference.kind == "replay" and not study.vary:
        reason = f" ({study.reference.reason.rstrip('.')})" if study.reference.reason else ""
        blocks.append(Note(f"The reference is a replay, not the recorded run{reason}.", warning=True))
    effects = {factor: study.effects[factor] for factor in study.ranking if factor in study.effects}
    if effects:
        quantity = f"growth of the {_mse_title(bool(unit))} without the factor"
        caption = (
            f"How much the MSE of {study.metric} to the reference grows when one factor is left out, over "
            f"{counted(min(effect.pairs for effect in effects.values()), 'pair')} of runs, with 95% intervals. "
            f"{study.scope} The ranking: {', '.join(effects)}."
        )
        figure = interval_figure(list(effects.items()), squared_points(1, unit), quantity)
        blocks.append(Plot("ranking", figure, caption))
    if study.vary and not all(c.same_runs for c in study.vary.comparisons):
        contrasts = [(f"{c.b} minus {c.a}, {c.scope}", c) for c in study.vary.comparisons if not c.same_runs]
        quantity = f"difference in {study.metric}{' (points)' if unit else ''}"
        caption = f"Paired differences between the settings of {study.vary.key}, with 95% intervals. {study.scope}"
        blocks.append(Plot("differences", interval_figure(contrasts, points(1, unit), quantity), caption))
    return blocks


def _arms(study: StudyResults, units: Mapping[str, Unit | None]) -> list[Block]:
    unit, matrix = units[study.metric], study.mse_matrix
    metrics = [name for name in units if any(name in arm.best for arm in study.arms.values())][:3]
    header = ["arm", "runs", *(f"best {name}" for name in metrics), "mean gap", "MSE of means", "MSE by run"]
    rows = []
    for arm in study.arms.values():
        best = [_best_cell(arm.best.get(name), units[name]) for name in metrics]
        rows.append([arm.title, str(len(arm.runs)), *best, *arm.distances(unit)])
    caption = f"Best values are means over the runs, ± one standard deviation. Gaps and MSEs are of {study.metric}, "
    caption += f"from the first arm{', in percentage points and squared points' if unit else ''}."
    blocks: list[Block] = [Listing(header, rows, caption)]
    if len(matrix.arms) > 1:
        titles = [study.arms[name].title for name in matrix.arms]
        figure = matrix_figure(titles, squared_points(np.array(matrix.values), unit), _mse_title(bool(unit)))
        caption = f"The mean squared error between the arms' mean curves of {study.metric}."
        blocks.append(Plot("mse-matrix", figure, caption))
    return blocks


def _best_cell(best: Best | None, unit: Unit | None) -> str:
    if best is None or math.isnan(best.mean):
        return "-"
    deviation = measured(best.std, unit).rstrip("%") if unit else rough(best.std, 2)
    return measured(best.mean, unit) + ("" if math.isnan(best.std) else f" ± {deviation}")
