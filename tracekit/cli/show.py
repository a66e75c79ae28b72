"""`tracekit show`: a trace at a glance."""

from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli.console import AsJson, print_json
from tracekit.cli.thresholds import split_threshold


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
    from tracekit.cli.client_table import print_clients
    from tracekit.cli.show_tables import print_each_round, print_fleet, print_metrics, print_rounds, print_run
    from tracekit.format import load
    from tracekit.statistics import summarize

    targets = [split_threshold("--target", text) for text in target or []]
    trace = load(path)
    summary = summarize(trace, targets)
    if as_json:
        print_json(summary.to_dict())
        return
    print_run(path, summary)
    print_fleet(summary)
    print_clients(trace, clients)
    print_rounds(summary)
    print_metrics(trace, summary)
    if by_round:
        print_each_round(trace, summary)
