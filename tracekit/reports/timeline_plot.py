"""Who trained when, who failed, and who kept the others waiting."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tracekit.columns import Ints
from tracekit.reports.canvas import AMBER, BLUE, RED, WIDTH, label, whole_numbers
from tracekit.reports.fleet_plots import NAMED_CLIENTS
from tracekit.reports.page import Plot
from tracekit.statistics.labels import Floats, sums
from tracekit.statistics.rounds import STATUSES, round_numbers, status_counts
from tracekit.trace import Trace

_CLOCKS = {"simulated_seconds": "simulated seconds", "round_trip_seconds": "round trip (s)", "seconds": "compute (s)"}
_STATUS_COLOURS = ("#afb8c1", RED, AMBER, "black")
_STATUS_MARKS = ("", "X", "^", "o")
_ROWS, _COLUMNS = 100, 200


def timeline_plot(name: str, trace: Trace) -> list[Plot]:
    table = trace.client_round_table
    training = table.text("phase").equals("train")
    if not training.any():
        return []
    clock = next((field for field in _CLOCKS if table.numbers(field).mask[training].any()), None)
    seconds = table.numbers(clock or "seconds").floats()[training]
    clients, statuses = (
        table.text("id").positions_in(trace.ids)[training],
        table.text("status").positions_in(STATUSES)[training],
    )
    rounds = round_numbers(trace)[trace.round_table.lists("clients").owners[training]]
    step = -(-int(rounds.max() - rounds.min() + 1) // _COLUMNS)
    columns = (rounds - rounds.min()) // step
    edges = rounds.min() - 0.5 + step * np.arange(columns.max() + 2)

    named = len(trace.ids) <= NAMED_CLIENTS
    heights = [max(0.17 * len(trace.ids), 0.9) if named else 3.0, 1.1, *[1.3] * bool(clock)]
    figure = Figure((WIDTH, sum(heights) + 0.8))
    grid, turnout, *waiting = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    slowest_first = np.argsort(-_means(clients, seconds, len(trace.ids)), kind="stable")
    rows = np.argsort(slowest_first)[clients] * min(len(trace.ids), _ROWS) // len(trace.ids)
    _draw_grid(grid, rows, columns, seconds, edges, min(len(trace.ids), _ROWS), _CLOCKS.get(clock or "", ""))
    grid.set_yticks(range(len(trace.ids) * named), [label(trace.ids[i]) for i in slowest_first] if named else [])
    grid.set_ylabel("" if named else f"{len(trace.ids):,} clients" + ", slowest first" * bool(clock))
    marked = named and step == 1 and statuses.any()
    if marked:
        for status in np.unique(statuses[statuses > 0]):
            at = statuses == status
            grid.scatter(
                rounds[at],
                rows[at],
                30,
                _STATUS_COLOURS[status],
                marker=_STATUS_MARKS[status],
                edgecolors="white",
                linewidths=0.6,
            )
    _draw_turnout(turnout, trace, edges)
    if clock:
        _draw_waiting(waiting[0], columns, seconds, edges, _CLOCKS[clock])
    figure.axes[len(heights) - 1].set(xlabel="round", xlim=(edges[0], edges[-1]))
    whole_numbers(grid.xaxis, 10)

    caption = "Who trained in which round"
    caption += (
        ", the slowest clients on top, and how long it took. Grey has no time; white was not picked." if clock else "."
    )
    caption += " Marks are failures." * bool(marked)
    if len(trace.ids) > _ROWS or step > 1:
        caption += f" A cell stands for about {max(round(len(trace.ids) / _ROWS), 1):,} × {step:,} clients × rounds."
    return [Plot(name, figure, caption)]


def _means(groups: Ints, values: Floats, length: int) -> Floats:
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return sums(groups[known], values[known], length) / np.bincount(groups[known], minlength=length)


def _draw_grid(axes: Axes, rows: Ints, columns: Ints, seconds: Floats, edges: Floats, height: int, clock: str) -> None:
    width = len(edges) - 1
    cells, extent = rows * width + columns, (edges[0], edges[-1], height - 0.5, -0.5)
    picked = np.bincount(cells, minlength=height * width).reshape(height, width)
    # Without times, the shade tells how many of a cell's clients were picked.
    shade = np.where(picked > 0, 0.3 if clock else 0.25 + 0.45 * picked / picked.max(), 0)
    axes.imshow(shade, "Greys", vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="nearest")
    if clock:
        times = _means(cells, seconds, height * width).reshape(height, width)
        image = axes.imshow(
            times, colormaps["viridis_r"], vmin=0, aspect="auto", extent=extent, interpolation="nearest"
        )
        axes.figure.colorbar(image, cax=axes.inset_axes((1.015, 0, 0.015, 1)), label=clock)


def _draw_turnout(axes: Axes, trace: Trace, edges: Floats) -> None:
    counts, columns = status_counts(trace, "train"), np.searchsorted(edges, round_numbers(trace)) - 1
    inside, base = (columns >= 0) & (columns < len(edges) - 1), np.zeros(len(edges) - 1)
    for status, colour, count in zip(STATUSES, _STATUS_COLOURS, counts.T, strict=True):
        if count.any():
            top = base + np.nan_to_num(_means(columns[inside], count[inside].astype(np.float64), len(base)))
            axes.stairs(top, edges, baseline=base, fill=True, color=colour, label=status)
            base = top
    axes.set_ylabel("clients picked")
    whole_numbers(axes.yaxis, 3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), borderaxespad=0.2, handlelength=1, labelspacing=0.2)


def _draw_waiting(axes: Axes, columns: Ints, seconds: Floats, edges: Floats, clock: str) -> None:
    known = ~np.isnan(seconds)
    groups = np.split(seconds[known], np.searchsorted(columns[known], np.arange(1, len(edges) - 1)))
    for title, figure, colour in (("slowest", np.max, RED), ("median", np.median, BLUE)):
        values = [figure(group) if len(group) else np.nan for group in groups]
        axes.stairs(values, edges, baseline=None, color=colour, linewidth=1.4, label=title)
    axes.set_ylabel(clock)
    axes.set_ylim(bottom=0)
    axes.grid(axis="y")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), borderaxespad=0.2, handlelength=1)
