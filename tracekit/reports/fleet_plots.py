"""Plots of the clients: their label mixes, how their values are distributed, and who trained in which round."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from tracekit.format.columns import Ints
from tracekit.format.trace import Trace
from tracekit.reports.page import (
    AMBER,
    BLUE,
    GREY,
    RED,
    WIDTH,
    Plot,
    label,
    plain_logarithms,
    spans_magnitudes,
    whole_numbers,
)
from tracekit.statistics.fleet import TITLES, FleetMixes, Floats, MixGrid, evenly_by_volume, mix_grid, sums
from tracekit.statistics.rounds import STATUSES, round_numbers, row_rounds, status_counts
from tracekit.statistics.summary import describe_estimates
from tracekit.wording import counted, listed, number

_NAMED_CLIENTS = 40
_DRAWN_CLIENTS = 200
_COLOURED_LABELS = 10
_DRAWN_LABELS = 100
_BARS = 10
_CLOCKS = {"simulated_seconds": "simulated seconds", "round_trip_seconds": "round trip (s)", "seconds": "compute (s)"}
_STATUS_COLOURS = ("#afb8c1", RED, AMBER, "black")
_STATUS_MARKS = ("", "X", "^", "o")
_ROWS, _COLUMNS = 100, 200


def mix_plot(name: str, ids: Sequence[str], mixes: FleetMixes) -> list[Plot]:
    """Each client's label mix and volume, if any mix is known."""
    held = np.flatnonzero(mixes.weights)
    if not len(held):
        return []
    clients = held[evenly_by_volume(mixes.weights[held], _DRAWN_CLIENTS)]
    grid = mix_grid(mixes, clients, _DRAWN_LABELS)
    grid = replace(grid, shares=grid.shares * mixes.counted[clients, None])
    named = len(clients) <= _NAMED_CLIENTS
    order = np.arange(len(clients)) if named else np.lexsort((-grid.shares.max(axis=1), grid.shares.argmax(axis=1)))
    clients = clients[order]
    height = 0.19 * len(clients) + 0.3 if named else 4.0
    figure = Figure((WIDTH, max(height + 1.1, 2.4)))
    (pooled, corner), (each, sizes) = figure.subplots(
        2, 2, width_ratios=(5, 1), height_ratios=(0.24, height), sharex="col"
    )
    corner.remove()
    draw = _stacked if len(mixes.ranked) <= _COLOURED_LABELS else _shaded
    draw(pooled, each, grid, order)
    edges = np.arange(len(clients) + 1) - 0.5
    sizes.stairs(mixes.weights[clients], edges, orientation="horizontal", fill=True, color=GREY)
    sizes.set(xlabel="samples", yticks=[])
    whole_numbers(sizes.xaxis, 2)
    for axes in (each, sizes):
        axes.set_ylim(edges[-1], edges[0])
        if named:
            axes.hlines(edges, 0, 1, "white", linewidth=1.5, transform=axes.get_yaxis_transform())
    names = [label(ids[client]) for client in clients] if named else []
    each.set_yticks(range(len(names)), names)
    each.set_ylabel("" if named else "clients, by commonest label")
    pooled.set_yticks([0], ["pooled"], fontweight="bold")
    pooled.tick_params(bottom=False)
    caption = f"Each client's label mix and volume. The label skew is {mixes.skew:.3f}."
    commonest = [f"{mixes.names[one]} {mixes.pooled[one]:.1%}" for one in mixes.ranked[: _COLOURED_LABELS + 1]]
    caption += f" Pooled: {listed(commonest, _COLOURED_LABELS)}."
    if mixes.estimated:
        caption += f" {describe_estimates(mixes.estimated)} So is any volume that only such counts give."
    if (mixes.counted[clients] < 1).any():
        caption += " What a client's shares lack of 100% is suppressed."
    if len(clients) < len(held):
        caption += f" Drawn are {len(clients)} of {len(held):,} clients, evenly spaced in volume;"
        caption += " “pooled” is all of them."
    if len(held) < len(ids):
        caption += f" Left out, with no known labels: {counted(len(ids) - len(held), 'client')}."
    if len(grid.columns[0]) > 1:
        caption += f" Each column sums {len(grid.columns[0]):,} neighbouring labels."
    return [Plot(name, figure, caption)]


def _stacked(pooled: Axes, each: Axes, grid: MixGrid, order: Ints) -> None:
    for axes, shares in ((pooled, grid.pooled[None]), (each, grid.shares[order])):
        ends, edges = 100 * shares.cumsum(axis=1), np.arange(len(shares) + 1) - 0.5
        patches = [
            axes.stairs(end, edges, baseline=end - 100 * share, orientation="horizontal", fill=True, color=colour)
            for end, share, colour in zip(ends.T, shares.T, colormaps["tab10"](range(10)), strict=False)
        ]
        axes.set_ylim(edges[-1], edges[0])
    each.set(xlim=(0, 100), xlabel="share of the client's samples (%)")
    names = [label(column[0], 20) for column in grid.columns]
    across = len(names) if sum(len(name) + 7 for name in names) < 130 else 5
    each.figure.legend(patches, names, loc="outside upper center", ncols=across, handlelength=1, columnspacing=1.4)


def _shaded(pooled: Axes, each: Axes, grid: MixGrid, order: Ints) -> None:
    # The square root keeps small shares visible beside a client that has a single label.
    norm = PowerNorm(0.5, 0, 100 * grid.shares.max())
    for axes, shares in ((pooled, grid.pooled[None]), (each, grid.shares[order])):
        image = axes.imshow(100 * shares, cmap="Blues", norm=norm, aspect="auto", interpolation="nearest")
    names = [label(column[0], 14) for column in grid.columns]
    short = max(map(len, names)) <= 3
    step = -(-len(names) // (20 if short else 50))
    each.set_xticks(range(0, len(names), step), names[::step], rotation=0 if short else 90)
    each.set_xlabel("label")
    each.figure.colorbar(image, ax=each, location="right", label="share (%)", pad=0.01, aspect=30)


def distribution_plot(name: str, fleets: Sequence[Mapping[str, Floats]], quantities: Sequence[str]) -> list[Plot]:
    """How many clients have each value of `quantities`: the mean and the spread over `fleets`."""
    known: dict[str, list[Floats]] = {}
    for quantity in quantities:
        for fleet in fleets:
            values = fleet[quantity][~np.isnan(fleet[quantity])]
            if len(values):
                known.setdefault(quantity, []).append(values)
    if not known:
        return []
    figure = Figure((min(WIDTH, 3.6 * len(known)), 2.4))
    row = figure.subplots(1, len(known), squeeze=False)[0]
    for axes, quantity in zip(row, known, strict=True):
        _histogram(axes, known[quantity], shares=quantity == "label_skew")
        axes.set_xlabel("distance from pooled mix" if quantity == "label_skew" else TITLES[quantity])
    row[0].set_ylabel("clients")
    spread = f" Bars are means over {len(fleets)} fleets, with one standard deviation." if len(fleets) > 1 else ""
    return [Plot(name, figure, f"How many clients have each value, of those for which it is known.{spread}")]


def _histogram(axes: Axes, fleets: Sequence[Floats], *, shares: bool) -> None:
    distinct = np.unique(np.concatenate(fleets))
    low, high = distinct[0], distinct[-1]
    if not shares and len(distinct) <= _BARS:
        counts = [np.bincount(np.searchsorted(distinct, values), minlength=len(distinct)) for values in fleets]
        edges, names = np.arange(len(distinct) + 1) - 0.5, [number(value) for value in distinct]
        axes.set_xticks(range(len(names)), names, rotation=90 if sum(len(name) + 1 for name in names) > 22 else 0)
        axes.set_xlim(-1, len(names))
    else:
        bins = _BARS if max(map(len, fleets)) < 200 else 2 * _BARS
        if shares:
            edges = np.linspace(0, 1, bins + 1)
        elif low > 0 and high > 20 * np.median(distinct):
            edges = np.geomspace(low, high + 1, bins + 1)
            axes.set_xscale("log")
            plain_logarithms(axes.xaxis)
        else:
            # Bins of a whole width hold equally many possible values.
            edges = low - 0.5 + np.ceil((high - low + 1) / bins) * np.arange(bins + 1)
            whole_numbers(axes.xaxis, 4 if high > 999 else 6)
        counts = [np.histogram(values, edges)[0] for values in fleets]
    mean, widths = np.mean(counts, axis=0), np.diff(edges)
    centres = edges[:-1] + widths / 2
    axes.bar(centres, mean, 0.88 * widths, color=BLUE)
    if len(fleets) > 1:
        spread = np.std(counts, axis=0, ddof=1)
        axes.errorbar(centres, mean, (np.minimum(spread, mean), spread), fmt="none", color="black", lw=1)
    axes.grid(axis="y")
    whole_numbers(axes.yaxis, 5)


class _TrainingRows(NamedTuple):
    """Every turn at training. `clients` are positions in `ids`, which has those who were picked, the slowest first."""

    ids: list[str]
    clients: Ints
    rounds: Ints
    statuses: Ints
    seconds: Floats
    clock: str
    """What `seconds` measures. Empty if the trace has no times."""


def timeline_plot(name: str, trace: Trace) -> list[Plot]:
    """Who trained when, who failed, and who kept the others waiting, if anyone trained."""
    turns = _turns(trace)
    if not turns.ids:
        return []
    first, count, clock = turns.rounds.min(), len(turns.ids), turns.clock
    step = int(turns.rounds.max() - first) // _COLUMNS + 1
    columns = (turns.rounds - first) // step
    edges = first - 0.5 + step * np.arange(columns.max() + 2)

    named = count <= _NAMED_CLIENTS
    heights = [max(0.17 * count, 0.9) if named else 3.0, 1.1]
    if clock:
        heights.append(1.3)
    figure = Figure((WIDTH, sum(heights) + 0.8))
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    _draw_grid(panels[0], turns, columns, edges)
    if named:
        panels[0].set_yticks(range(count), [label(client) for client in turns.ids])
    else:
        panels[0].set(yticks=[], ylabel=f"{count:,} clients{', slowest first' if clock else ''}")
    marked = named and step == 1 and turns.statuses.any()
    if marked:
        _draw_failures(panels[0], turns)
    _draw_turnout(panels[1], trace, edges)
    if clock:
        _draw_waiting(panels[2], columns, turns.seconds, edges, clock)
    panels[-1].set(xlabel="round", xlim=(edges[0], edges[-1]))
    whole_numbers(panels[-1].xaxis, 10)

    times = ", how long it took, and who was slowest" if clock else ""
    grey = ", and grey has no time" if clock and np.isnan(turns.seconds).any() else ""
    caption = f"Who trained in which round{times}. White was not picked{grey}."
    if marked:
        caption += " Marks are failures."
    merged = {"client": round(count / _ROWS, 1), "round": step}
    if sizes := [f"{size:,g} {noun}s" for noun, size in merged.items() if size > 1]:
        caption += f" A cell is the mean of {' and '.join(sizes)}."
    if count < len(trace.ids):
        caption += f" Left out, since never picked for training: {counted(len(trace.ids) - count, 'client')}."
    return [Plot(name, figure, caption)]


def _turns(trace: Trace) -> _TrainingRows:
    table = trace.client_round_table
    training, names = table.text("phase").equals("train"), table.text("id")
    field = next((field for field in _CLOCKS if table.numbers(field).mask[training].any()), "")
    seconds = table.numbers(field or "seconds").floats()[training]
    picked, clients = np.unique(names.codes[training], return_inverse=True)
    order = np.argsort(-_means(clients, seconds, len(picked)), kind="stable")
    return _TrainingRows(
        [names.names[code] for code in picked[order]],
        np.argsort(order)[clients],
        row_rounds(trace)[training],
        table.text("status").positions_in(STATUSES)[training],
        seconds,
        _CLOCKS.get(field, ""),
    )


def _means(groups: Ints, values: Floats, length: int) -> Floats:
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return sums(groups[known], values[known], length) / np.bincount(groups[known], minlength=length)


def _draw_grid(axes: Axes, turns: _TrainingRows, columns: Ints, edges: Floats) -> None:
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
        bar = axes.inset_axes((1.015, 0, 0.015, 1))
        beyond = "max" if top < np.nanmax(times) else "neither"
        axes.figure.colorbar(draw(times, "viridis_r", vmin=0, vmax=top), cax=bar, label=turns.clock, extend=beyond)


def _draw_failures(axes: Axes, turns: _TrainingRows) -> None:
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
