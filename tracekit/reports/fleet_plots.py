"""What the clients are like: their label mixes, and how each factor is distributed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from tracekit.reports.canvas import BLUE, WIDTH, label, plain_logarithms, whole_numbers
from tracekit.reports.page import Plot
from tracekit.statistics.descriptions import describe_estimates
from tracekit.statistics.fleet import TITLES
from tracekit.statistics.grids import MixGrid, evenly_by_volume, mix_grid
from tracekit.statistics.labels import Floats, Mixes
from tracekit.wording import counted, listed, number

NAMED_CLIENTS = 40
_DRAWN_CLIENTS = 200
_COLOURED_LABELS = 10
_DRAWN_LABELS = 100
_BARS = 10


def mix_plot(name: str, ids: Sequence[str], mixes: Mixes) -> list[Plot]:
    held = np.flatnonzero(mixes.weights)
    if not len(held):
        return []
    clients = held[evenly_by_volume(mixes.weights[held], _DRAWN_CLIENTS)]
    grid = mix_grid(mixes, clients, _DRAWN_LABELS)
    grid = replace(grid, shares=grid.shares * mixes.counted[clients, None])
    named = len(clients) <= NAMED_CLIENTS
    order = np.arange(len(clients)) if named else np.lexsort((-grid.shares.max(axis=1), grid.shares.argmax(axis=1)))
    clients, height = clients[order], 0.19 * len(clients) + 0.3 if named else 4.0
    figure = Figure((WIDTH, max(height + 1.1, 2.4)))
    (pooled, corner), (each, sizes) = figure.subplots(
        2, 2, width_ratios=(5, 1), height_ratios=(0.24, height), sharex="col"
    )
    corner.remove()
    (_stacked if len(grid.columns) <= _COLOURED_LABELS and len(grid.columns[0]) == 1 else _shaded)(
        pooled, each, grid, order
    )
    edges = np.arange(len(clients) + 1) - 0.5
    sizes.stairs(mixes.weights[clients], edges, orientation="horizontal", fill=True, color="#8c959f")
    sizes.set(xlabel="samples", yticks=[])
    whole_numbers(sizes.xaxis, 2)
    for axes in (each, sizes):
        axes.set_ylim(edges[-1], edges[0])
        if named:
            axes.hlines(edges, 0, 1, "white", linewidth=1.5, transform=axes.get_yaxis_transform())
    each.set_yticks(range(len(clients) * named), [label(ids[client]) for client in clients] if named else [])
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
        caption += (
            f" Drawn are {len(clients)} of {len(held):,} clients, evenly spaced in volume; “pooled” is all of them."
        )
    if len(held) < len(ids):
        caption += f" Left out, with no known labels: {counted(len(ids) - len(held), 'client')}."
    if len(grid.columns[0]) > 1:
        caption += f" Each column sums {len(grid.columns[0]):,} neighbouring labels."
    return [Plot(name, figure, caption)]


def _stacked(pooled: Axes, each: Axes, grid: MixGrid, order: Sequence[int] | np.ndarray) -> None:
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


def _shaded(pooled: Axes, each: Axes, grid: MixGrid, order: Sequence[int] | np.ndarray) -> None:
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
    known = {
        quantity: values
        for quantity in quantities
        if (values := [own for fleet in fleets if len(own := fleet[quantity][~np.isnan(fleet[quantity])])])
    }
    if not known:
        return []
    figure = Figure((min(WIDTH, 3.6 * len(known)), 2.4))
    row = figure.subplots(1, len(known), squeeze=False)[0]
    for axes, (quantity, values) in zip(row, known.items(), strict=True):
        _histogram(axes, values, whole=quantity != "label_skew")
        axes.set_xlabel("distance from pooled mix" if quantity == "label_skew" else TITLES[quantity])
    row[0].set_ylabel("clients")
    spread = f" Bars are means over {len(fleets)} fleets, with one standard deviation." if len(fleets) > 1 else ""
    return [Plot(name, figure, f"How many clients have each value, of those for which it is known.{spread}")]


def _histogram(axes: Axes, fleets: Sequence[Floats], *, whole: bool) -> None:
    distinct = np.unique(np.concatenate(fleets))
    low, high = distinct[0], distinct[-1]
    if whole and len(distinct) <= _BARS:
        counts = [np.bincount(np.searchsorted(distinct, values), minlength=len(distinct)) for values in fleets]
        edges, names = np.arange(len(distinct) + 1) - 0.5, [number(value) for value in distinct]
        axes.set_xticks(range(len(names)), names, rotation=90 if sum(len(name) + 1 for name in names) > 22 else 0)
        axes.set_xlim(-1, len(names))
    else:
        bins = _BARS if max(map(len, fleets)) < 200 else 2 * _BARS
        if not whole:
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
    axes.bar(edges[:-1] + widths / 2, mean, 0.88 * widths, color=BLUE)
    if len(fleets) > 1:
        spread = np.std(counts, axis=0, ddof=1)
        axes.errorbar(
            edges[:-1] + widths / 2, mean, (np.minimum(spread, mean), spread), fmt="none", color="black", lw=1
        )
    axes.grid(axis="y")
    whole_numbers(axes.yaxis, 5)
