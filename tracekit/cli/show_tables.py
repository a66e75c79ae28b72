"""The parts of `tracekit show`'s output other than the table of clients."""

from pathlib import Path

from tracekit.cli.console import out, plain
from tracekit.cli.drawing import MOST_CURVES, heading, line, sparkline, table
from tracekit.format.trace import Trace
from tracekit.statistics import Summary
from tracekit.statistics.descriptions import describe_origins, describe_rounds, describe_run, describe_size
from tracekit.statistics.fleet import TITLES
from tracekit.statistics.rounds import STATUSES, round_numbers, status_counts
from tracekit.statistics.targets import Arrival
from tracekit.wording import counted, duration, listed, measured, number, shortened

_ARROWS = {True: " ↑", False: " ↓", None: ""}


def print_run(path: Path, summary: Summary) -> None:
    out.print(plain(f"{path}: {describe_size(summary)}"), style="bold", soft_wrap=True)
    if summary.run["finished"] is False:
        line("Unfinished: the run is still going, or was stopped. Every finished round is here.", "yellow")
    table(["", ""], describe_run(summary).items(), text=(0, 1))


def print_fleet(summary: Summary) -> None:
    if not summary.clients:
        return
    heading("Fleet")
    rows = [
        [TITLES[name], *map(number, (s.min, s.median, s.mean, s.max)), number(summary.clients - s.known)]
        for name, s in summary.values.items()
        if name != "label_skew"
    ]
    header = ["", "min", "median", "mean", "max", "unknown"]
    if rows:
        width = len(header) - all(row[-1] == "0" for row in rows)
        table(header[:width], (row[:width] for row in rows))
    if summary.label_skew is not None:
        known = summary.values["label_skew"].known
        about = "about " * bool(summary.estimated_mixes)
        among = f" among the {counted(known, 'client')} with a known mix" * (known < summary.clients)
        line(f"Label skew {about}{summary.label_skew:.3f}{among} (0: all have one mix; near 1: none share a label).")
    unknown = [TITLES[name] for name in ("batch_size", "epochs") if name not in summary.values]
    unknown += ["volume"] * (summary.samples is None)
    if unknown := unknown + ["label counts"] * (summary.label_skew is None):
        line(f"Unknown for every client: {', '.join(unknown)}.")
    if summary.optimizers:
        line(f"Optimizer: {listed([f'{name} ({count:,})' for name, count in summary.optimizers.items()], 4)}.")
    for sentence in describe_origins(summary):
        line(sentence)


def print_rounds(summary: Summary) -> None:
    sentences = describe_rounds(summary)
    if sentences or summary.participation:
        heading("Rounds")
    rows = []
    for phase, turnout in summary.participation.items():
        picked, seconds = turnout.per_round, turnout.seconds
        rows.append(
            [
                phase,
                number(picked.min) + f" to {number(picked.max)}" * (picked.min != picked.max),
                *map(number, turnout.statuses.values()),
                duration(seconds.median if seconds else None),
                duration(seconds.max if seconds else None),
            ]
        )
    if rows:
        table(["", "a round", *STATUSES, "median compute", "longest"], rows)
    for sentence in sentences:
        line(sentence)


def print_metrics(trace: Trace, summary: Summary) -> None:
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
            line(
                f"{name} is NaN or infinite (!) in {curve.not_finite:,} of {counted(curve.rounds, 'round')}.", "yellow"
            )
    if aligned:
        line(f"Alignment averages {number(sum(aligned) / len(aligned))}: 1 for unrelated updates, K if K agree.", "dim")
    for arrival in summary.targets:
        line(_arrival(arrival, summary), "bold")


def _arrival(arrival: Arrival, summary: Summary) -> str:
    curve = summary.metrics[arrival.metric]
    target = f"{arrival.metric} {'≥' if arrival.rising else '≤'} {measured(arrival.target, curve.unit)}"
    if arrival.round is None:
        return f"{target}: not reached."
    times = ((arrival.seconds, ""), (arrival.simulated_seconds, " simulated"))
    after = " and ".join(f"{duration(seconds)}{clock}" for seconds, clock in times if seconds is not None)
    return f"{target}: reached in round {arrival.round}{f', after {after}' if after else ''}."


def print_each_round(trace: Trace, summary: Summary) -> None:
    if not len(trace.rounds):
        return
    numbers, counts = round_numbers(trace).tolist(), status_counts(trace, "train")
    columns = {"round": [number(n) for n in numbers]}
    if counts.any():
        columns["picked"] = [number(n) for n in counts.sum(axis=1).tolist()]
        columns["failed"] = [number(n) for n in counts[:, 1:].sum(axis=1).tolist()]
    for title, field in (("seconds", "seconds"), ("simulated", "simulated_seconds")):
        if (column := trace.round_table.numbers(field)).mask.any():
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
