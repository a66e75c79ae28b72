"""Clients side by side in the terminal, each with its label mix as a row of bars."""

from string import ascii_letters

import numpy as np
from rich.cells import cell_len

from tracekit.cli.console import out, plain
from tracekit.cli.drawing import bar, heading, line, table
from tracekit.format.trace import Trace
from tracekit.statistics.fleet import client_figures
from tracekit.statistics.grids import MixGrid, evenly_by_volume, mix_grid
from tracekit.statistics.labels import Floats, mixes_of
from tracekit.wording import shortened

_MIX_WIDTH = 26
_COLUMNS = {"volume": "volume", "batch_size": "batch", "epochs": "epochs"}


def print_clients(trace: Trace, most: int) -> None:
    mixes = mixes_of(trace)
    figures = client_figures(trace, mixes)
    shown = evenly_by_volume(figures["volume"].values, most)
    if not len(shown):
        return
    sample = f"{len(shown):,} of {len(trace.clients):,} clients, from the largest to the smallest"
    heading("Clients" if len(shown) == len(trace.clients) else sample)
    names = _COLUMNS if mixes.skew is not None else _COLUMNS | {"distinct_labels": "labels"}
    known = {name: title for name, title in names.items() if not np.isnan(figures[name].values[shown]).all()}
    header = ["client", *known.values()]
    rows = [[shortened(plain(trace.ids[i]), 13), *(figures[name].text(i, "?") for name in known)] for i in shown]
    if mixes.skew is None:
        table(header, rows)
        return
    grid = mix_grid(mixes, shown, _MIX_WIDTH)
    cell = max(min(_MIX_WIDTH // len(grid.columns), 8), 1)
    titles, legend = _titles(grid, cell)
    used = 2 + sum(max(cell_len(text) for text in column) + 2 for column in zip(header, *rows, strict=True))
    room = min(max(out.width - used - cell * len(grid.columns) - len("   ~100%") - 2, 5), 24)
    for row, client, shares in zip(rows, shown, grid.shares, strict=True):
        if not mixes.weights[client]:
            row += ["", ""]
            continue
        mix = {label: share * mixes.counted[client] for label, share in mixes.of(client).items()}
        inexact = bool(mixes.doubts[client])
        row += [_bars(shares, cell, inexact), _commonest(mix, room, inexact and bool(mixes.counted[client] == 1))]
    estimated = bool(mixes.estimated)
    top = {mixes.names[mixes.ranked[0]]: mixes.pooled.max()}
    pooled = ["(pooled)", *[""] * len(known), _bars(grid.pooled, cell, estimated), _commonest(top, room, estimated)]
    table([*header, titles, "commonest"], [*rows, pooled], text=(0, len(header)))
    unsure = ", ? is not counted" * estimated
    line(f"Bars are label shares, scaled to each row's largest; · is none{unsure}. {legend}".strip(), "dim")


def _bars(shares: Floats, cell: int, inexact: bool) -> str:
    marks = (bar(share / shares.max()) for share in shares)
    absent = "?" if inexact else "·"
    return "".join((absent if mark == "·" else mark * max(cell - 1, 1)).ljust(cell) for mark in marks).rstrip()


def _titles(grid: MixGrid, cell: int) -> tuple[str, str]:
    """The line above the bars, and what is needed to read it."""
    names = [plain(column[0]) for column in grid.columns]
    if len(grid.columns[0]) > 1:
        first, last = shortened(names[0], 6), shortened(plain(grid.columns[-1][-1]), 6)
        return f"{first} … {last}", f"Each bar sums {len(grid.columns[0]):,} neighbouring labels."
    if all(name.isascii() and 0 < len(name.strip()) == len(name) <= max(cell - 1, 1) for name in names):
        return "".join(name.ljust(cell) for name in names).rstrip(), ""
    keys = ascii_letters[: len(names)]
    legend = ", ".join(f"{key}={shortened(name, 24)}" for key, name in zip(keys, names, strict=True))
    return "".join(key.ljust(cell) for key in keys).rstrip(), f"Labels: {legend}."


def _commonest(mix: dict[str, float], width: int, estimate: bool) -> str:
    label, share = max(mix.items(), key=lambda entry: entry[1])
    percent = f"{'~' * estimate}{share:.0%}" if share >= 0.01 else "<1%"
    return f"{shortened(plain(label), width)} {percent:>4}"
