"""How far runs are from each other: the matrix of MSEs, and estimates with their intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from tracekit.reports.canvas import BLUE, WIDTH, label
from tracekit.statistics.labels import Floats
from tracekit.wording import rough


class Estimate(NamedTuple):
    """A mean and its interval. It is `clear` of the noise, or not."""

    title: str
    mean: float
    low: float
    high: float
    clear: bool


def matrix_figure(titles: Sequence[str], values: Floats, quantity: str) -> Figure:
    """NaN is drawn as a dash."""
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
        text = "–" if np.isnan(value) else rough(value, 3 if value >= 1 else 2 if value >= 0.01 else 1)
        colour = "white" if 0.6 < shades[row, column] <= 1 else "black"
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=size, in_layout=False)
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def interval_figure(estimates: Sequence[Estimate], quantity: str) -> Figure:
    figure = Figure((0.85 * WIDTH, 0.34 * len(estimates) + 0.8))
    axes = figure.subplots()
    axes.axvline(0, color="black", linewidth=0.8)
    verdicts = []
    for row, (_, mean, low, high, clear) in enumerate(estimates):
        colour = BLUE if clear else "#8c959f"
        axes.plot([low, high], [row, row], color=colour, linewidth=2.5)
        axes.plot(mean, row, "o", color=colour, markerfacecolor=colour if clear else "white", markersize=7)
        figures = (rough(value, signed=True) for value in (mean, low, high))
        judged = "{}  ({} to {})" + ("" if clear else ", within noise")
        verdicts.append(("{}  (too few runs to judge)" if np.isnan(low) else judged).format(*figures))
    axes.set_yticks(range(len(estimates)), [label(estimate.title, 56) for estimate in estimates])
    axes.set(xlabel=quantity, ylim=(len(estimates) - 0.5, -0.5))
    axes.grid(axis="x")
    beside = axes.secondary_yaxis("right")
    beside.set_ticks(range(len(estimates)), verdicts)
    for side in (axes, beside):
        side.tick_params(axis="y", length=0)
        side.spines[["left", "right"]].set_visible(False)
    return figure
