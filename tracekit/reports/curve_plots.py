"""Plots of metrics: curves over the rounds, the matrix of MSEs between them, and estimates with their intervals."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tracekit.comparison.matching import match
from tracekit.format.columns import Ints
from tracekit.format.trace import Curve, Trace
from tracekit.reports.page import (
    BLUE,
    COLOURS,
    GREY,
    WIDTH,
    Plot,
    label,
    plain_logarithms,
    spans_magnitudes,
    whole_numbers,
)
from tracekit.statistics.fleet import Floats
from tracekit.statistics.metrics import GROUPS, is_accuracy, units_of
from tracekit.statistics.rounds import alignment
from tracekit.study.results import Interval
from tracekit.units import Unit, points
from tracekit.wording import rough

ALIGNMENT = "update alignment"
_MOST_METRICS = 8
_ACROSS = 3
_LONG, _SMOOTHING = 40, 5
_DASHES = ("-", (0, (5, 1.5)), (0, (1.5, 1)))
_WINDOW = 9
# Matplotlib's axes overflow near the largest floats, which a diverging loss can reach.
_DRAWABLE = 1e150


@dataclass(frozen=True)
class Series:
    """One line of every plot: a trace, or an arm of a study. Those with the same `panel` are drawn together."""

    title: str
    runs: Sequence[Mapping[str, Curve]]
    panel: str = ""
    replayed: bool = False
    """The runs of all such series are of one workload, so they keep a metric in one unit."""


class Band(NamedTuple):
    """A line and its `noise`: one standard deviation, and NaN where there is too little to tell."""

    rounds: Ints
    values: Floats
    noise: Floats


def curves_of(trace: Trace) -> dict[str, Curve]:
    aligned = alignment(trace)
    return trace.curves | ({ALIGNMENT: aligned} if len(aligned.rounds) else {})


def leading_metrics(series: Sequence[Series]) -> list[str]:
    """The metrics, those that most runs have first, then the central ones, then accuracies."""
    counts = Counter(name for one in series for run in one.runs for name in run if name != ALIGNMENT)
    return sorted(counts, key=lambda name: (-counts[name], GROUPS.index(name.split(".")[0]), not is_accuracy(name)))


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
        curves = [
            [Curve(rounds, points(values, unit)) for (rounds, values), unit in zip(own, kept, strict=True)]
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
        quantity, gap = (f"{name} (%)", "gap (points)") if any(map(any, units)) else (name, "gap")
        figure = _figure(quantity, series, bands, gap if with_gaps else "", logarithmic)
        plots.append(Plot(name, figure, _caption(name, runs, bands, series[0].title if with_gaps else "")))
    return plots


def band_of(curves: Sequence[Curve]) -> Band:
    """The mean of `curves` in the rounds that all have, and their spread; for one curve, its own jitter."""
    rounds = reduce(np.intersect1d, (curve.rounds for curve in curves))
    values = np.array([curve.values[np.isin(curve.rounds, rounds)] for curve in curves])
    values = np.where(np.abs(values) < _DRAWABLE, values, np.nan)
    noise = values.std(axis=0, ddof=1) if len(curves) > 1 else _jitter(values[0])
    return Band(rounds, values.mean(axis=0), noise)


def _jitter(values: Floats) -> Floats:
    if len(values) < _WINDOW + 2:
        return np.full(len(values), np.nan)
    # Second differences take out the trend. Of independent noise they have six times the variance, and their
    # median size, 0.6745 deviations, is not thrown by the sharp bend with which most curves begin.
    windows = np.lib.stride_tricks.sliding_window_view(np.abs(np.diff(values, 2)), _WINDOW)
    return np.pad(np.median(windows, axis=1) / 0.6745 / np.sqrt(6), _WINDOW // 2 + 1, "edge")


def _caption(name: str, runs: int, bands: Sequence[Band | None], reference: str) -> str:
    text = f"{name} by round."
    if name == ALIGNMENT:
        text = (
            "Update alignment, ‖Σ wΔ‖² / Σ w²‖Δ‖²: 1 when the clients' updates are unrelated, and at most their "
            "number, when all agree. It is not a variance ratio."
        )
    if runs > 1:
        text += f" Lines are means of up to {runs} runs."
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
    heights = [3.0, 1.6] if gap else [3.0]
    across = min(len(panels), _ACROSS)
    down = -(-len(panels) // across)
    legend_height = 0.2 * (1 + max(len(members) for _, members in panels)) if across > 1 else 0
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
    smoothed = f" (bold: {_SMOOTHING}-round mean)" if len(here) >= _LONG else ""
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


def matrix_figure(titles: Sequence[str], values: Floats, quantity: str) -> Figure:
    """A square of shaded cells with their `values`. NaN is drawn as a dash."""
    names, side = [label(title, 30) for title in titles], min(max(0.5 * len(titles), 2.2), 7.5)
    margin = 0.075 * max(map(len, names))
    figure = Figure((side + margin + 0.4, 0.7 * side + 0.65 * margin + 0.6))
    axes = figure.subplots()
    # The root of an MSE is in the metric's own unit, which is how far apart two curves look.
    shades = np.sqrt(values / (values[np.isfinite(values)].max(initial=0) or 1))
    axes.imshow(shades, "Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_title(quantity)
    size = 8.5 if len(names) < 16 else 6.5
    for (row, column), value in np.ndenumerate(values):
        digits = 3 if value >= 1 else 2
        text = "–" if np.isnan(value) else rough(value, digits if value >= 0.01 else 1)
        colour = "white" if 0.6 < shades[row, column] <= 1 else "black"
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=size, in_layout=False)
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def interval_figure(estimates: Sequence[tuple[str, Interval]], scale: float, quantity: str) -> Figure:
    """A row for each title and its interval, multiplied by `scale`. Those within the noise are grey."""
    figure = Figure((0.85 * WIDTH, 0.34 * len(estimates) + 0.8))
    axes = figure.subplots()
    axes.axvline(0, color="black", linewidth=0.8)
    verdicts = []
    for row, (_, interval) in enumerate(estimates):
        mean, low, high = (value * scale for value in (interval.mean, interval.low, interval.high))
        colour, face, remark = (BLUE, BLUE, "") if interval.excludes_zero else (GREY, "white", ", within noise")
        axes.plot([low, high], [row, row], color=colour, linewidth=2.5)
        axes.plot(mean, row, "o", color=colour, markerfacecolor=face, markersize=7)
        bounds = f"({rough(low, signed=True)} to {rough(high, signed=True)}){remark}"
        verdicts.append(f"{rough(mean, signed=True)}  {'(too few runs to judge)' if np.isnan(low) else bounds}")
    axes.set_yticks(range(len(estimates)), [label(title, 56) for title, _ in estimates])
    axes.set(xlabel=quantity, ylim=(len(estimates) - 0.5, -0.5))
    axes.grid(axis="x")
    beside = axes.secondary_yaxis("right")
    beside.set_ticks(range(len(estimates)), verdicts)
    for side in (axes, beside):
        side.tick_params(axis="y", length=0)
        side.spines[["left", "right"]].set_visible(False)
    return figure
