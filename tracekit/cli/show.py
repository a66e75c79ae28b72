"""`tracekit show`: a trace at a glance. The statistics are imported where they are used, to keep `--help` quick."""

from pathlib import Path
from string import ascii_letters
from typing import TYPE_CHECKING, Annotated

import typer
from rich.cells import cell_len

from tracekit.cli.console import (
    MOST_CURVES,
    AsJson,
    bar,
    heading,
    line,
    out,
    plain,
    print_json,
    sparkline,
    split_threshold,
    table,
)
from tracekit.units import measured
from tracekit.wording import counted, duration, listed, number, shortened

if TYPE_CHECKING:
    from tracekit.format.trace import Trace
    from tracekit.statistics.fleet import Floats, MixGrid
    from tracekit.statistics.rounds import Arrival
    from tracekit.statistics.summary import Summary

_ARROWS = {True: " ↑", False: " ↓", None: ""}
_MIX_WIDTH = 26


def command(
    path: Annotated[Path, typer.Argument(metavar="TRACE", help="The trace. It may still be being written.")],
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METRIC=X",
            help="Give the round and the time at which the metric first reached X, as in accuracy=80% or loss=0.5. "
            "May be repeated.",
        ),
    ] = None,
    clients: Annotated[int, typer.Option(min=0, help="List at most this many clients.")] = 20,
    by_round: Annotated[bool, typer.Option("--by-round", help="Also list every round.")] = False,
    as_json: AsJson = False,
) -> None:
    """Summarize a trace: its clients and their label mixes, its rounds and its curves."""
    from tracekit.format import load
    from tracekit.statistics.summary import describe_run, describe_size, summarize

    targets = [split_threshold("--target", text) for text in target or []]
    trace = load(path)
    summary = summarize(trace, targets)
    if as_json:
        print_json(summary.to_dict())
        return
    out.print(plain(f"{path}: {describe_size(summary)}"), style="bold", soft_wrap=True)
    if summary.run["finished"] is False:
        line("Unfinished: the run is still going, or was stopped. Every finished round is here.", "yellow")
    table(["", ""], describe_run(summary).items(), text=(0, 1))
    _print_fleet(summary)
    _print_clients(trace, clients)
    _print_rounds(summary)
    _print_metrics(trace, summary)
    if by_round:
        _print_each_round(trace, summary)


def _print_fleet(summary: "Summary") -> None:
    from tracekit.statistics.fleet import SETTINGS, TITLES
    from tracekit.statistics.summary import describe_origins

    if not summary.clients:
        return
    heading("Fleet")
    rows = [
        [TITLES[name], *map(number, (s.min, s.median, s.mean, s.max)), number(summary.clients - s.known)]
        for name, s in summary.values.items()
        if name != "label_skew"
    ]
    header = ["", "min", "median", "mean", "max"]
    if any(row[-1] != "0" for row in rows):
        header.append("unknown")
    if rows:
        table(header, (row[: len(header)] for row in rows))
    if summary.label_skew is not None:
        known = summary.values["label_skew"].known
        about = "about " if summary.estimated_mixes else ""
        among = f" among the {counted(known, 'client')} with a known mix" if known < summary.clients else ""
        line(f"Label skew {about}{summary.label_skew:.3f}{among} (0: all have one mix; near 1: none share a label).")
    wanted: dict[str, object] = {TITLES[name]: summary.values.get(name) for name in SETTINGS}
    wanted |= {"volume": summary.samples, "label counts": summary.label_skew}
    if unknown := [title for title, value in wanted.items() if value is None]:
        line(f"Unknown for every client: {', '.join(unknown)}.")
    if summary.optimizers:
        line(f"Optimizer: {listed([f'{name} ({count:,})' for name, count in summary.optimizers.items()], 4)}.")
    for sentence in describe_origins(summary):
        line(sentence)


def _print_clients(trace: "Trace", most: int) -> None:
    """Print clients side by side, each with its label mix as a row of bars."""
    from tracekit.statistics.fleet import SETTINGS, TITLES, fleet_values, mix_grid

    fleet = fleet_values(trace)
    mixes = fleet.mixes
    shown, known = fleet.sample(most)
    if not len(shown):
        return
    sample = f"{len(shown):,} of {len(trace.clients):,} clients, from the largest to the smallest"
    heading("Clients" if len(shown) == len(trace.clients) else sample)
    wanted = ["volume", *SETTINGS, "distinct_labels"] if mixes.skew is None else ["volume", *SETTINGS]
    names = [name for name in wanted if name in known]
    # One word a column leaves room for the bars.
    header = ["client", *(TITLES[name].removeprefix("distinct ").removesuffix(" size") for name in names)]
    rows = [[shortened(plain(trace.ids[i]), 13), *(known[name].text(i, "?") for name in names)] for i in shown]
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
        inexact = bool(mixes.precision[client])
        row += [_bars(shares, cell, inexact), _commonest(mix, room, inexact and bool(mixes.counted[client] == 1))]
    estimated = bool(mixes.estimated)
    top = {mixes.names[mixes.ranked[0]]: mixes.pooled.max()}
    pooled = ["(pooled)", *[""] * len(names), _bars(grid.pooled, cell, estimated), _commonest(top, room, estimated)]
    table([*header, titles, "commonest"], [*rows, pooled], text=(0, len(header)))
    unsure = ", ? is not counted" if estimated else ""
    line(f"Bars are label shares, scaled to each row's largest; · is none{unsure}. {legend}".strip(), "dim")


def _bars(shares: "Floats", cell: int, inexact: bool) -> str:
    marks = (bar(share / shares.max()) for share in shares)
    absent = "?" if inexact else "·"
    return "".join((absent if mark == "·" else mark * max(cell - 1, 1)).ljust(cell) for mark in marks).rstrip()


def _titles(grid: "MixGrid", cell: int) -> tuple[str, str]:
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
    percent = f"{'~' if estimate else ''}{share:.0%}" if share >= 0.01 else "<1%"
    return f"{shortened(plain(label), width)} {percent:>4}"


def _print_rounds(summary: "Summary") -> None:
    from tracekit.statistics.rounds import STATUSES
    from tracekit.statistics.summary import describe_rounds

    sentences = describe_rounds(summary)
    if sentences or summary.participation:
        heading("Rounds")
    rows = []
    for phase, turnout in summary.participation.items():
        picked, seconds = turnout.per_round, turnout.seconds
        reach = number(picked.min) if picked.min == picked.max else f"{number(picked.min)} to {number(picked.max)}"
        times = [duration(seconds.median), duration(seconds.max)] if seconds else ["-", "-"]
        rows.append([phase, reach, *map(number, turnout.statuses.values()), *times])
    if rows:
        table(["", "a round", *STATUSES, "median compute", "longest"], rows)
    for sentence in sentences:
        line(sentence)


def _print_metrics(trace: "Trace", summary: "Summary") -> None:
    aligned, shown = summary.alignment["values"], list(summary.metrics.items())[:MOST_CURVES]
    if not shown and not aligned:
        return
    heading("Curves")
    rows = [
        [
            shortened(name, 60) + _ARROWS[curve.higher_is_better],
            sparkline(trace.curves[name].values.tolist()),
            measured(curve.best, curve.unit),
            number(curve.best_round),
            measured(curve.last, curve.unit),
        ]
        for name, curve in shown
    ]
    if aligned:
        rows.append(["update alignment", sparkline(aligned), "", "", number(aligned[-1])])
    table(["", "", "best", "in round", "last"], rows)
    if len(summary.metrics) > len(shown):
        line(f"There are {len(summary.metrics) - len(shown):,} more; --json has them all.")
    if unknown := [name for name, curve in shown if curve.higher_is_better is None]:
        line(f"No best value for {listed(unknown, 3)}: the name does not tell which way is better.", "dim")
    for name, curve in shown:
        if curve.not_finite:
            rounds = counted(curve.rounds, "round")
            line(f"{name} is NaN or infinite (!) in {curve.not_finite:,} of {rounds}.", "yellow")
    if aligned:
        line(f"Alignment averages {number(sum(aligned) / len(aligned))}: 1 for unrelated updates, K if K agree.", "dim")
    for arrival in summary.targets:
        line(_arrival(arrival, summary), "bold")


def _arrival(arrival: "Arrival", summary: "Summary") -> str:
    curve = summary.metrics[arrival.metric]
    target = f"{arrival.metric} {'≥' if arrival.rising else '≤'} {measured(arrival.target, curve.unit)}"
    if arrival.round is None:
        return f"{target}: not reached."
    times = ((arrival.seconds, ""), (arrival.simulated_seconds, " simulated"))
    after = " and ".join(f"{duration(seconds)}{clock}" for seconds, clock in times if seconds is not None)
    return f"{target}: reached in round {arrival.round}{f', after {after}' if after else ''}."


def _print_each_round(trace: "Trace", summary: "Summary") -> None:
    from tracekit.statistics.rounds import round_numbers, status_counts

    if not len(trace.rounds):
        return
    numbers, counts = round_numbers(trace).tolist(), status_counts(trace, "train")
    columns = {"round": [number(n) for n in numbers]}
    if counts.any():
        columns["picked"] = [number(n) for n in counts.sum(axis=1).tolist()]
        columns["failed"] = [number(n) for n in counts[:, 1:].sum(axis=1).tolist()]
    for title, field in (("seconds", "seconds"), ("simulated", "simulated_seconds")):
        column = trace.round_table.numbers(field)
        if column.mask.any():
            columns[title] = [number(value) for value in column.read()]
    if aligned := dict(zip(summary.alignment["rounds"], summary.alignment["values"], strict=True)):
        columns["alignment"] = [number(aligned.get(n)) for n in numbers]
    for name, curve in summary.metrics.items():
        title = shortened(name, 24)
        if sum(max(len(other), 6) + 2 for other in [*columns, title]) > out.width:
            break
        values = dict(zip(*(part.tolist() for part in trace.curves[name]), strict=True))
        columns[title] = [measured(values.get(n), curve.unit) for n in numbers]
    heading("Each round")
    table(list(columns), zip(*columns.values(), strict=True), text=())
