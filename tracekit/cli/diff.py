"""`tracekit diff`: what differs between two traces. The comparison is imported late, to keep `--help` quick."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from tracekit.cli.console import (
    MOST_CURVES,
    AsJson,
    heading,
    line,
    out,
    plain,
    print_json,
    sparkline,
    split_threshold,
    table,
)
from tracekit.units import measured, points, squared_points
from tracekit.wording import counted, duration, listed, number, shortened

if TYPE_CHECKING:
    from tracekit.comparison.curves import CurveDiff, Gate
    from tracekit.comparison.traces import Diff
    from tracekit.statistics.fleet import Spread
    from tracekit.statistics.rounds import Costs, Turnout

_MOST_FIELDS = 16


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
    from tracekit.comparison import diff

    limits = [split_threshold("--max-mse", text) for text in max_mse or []]
    found = diff(a, b)
    gates = [found.gate(metric, limit) for metric, limit in limits]
    passed = all(gate.passed for gate in gates) if gates else found.same
    if as_json:
        print_json({**found.to_dict(), "gates": [asdict(gate) for gate in gates], "passed": passed})
    else:
        out.print(f"A: {plain(a)}\nB: {plain(b)}", soft_wrap=True)
        _print_fleets(found)
        _print_participation(found)
        print_curves(found, asked=True)
        _print_context(found)
        _print_verdict(found, gates)
    raise typer.Exit(0 if passed else 1)


def _print_fleets(diff: "Diff") -> None:
    from tracekit.statistics.fleet import TITLES
    from tracekit.statistics.summary import describe_estimates

    fleet = diff.clients
    if not fleet.count.a and not fleet.count.b:
        return
    if fleet.count.a == fleet.count.b == fleet.matched:
        heading(f"Clients: {fleet.matched:,} in each, with the same ids")
    else:
        heading(f"Clients: {fleet.count.a:,} in A, {fleet.count.b:,} in B, {fleet.matched:,} ids in both")
    rows = [
        [TITLES[name], _spread(value.a, fleet.count.a), _spread(value.b, fleet.count.b), number(value.distance)]
        for name, value in fleet.values.items()
        if name != "label_skew"
    ]
    if "label_skew" in fleet.values:
        skews = ("unknown" if skew is None else f"{skew:.3f}" for skew in (fleet.label_skew.a, fleet.label_skew.b))
        rows.append(["label skew", *skews, number(fleet.values["label_skew"].distance)])
    if rows:
        table(["", "A: mean (range)", "B: mean (range)", "distance"], rows, text=(0, 1, 2))
        line("The distance is the earth mover's, between the two fleets' distributions.", "dim")
    if fleet.pooled_distance is not None:
        line(f"The pooled label mixes are {fleet.pooled_distance:.3f} apart (0 is equal, 1 disjoint).")
    if mix := fleet.mix_distance:
        line(f"A client's mixes in A and B are {mix.mean:.3f} apart on average, {mix.max:.3f} at most.")
    for side, clients in fleet.estimated_mixes.items():
        if clients:
            line(describe_estimates(clients, f" in {side}"))


def _spread(spread: "Spread | None", clients: int) -> str:
    if spread is None:
        return "unknown"
    reach = "" if spread.min == spread.max else f" ({number(spread.min)} to {number(spread.max)})"
    return number(spread.mean) + reach + (f", {clients - spread.known:,} unknown" if spread.known < clients else "")


def _print_participation(diff: "Diff") -> None:
    if not diff.participation:
        return
    heading("Participation")
    rows = (
        [phase, _turnout(found.a), _turnout(found.b), _overlap(found.overlap)]
        for phase, found in diff.participation.items()
    )
    table(["", "A", "B", "same picks"], rows, text=(0, 1, 2))


def _overlap(share: float | None) -> str:
    if share is None:
        return "-"
    # Never rounded up to 100%, which would contradict the list of differences.
    return "100%" if share == 1 else f"{min(share, 0.999):.1%}"


def _turnout(turnout: "Turnout | None") -> str:
    if turnout is None:
        return "none"
    failed = sum(turnout.statuses.values()) - turnout.statuses["ok"]
    return f"{number(turnout.per_round.mean)} a round" + (f", {failed:,} failed" if failed else "")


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
        rows = []
        for name, curve in shown.items():
            values = [measured(value, curve.unit) for value in (curve.best.a, curve.best.b, curve.last.a, curve.last.b)]
            rows.append([name, *(_distances(curve) if distances else []), *values])
        table(["", *(["MSE", "mean gap"] if distances else []), "best A", "best B", "last A", "last B"], rows)
        if len(diff.metrics) > len(shown):
            line(f"There are {len(diff.metrics) - len(shown):,} more; `tracekit diff --json` has them all.")
        if distances and any(curve.unit for curve in shown.values()):
            line("The gap is B minus A. For accuracies it is in points, the MSE in points².", "dim")
        elif distances:
            line("The gap is B minus A.", "dim")
        scaled = next((name for name, curve in shown.items() if curve.unit == "fraction" and curve.mse), None)
        if asked and scaled:
            line(f"--json and a bare --max-mse use the metric's own unit: {shown[scaled].mse:.4g} for {scaled}.", "dim")
            line(f"For a limit in the table's points², write --max-mse {scaled}=2pt.", "dim")
    notes: dict[str, list[str]] = {}
    for name, curve in shown.items():
        for note in curve.notes:
            notes.setdefault(note, []).append(name)
    for note, metrics in notes.items():
        line(note if len(metrics) == len(shown) else f"{listed(metrics, 3)}: {note}")
    for side, alone in diff.unpaired_metrics.items():
        if alone:
            line(f"Only {side} has {listed(alone, 6)}.")


def _distances(curve: "CurveDiff") -> list[str]:
    if curve.mse is None or curve.mean_gap is None:
        return ["-", "-"]
    return [number(squared_points(curve.mse, curve.unit)), number(points(curve.mean_gap, curve.unit), signed=True)]


def _print_context(diff: "Diff") -> None:
    costs_a, costs_b = _costs(diff.costs.a), _costs(diff.costs.b)
    rows = [[name, costs_a[name], costs_b[name]] for name in costs_a if costs_a[name] != "-" or costs_b[name] != "-"]
    aligned = [side["values"] for side in (diff.alignment.a, diff.alignment.b)]
    if any(aligned):
        cells = (f"{sparkline(side, 12)} mean {number(sum(side) / len(side))}" if side else "-" for side in aligned)
        rows.append(["update alignment", *cells])
    for name, pair in list(diff.provenance.items())[:_MOST_FIELDS]:
        rows.append([shortened(name, 24), _field(pair.a), _field(pair.b)])
    if rows:
        heading("Shown only: clocks, traffic and provenance")
        table(["", "A", "B"], rows, text=(0, 1, 2))
    if len(diff.provenance) > _MOST_FIELDS:
        line(f"--json has {len(diff.provenance) - _MOST_FIELDS:,} more.")


def _costs(costs: "Costs") -> dict[str, str]:
    return {
        "time": duration(costs.seconds),
        "simulated time": duration(costs.simulated_seconds),
        "sent to clients": "-" if costs.bytes_down is None else decimal(costs.bytes_down),
        "received": "-" if costs.bytes_up is None else decimal(costs.bytes_up),
    }


def _field(value: object) -> str:
    if isinstance(value, list):
        return shortened(", ".join(value), 100) or "none"
    return "-" if value is None else shortened(str(value), 26)


def _print_verdict(diff: "Diff", gates: "list[Gate]") -> None:
    if diff.same:
        heading("Same: client values, participation, statuses and metrics all agree.")
    else:
        heading("Different (--max-mse alone decides the exit status)" if gates else "Different")
        rows = ([shortened(d.what, 60), counted(d.count, d.unit), d.example] for d in diff.differences)
        table(["what", "where", "for example"], rows, text=(0, 2))
    if gates:
        out.print()
    for gate in gates:
        verdict, style = ("Passed", "bold green") if gate.passed else ("Failed", "bold red")
        out.print(plain(f"{verdict}: {gate.metric}: {gate.reason}."), style=style, soft_wrap=True)
