"""The parts of `tracekit diff`'s output other than the curves."""

from collections.abc import Sequence

from rich.filesize import decimal

from tracekit.cli.console import out, plain
from tracekit.cli.drawing import heading, line, sparkline, table
from tracekit.comparison import Diff, Gate
from tracekit.statistics.descriptions import describe_estimates
from tracekit.statistics.fleet import TITLES, Spread
from tracekit.statistics.rounds import Costs, Turnout
from tracekit.wording import counted, duration, number, shortened

_MOST_FIELDS = 16


def print_fleets(diff: Diff) -> None:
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
    for side, clients in (("A", fleet.estimated_mixes.a), ("B", fleet.estimated_mixes.b)):
        if clients:
            line(describe_estimates(clients, f" in {side}"))


def _spread(spread: Spread | None, clients: int) -> str:
    if spread is None:
        return "unknown"
    reach = "" if spread.min == spread.max else f" ({number(spread.min)} to {number(spread.max)})"
    return number(spread.mean) + reach + (f", {clients - spread.known:,} unknown" if spread.known < clients else "")


def print_participation(diff: Diff) -> None:
    if not diff.participation:
        return
    heading("Participation")
    rows = (
        [phase, _turnout(found.a), _turnout(found.b), _overlap(found.overlap)]
        for phase, found in diff.participation.items()
    )
    table(["", "A", "B", "same picks"], rows, text=(0, 1, 2))


def _overlap(share: float | None) -> str:
    # Never rounded up to 100%, which would contradict the list of differences.
    return "-" if share is None else "100%" if share == 1 else f"{min(share, 0.999):.1%}"


def _turnout(turnout: Turnout | None) -> str:
    if turnout is None:
        return "none"
    failed = sum(turnout.statuses.values()) - turnout.statuses["ok"]
    return f"{number(turnout.per_round.mean)} a round" + (f", {failed:,} failed" if failed else "")


def print_context(diff: Diff) -> None:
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


def _costs(costs: Costs) -> dict[str, str]:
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


def print_verdict(diff: Diff, gates: Sequence[Gate]) -> None:
    if diff.same:
        heading("Same: client values, participation, statuses and metrics all agree.")
    else:
        heading("Different" + " (--max-mse alone decides the exit status)" * bool(gates))
        rows = ([shortened(d.what, 60), counted(d.count, d.unit), d.example] for d in diff.differences)
        table(["what", "where", "for example"], rows, text=(0, 2))
    if gates:
        out.print()
    for gate in gates:
        verdict, style = ("Passed", "bold green") if gate.passed else ("Failed", "bold red")
        out.print(plain(f"{verdict}: {gate.metric}: {gate.reason}."), style=style, soft_wrap=True)
