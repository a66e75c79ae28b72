"""`tracekit diff`: what differs between two traces."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracekit.cli.console import AsJson, out, plain, print_json
from tracekit.cli.drawing import MOST_CURVES, heading, line, table
from tracekit.cli.thresholds import split_threshold
from tracekit.wording import listed, measured, number

if TYPE_CHECKING:
    from tracekit.comparison import CurveDiff, Diff


def command(
    a: Annotated[Path, typer.Argument(help="The reference trace.")],
    b: Annotated[Path, typer.Argument(help="The trace to compare with it.")],
    max_mse: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METRIC=X",
            help="Let this limit alone decide the exit status. X is in the unit that A keeps the metric in, squared, "
            "or in the table's squared points, as in accuracy=2pt. Missing rounds fail. May be repeated.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare two traces' clients, participation and curves. A is the reference.

    Exits with 0 if they are the same, 1 if not, and 2 on trouble. Clocks, bytes and provenance are only shown.
    """
    from tracekit.cli.diff_tables import print_context, print_fleets, print_participation, print_verdict
    from tracekit.comparison import diff

    limits = [split_threshold("--max-mse", text) for text in max_mse or []]
    found = diff(a, b)
    gates = [found.gate(metric, limit) for metric, limit in limits]
    passed = all(gate.passed for gate in gates) if gates else found.same
    if as_json:
        print_json({**found.to_dict(), "gates": [asdict(gate) for gate in gates], "passed": passed})
    else:
        out.print(f"A: {plain(a)}\nB: {plain(b)}", soft_wrap=True)
        print_fleets(found)
        print_participation(found)
        print_curves(found, asked=True)
        print_context(found)
        print_verdict(found, gates)
    raise typer.Exit(0 if passed else 1)


def print_curves(diff: "Diff", *, names: tuple[str, str] = ("A", "B"), asked: bool = False) -> None:
    """Print the curves' table. An MSE and a gap that are no fidelity figure appear only if the user `asked`."""
    if not (diff.metrics or diff.unpaired_metrics.a or diff.unpaired_metrics.b):
        return
    a, b = names
    heading("Curves" if names == ("A", "B") else f"Curves (A is the {a}, B the {b})")
    shown = dict(list(diff.metrics.items())[:MOST_CURVES])
    distances = asked or not diff.caveat
    if shown:
        if diff.caveat:
            line(f"Not a measure of fidelity: {diff.caveat}.", "yellow")
        header = ["", *["MSE", "mean gap"] * distances, "best A", "best B", "last A", "last B"]
        table(header, ([name, *_cells(curve, distances)] for name, curve in shown.items()))
        if len(diff.metrics) > len(shown):
            line(f"There are {len(diff.metrics) - len(shown):,} more; `tracekit diff --json` has them all.")
        if distances:
            points = ". For accuracies it is in points, the MSE in points²"
            line(f"The gap is B minus A{points * any(curve.unit for curve in shown.values())}.", "dim")
        kept = next(
            ((name, curve.mse) for name, curve in shown.items() if curve.unit == "fraction" and curve.mse), None
        )
        if asked and kept:
            line(f"--json and a bare --max-mse use the metric's own unit: {kept[1]:.4g} for {kept[0]}.", "dim")
            line(f"For a limit in the table's points², write --max-mse {kept[0]}=2pt.", "dim")
    notes: dict[str, list[str]] = {}
    for name, curve in shown.items():
        for note in curve.notes:
            notes.setdefault(note, []).append(name)
    for note, metrics in notes.items():
        line(note if len(metrics) == len(shown) else f"{listed(metrics, 3)}: {note}")
    for side, alone in (("A", diff.unpaired_metrics.a), ("B", diff.unpaired_metrics.b)):
        if alone:
            line(f"Only {side} has {listed(alone, 6)}.")


def _cells(curve: "CurveDiff", distances: bool) -> list[str]:
    from tracekit.statistics import display_scale

    values = [measured(value, curve.unit) for value in (curve.best.a, curve.best.b, curve.last.a, curve.last.b)]
    if not distances:
        return values
    if curve.mse is None or curve.mean_gap is None:
        return ["-", "-", *values]
    scale = display_scale(curve.unit)
    return [number(curve.mse * scale**2), number(curve.mean_gap * scale, signed=True), *values]
