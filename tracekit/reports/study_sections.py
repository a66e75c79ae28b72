"""The page about a study: the thesis's Table 2 and Figures 1 to 5, and the ranking of the factors."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tracekit.format import load
from tracekit.reports.curve_plots import Series, curve_plots, curves_of, leading_metrics, units_by_series
from tracekit.reports.fleet_plots import distribution_plot
from tracekit.reports.gap_plots import Estimate, interval_figure, matrix_figure
from tracekit.reports.page import Block, Listing, Note, Plot, Section
from tracekit.reports.study_file import Best, StudyFile, Variation, read_study
from tracekit.reports.trace_sections import HOLDINGS, SETTINGS, fleet_sections
from tracekit.statistics.fleet import client_values
from tracekit.statistics.labels import mixes_of
from tracekit.statistics.metrics import Unit, display_scale
from tracekit.study.arms import REFERENCE
from tracekit.study.intervals import describe_scope
from tracekit.wording import counted, measured, rough


def study_sections(folder: Path) -> list[Section]:
    study = read_study(folder)
    recorded = REFERENCE if study.reference and study.reference.kind == "trace" else None
    series = [
        Series(arm.title, [curves_of(load(folder / run)) for run in arm.runs], arm.panel or "", name != recorded)
        for name, arm in study.arms.items()
    ]
    metrics = list(dict.fromkeys([study.metric, *leading_metrics(series)]))
    units = {name: _unit(name, series) for name in metrics}
    scale, points = display_scale(units[study.metric]), units[study.metric] is not None
    mse = "MSE" + " (squared points)" * points

    findings: list[Block] = [Note(sentence) for sentence in study.conclusions]
    if study.reference and study.reference.kind == "replay" and not study.vary:
        reason = f" ({study.reference.reason.rstrip('.')})" if study.reference.reason else ""
        findings.append(Note(f"The reference is a replay, not the recorded run{reason}.", warning=True))
    findings += _ranking(study, scale**2, mse)
    if study.vary:
        findings += _contrasts(study.vary, len(study.traces), scale, study.metric + " (points)" * points)

    arms: list[Block] = [_arms(study, units, scale)]
    if study.mse_matrix and len(study.mse_matrix.arms) > 1:
        titles = [study.arms[name].title for name in study.mse_matrix.arms]
        figure = matrix_figure(titles, np.array(study.mse_matrix.values) * scale**2, mse)
        arms.append(
            Plot("mse-matrix", figure, f"The mean squared error between the arms' mean curves of {study.metric}.")
        )

    traces = {name: load(folder / name) for name in study.traces}
    fleets = [client_values(trace, mixes_of(trace)) for trace in traces.values()]
    distributions = distribution_plot("settings", fleets, SETTINGS) + distribution_plot("holdings", fleets, HOLDINGS)
    return [
        Section("Findings", findings),
        Section("Arms", arms),
        Section("Curves", curve_plots(series, metrics, gaps=True)),
        Section("Fleets", distributions),
        *fleet_sections(traces, details=False),
    ]


def _unit(name: str, series: Sequence[Series]) -> Unit | None:
    """The study's figures are in the unit of the first arm that has the metric."""
    return next((units[0] for units in units_by_series(series, name) if units), None)


def _ranking(study: StudyFile, scale: float, mse: str) -> list[Block]:
    effects = {factor: study.effects[factor] for factor in study.ranking if factor in study.effects}
    if not effects:
        return []
    estimates = [
        Estimate(factor, effect.mean * scale, effect.low * scale, effect.high * scale, not effect.within_noise)
        for factor, effect in effects.items()
    ]
    caption = (
        f"How much the MSE of {study.metric} to the reference grows when one factor is left out, over "
        f"{counted(min(effect.pairs for effect in effects.values()), 'pair')} of runs, with 95% intervals. "
        f"{describe_scope(len(study.traces))} The ranking: {', '.join(effects)}."
    )
    return [Plot("ranking", interval_figure(estimates, f"growth of the {mse} without the factor"), caption)]


def _contrasts(vary: Variation, traces: int, scale: float, quantity: str) -> list[Block]:
    estimates = [
        Estimate(f"{c.b} minus {c.a}, {c.scope}", c.mean * scale, c.low * scale, c.high * scale, c.detectable)
        for c in vary.comparisons
        if not c.same_runs
    ]
    caption = f"Paired differences between the settings of {vary.key}, with 95% intervals. {describe_scope(traces)}"
    return [Plot("differences", interval_figure(estimates, f"difference in {quantity}"), caption)] if estimates else []


def _arms(study: StudyFile, units: Mapping[str, Unit | None], scale: float) -> Listing:
    def spread(best: Best | None, unit: Unit | None) -> str:
        if best is None or math.isnan(best.mean):
            return "-"
        deviation = measured(best.std, unit).rstrip("%") if unit else rough(best.std, 2)
        return measured(best.mean, unit) + ("" if math.isnan(best.std) else f" ± {deviation}")

    metrics = [name for name in units if any(name in arm.best for arm in study.arms.values())][:3]
    rows = [
        [
            arm.title,
            str(len(arm.runs)),
            *(spread(arm.best.get(name), units[name]) for name in metrics),
            rough(arm.mean_gap * scale, signed=True),
            rough(arm.mse_of_means * scale**2),
            rough(arm.mse_by_run * scale**2),
        ]
        for arm in study.arms.values()
    ]
    header = ["arm", "runs", *(f"best {name}" for name in metrics), "mean gap", "MSE of means", "MSE by run"]
    caption = f"Best values are means over the runs, ± one standard deviation. Gaps and MSEs are of {study.metric}, "
    caption += "from the first arm" + ", in percentage points and squared points" * bool(units[study.metric]) + "."
    return Listing(header, rows, caption)
