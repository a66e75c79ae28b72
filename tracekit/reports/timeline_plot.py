"""Who trained when, who failed, and who kept the others waiting."""

from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tracekit.format.columns import Ints
from tracekit.format.trace import Trace
from tracekit.reports.canvas import AMBER, BLUE, RED, WIDTH, label, plain_logarithms, spans_magnitudes, whole_numbers
from tracekit.reports.fleet_plots import NAMED_CLIENTS
from tracekit.reports.page import Plot
from tracekit.statistics.labels import Floats, sums
from tracekit.statistics.rounds import STATUSES, round_numbers, status_counts
from tracekit.wording import counted

_CLOCKS = {"simulated_seconds": "simulated seconds", "round_trip_seconds": "round trip (s)", "seconds": "compute (s)"}
_STATUS_COLOURS = ("#afb8c1", RED, AMBER, "black")
_STATUS_MARKS = ("", "X", "^", "o")
_ROWS, _COLUMNS = 100, 200


class _Turns(NamedTuple):
    """Every turn at training. `clients` are positions in `ids`, which has those who were picked, the slowest first."""

    ids: list[str]
    clients: Ints
    rounds: Ints
    statuses: Ints
    seconds: Floats
    clock: str
    """What `seconds` measures. Empty if the trace has no times."""


def _turns(trace: Trace) -> _Turns:
    table = trace.client_round_table
    training, names = table.text("phase").equals("train"), table.text("id")
    field = next((field for field in _CLOCKS if table.numbers(field).mask[training].any()), "")
    seconds = table.numbers(field or "seconds").floats()[training]
    picked, clients = np.unique(names.codes[training], return_inverse=True)
    order = np.argsort(-_means(clients, seconds, len(picked)), kind="stable")
    return _Turns(
        [names.names[code] for code in picked[order]],
        np.argsort(order)[clients],
        round_numbers(trace)[trace.round_table.lists("clients").owners[training]],
        table.text("status").positions_in(STATUSES)[training],
        seconds,
        _CLOCKS.get(field, ""),
    )


def timeline_plot(name: str, trace: Trace) -> list[Plot]:
    turns = _turns(trace)
    if not turns.ids:
        return []
    first, count, clock = turns.rounds.min(), len(turns.ids), turns.clock
    step = int(turns.rounds.max() - first) // _COLUMNS + 1
    columns = (turns.rounds - first) // step
    edges = first - 0.5 + step * np.arange(columns.max() + 2)

    named = count <= NAMED_CLIENTS
    heights = [max(0.17 * count, 0.9) if named else 3.0, 1.1, *[1.3] * bool(clock)]
    figure = Figure((WIDTH, sum(heights) + 0.8))
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    _draw_grid(panels[0], turns, columns, edges)
    panels[0].set_yticks(range(count * named), [label(client) for client in turns.ids] if named else [])
    panels[0].set_ylabel("" if named else f"{count:,} clients" + ", slowest first" * bool(clock))
    marked = named and step == 1 and turns.statuses.any()
    if marked:
        _draw_failures(panels[0], turns)
    _draw_turnout(panels[1], trace, edges)
    if clock:
        _draw_waiting(panels[2], columns, turns.seconds, edges, clock)
    panels[-1].set(xlabel="round", xlim=(edges[0], edges[-1]))
    whole_numbers(panels[-1].xaxis, 10)

    caption = "Who trained in which round" + ", how long it took, and who was slowest" * bool(clock) + "."
    caption += " White was not picked" + ", and grey has no time" * bool(clock and np.isnan(turns.seconds).any()) + "."
    caption += " Marks are failures." * bool(marked)
    merged = {"client": round(count / _ROWS, 1), "round": step}
    if sizes := [f"{size:,g} {noun}s" for noun, size in merged.items() if size > 1]:
        caption += f" A cell is the mean of {' and '.join(sizes)}."
    if count < len(trace.ids):
        caption += f" Left out, since never picked for training: {counted(len(trace.ids) - count, 'client')}."
    return [Plot(name, figure, caption)]


def _means(groups: Ints, values: Floats, length: int) -> Floats:
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return sums(groups[known], values[known], length) / np.bincount(groups[known], minlength=length)


def _draw_grid(axes: Axes, turns: _Turns, columns: Ints, edges: Floats) -> None:
    height, width = min(len(turns.ids), _ROWS), len(edges) - 1
    cells = turns.clients * height // len(turns.ids) * width + columns
    draw = partial(
        axes.imshow, aspect="auto", interpolation="nearest", extent=(edges[0], edges[-1], height - 0.5, -0.5)
    )
    picked = np.bincount(cells, minlength=height * width).reshape(height, width)
    # Without times, the shade tells how many of a cell's clients were picked.
    shade = np.where(picked > 0, 0.3 if turns.clock else 0.25 + 0.45 * picked / picked.max(), 0)
    draw(shade, "Greys", vmin=0, vmax=1)
    if turns.clock:
        times = _means(cells, turns.seconds, height * width).reshape(height, width)
        # One long timeout must not give all the others one colour.
        top = min(np.nanmax(times), 2 * np.nanpercentile(times, 90)) or 1
        bar, beyond = axes.inset_axes((1.015, 0, 0.015, 1)), "max" if top < np.nanmax(times) else "neither"
        axes.figure.colorbar(draw(times, "viridis_r", vmin=0, vmax=top), cax=bar, label=turns.clock, extend=beyond)


def _draw_failures(axes: Axes, turns: _Turns) -> None:
    for status in np.unique(turns.statuses[turns.statuses > 0]):
        at, colour, mark = turns.statuses == status, _STATUS_COLOURS[status], _STATUS_MARKS[status]
        axes.scatter(turns.rounds[at], turns.clients[at], 36, colour, marker=mark, edgecolors="white", linewidths=0.6)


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
    if spans_magnitudes(seconds):
        axes.set_yscale("log")
        plain_logarithms(axes.yaxis)
    else:
        axes.set_ylim(bottom=0)
    axes.grid(axis="y")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), borderaxespad=0.2, handlelength=1)
