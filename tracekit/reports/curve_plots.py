"""Metrics over the rounds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tracekit.comparison.matching import match
from tracekit.format.trace import Curve, Trace
from tracekit.reports.bands import Band, band_of
from tracekit.reports.canvas import COLOURS, WIDTH, label, plain_logarithms, spans_magnitudes, whole_numbers
from tracekit.reports.page import Plot
from tracekit.statistics import alignment, display_scale, is_accuracy
from tracekit.statistics.metrics import Unit, units_of

ALIGNMENT = "update alignment"
_MOST_METRICS = 8
_ACROSS = 3
_LONG, _SMOOTHING = 40, 5
_DASHES = ("-", (0, (5, 1.5)), (0, (1.5, 1)))


@dataclass(frozen=True)
class Series:
    """One line of every plot: a trace, or an arm of a study. Those with the same `panel` are drawn together."""

    title: str
    runs: Sequence[Mapping[str, Curve]]
    panel: str = ""
    replayed: bool = False
    """The runs of all such series are of one workload, so they keep a metric in one unit."""


def curves_of(trace: Trace) -> dict[str, Curve]:
    aligned = alignment(trace)
    return trace.curves | ({ALIGNMENT: aligned} if len(aligned.rounds) else {})


def leading_metrics(series: Sequence[Series]) -> list[str]:
    """The metrics, those that most runs have first, then the central ones, then accuracies."""
    counts = Counter(name for one in series for run in one.runs for name in run if name != ALIGNMENT)
    groups = ("central", "evaluate", "train")
    return sorted(counts, key=lambda name: (-counts[name], groups.index(name.split(".")[0]), not is_accuracy(name)))


def units_by_series(series: Sequence[Series], name: str) -> list[list[Unit | None]]:
    """For each series, the unit of each of its runs that has the metric."""
    runs = [(one, run[name]) for one in series for run in one.runs if name in run]
    alike = [position for position, (one, _) in enumerate(runs) if one.replayed]
    units = iter(units_of(name, [curve for _, curve in runs], alike))
    return [[next(units) for run in one.runs if name in run] for one in series]


def curve_plots(series: Sequence[Series], metrics: Sequence[str], *, gaps: bool) -> list[Plot]:
    """A plot for each metric and for the alignment. The first series is the reference, which `gaps` are taken from."""
    plots = []
    for name in [*metrics[:_MOST_METRICS], ALIGNMENT]:
        curves = [[run[name] for run in one.runs if name in run] for one in series]
        if not any(curves):
            continue
        units = units_by_series(series, name)
        percent = any(map(any, units))
        curves = [
            [Curve(rounds, values * display_scale(unit)) for (rounds, values), unit in zip(own, kept, strict=True)]
            for own, kept in zip(curves, units, strict=True)
        ]
        bands = [band_of(own) if own else None for own in curves]
        logarithmic = spans_magnitudes(np.concatenate([band.values for band in bands if band]))
        runs = max(map(len, curves))
        # A diverging run's deviation would cover the plot, and jitter beside spreads between runs would pass for one.
        bands = [
            band._replace(noise=band.noise * np.nan) if band and (logarithmic or len(own) == 1 < runs) else band
            for band, own in zip(bands, curves, strict=True)
        ]
        with_gaps = gaps and name != ALIGNMENT and bands[0] is not None and any(bands[1:])
        figure = _figure(
            name + " (%)" * percent, series, bands, ("gap" + " (points)" * percent) * with_gaps, logarithmic
        )
        plots.append(Plot(name, figure, _caption(name, runs, bands, series[0].title * with_gaps)))
    return plots


def _caption(name: str, runs: int, bands: Sequence[Band | None], reference: str) -> str:
    text = f"{name} by round."
    if name == ALIGNMENT:
        text = (
            "Update alignment, ‖Σ wΔ‖² / Σ w²‖Δ‖²: 1 when the clients' updates are unrelated, and at most their "
            "number, when all agree. It is not a variance ratio."
        )
    text += f" Lines are means of up to {runs} runs." * (runs > 1)
    if any(band and np.isfinite(band.noise).any() for band in bands):
        source = "between the runs" if runs > 1 else "of the run's own round-to-round jitter"
        text += f" A band is one standard deviation {source}."
    if any(band and np.isnan(band.values).any() for band in bands):
        text += " A line breaks off where a run is NaN or infinite."
    return text + (f" Below: each line minus “{reference}”." if reference else "")


def _panels(series: Sequence[Series], bands: Sequence[Band | None]) -> list[tuple[str, list[int]]]:
    """Each panel's title and its series other than the reference, never more than there are colours."""
    groups: dict[str, list[int]] = {}
    for position in range(1, len(series)):
        if bands[position]:
            groups.setdefault(series[position].panel, []).append(position)
    return [
        (title, part.tolist())
        for title, members in groups.items()
        for part in np.array_split(members, -(-len(members) // len(COLOURS)))
    ] or [("", [])]


def _figure(
    quantity: str, series: Sequence[Series], bands: Sequence[Band | None], gap: str, logarithmic: bool
) -> Figure:
    panels, reference = _panels(series, bands), bands[0]
    across, heights = min(len(panels), _ACROSS), [3.0, 1.6] if gap else [3.0]
    down = -(-len(panels) // across)
    legend_height = 0.2 * (1 + max(len(members) for _, members in panels)) * (across > 1)
    figure = Figure((WIDTH if across > 1 else 0.8 * WIDTH, down * (sum(heights) + legend_height + 0.2)))
    grid = figure.subplots(down * len(heights), across, squeeze=False, sharey="row", height_ratios=heights * down)
    cells = [
        grid[row : row + len(heights), column] for row in range(0, len(grid), len(heights)) for column in range(across)
    ]
    for unused in cells[len(panels) :]:
        for axes in unused:
            axes.remove()
    for position, ((title, members), cell) in enumerate(zip(panels, cells, strict=False)):
        handles = {0: _draw(cell[0], reference, color="black", linewidth=2.2)} if reference else {}
        for order, member in enumerate(members):
            band, style = bands[member], {"color": COLOURS[order], "linestyle": _DASHES[order % 3], "linewidth": 1.4}
            assert band
            handles[member] = _draw(cell[0], band, **style)
            if gap and reference:
                _draw_gap(cell[1], band, reference, **style)
        _decorate(list(cell), title, [quantity, gap] if position % across == 0 else [], logarithmic)
        if len(series) > 1:
            titles = [label(series[member].title, 36) for member in handles]
            if across > 1:
                cell[-1].legend(handles.values(), titles, loc="upper left", bbox_to_anchor=(0, -0.5 / heights[-1]))
            else:
                cell[0].legend(handles.values(), titles, loc="upper left", bbox_to_anchor=(1, 1))
    figure.align_ylabels()
    return figure


def _draw(axes: Axes, band: Band, **style: Any) -> Line2D:
    if np.isfinite(band.noise).any():
        low, high = band.values - band.noise, band.values + band.noise
        axes.fill_between(band.rounds, low, high, color=style["color"], alpha=0.13, linewidth=0)
    return axes.plot(band.rounds, band.values, marker="o" if len(band.rounds) < 13 else "", markersize=3.5, **style)[0]


def _draw_gap(axes: Axes, band: Band, reference: Band, **style: Any) -> None:
    here, there = match(band.rounds, reference.rounds)
    rounds, gaps = band.rounds[here], band.values[here] - reference.values[there]
    if len(rounds) >= _LONG:
        axes.plot(rounds, gaps, color=style["color"], linewidth=0.6, alpha=0.3)
        rounds = rounds[_SMOOTHING // 2 : -(_SMOOTHING // 2)]
        gaps = np.convolve(gaps, np.ones(_SMOOTHING), "valid") / _SMOOTHING
    smoothed = f" (bold: {_SMOOTHING}-round mean)" * (len(here) >= _LONG)
    axes.set_title(f"Minus the black line{smoothed}", fontsize=9, color="#57606a")
    _draw(axes, Band(rounds, gaps, np.full(len(gaps), np.nan)), **style)


def _decorate(cell: Sequence[Axes], title: str, quantities: Sequence[str], logarithmic: bool) -> None:
    cell[0].set_title(label(title, 40))
    cell[-1].set_xlabel("round")
    for axes, quantity in zip(cell, quantities, strict=False):
        axes.set_ylabel(label(quantity, 40))
    for axes in cell:
        axes.grid(axis="y")
        whole_numbers(axes.xaxis)
    if len(cell) > 1:
        cell[1].sharex(cell[0])
        cell[1].axhline(0, color="black", linewidth=1, zorder=1)
        cell[0].tick_params(labelbottom=False)
    if logarithmic:
        cell[0].set_yscale("log")
        plain_logarithms(cell[0].yaxis)
