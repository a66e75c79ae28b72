"""The comparison of two whole traces."""

from dataclasses import asdict, dataclass
from typing import Any

from tracekit.comparison.curves import CurveDiff, Pair, comparable, compare_curves
from tracekit.comparison.differences import Difference
from tracekit.comparison.fleets import FleetDiff, compare_fleets
from tracekit.comparison.gates import Gate, judge
from tracekit.comparison.rounds import ParticipationDiff, compare_rounds
from tracekit.errors import TracekitError, public
from tracekit.files import PathLike
from tracekit.format import as_trace
from tracekit.format.trace import Trace
from tracekit.statistics.metrics import find_metric
from tracekit.statistics.rounds import Costs, alignment, costs, round_numbers


@dataclass(frozen=True)
class Diff:
    """What differs between traces A and B. Only `differences` decides whether they are the same."""

    differences: list[Difference]
    clients: FleetDiff
    participation: dict[str, ParticipationDiff]
    metrics: dict[str, CurveDiff]
    """The curves that both traces have."""
    unpaired_metrics: Pair[list[str]]
    """The curves that only one has."""
    caveat: str | None
    """Why `metrics` are no fidelity figure, if they are none."""
    incomplete: str | None
    """Which run is unfinished, or which of A's last rounds B never reached. No limit passes then."""
    alignment: Pair[dict[str, list[float]]]
    """Each trace's update alignment, as `rounds` and `values`."""
    costs: Pair[Costs]
    provenance: dict[str, Pair[Any]]
    """The fields of the run that differ."""

    @property
    def same(self) -> bool:
        return not self.differences

    @public
    def gate(self, metric: str, max_mse: float | str) -> Gate:
        """Whether the curves of `metric` are within `max_mse`. That is in A's own unit, or in squared points as "2pt".

        Missing rounds fail. Raises TracekitError if there is nothing to judge, or the limit cannot fail.
        """
        name = find_metric(metric, [*self.metrics, *self.unpaired_metrics.a, *self.unpaired_metrics.b])
        if name not in self.metrics:
            lacking = "B" if name in self.unpaired_metrics.a else "A"
            raise TracekitError(f"The MSE of {name} cannot be judged: trace {lacking} has no such curve.")
        return judge(name, self.metrics[name], max_mse, self.incomplete)

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain Python values, as `tracekit diff --json` prints it."""
        return {"same": self.same, **asdict(self)}


@public
def diff(a: Trace | PathLike, b: Trace | PathLike) -> Diff:
    """Compare two traces, or the traces in two files.

    Client values, participation, statuses and metrics count. Clocks, bytes, update norms and provenance do not, nor
    does the order of clients, labels or a round's rows.

    >>> diff(Trace([{"id": "a", "epochs": 1}]), Trace([{"id": "a", "epochs": 2}])).differences
    [Difference(what='epochs', count=1, unit='client', example='client a: 1 in A, 2 in B')]
    """
    a, b = as_trace(a), as_trace(b)
    fleet, in_clients = compare_fleets(a, b)
    participation, in_rounds = compare_rounds(a, b)
    aligned = (alignment(trace) for trace in (a, b))
    run_a, run_b = _provenance(a), _provenance(b)
    return Diff(
        differences=in_clients + in_rounds,
        clients=fleet,
        participation=participation,
        metrics={name: compare_curves(name, x, b.curves[name]) for name, x in a.curves.items() if name in b.curves},
        unpaired_metrics=Pair(*([name for name in x.curves if name not in y.curves] for x, y in ((a, b), (b, a)))),
        caveat=comparable(a, b),
        incomplete=_incomplete(a, b),
        alignment=Pair(*({"rounds": x.rounds.tolist(), "values": x.values.tolist()} for x in aligned)),
        costs=Pair(costs(a), costs(b)),
        provenance={
            key: Pair(run_a.get(key), run_b.get(key)) for key in run_a | run_b if run_a.get(key) != run_b.get(key)
        },
    )


def _incomplete(a: Trace, b: Trace) -> str | None:
    faults = [f"{side} is unfinished" for side, trace in (("A", a), ("B", b)) if trace.run.finished is False]
    last_a, last_b = (int(round_numbers(trace).max(initial=0)) for trace in (a, b))
    if last_b < last_a:
        faults.append(f"B ends at round {last_b:,} of {last_a:,}")
    return "; ".join(faults) or None


def _provenance(trace: Trace) -> dict[str, Any]:
    fields: dict[str, Any] = {"format_version": trace.format_version}
    for name, value in trace.run:
        fields |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return fields
