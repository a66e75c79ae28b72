"""What a study keeps of each run, and which metric it goes by."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.errors import TracekitError
from tracekit.format.columns import Choice, expect
from tracekit.format.trace import Curve, Trace
from tracekit.schema import Run
from tracekit.statistics.metrics import converted, higher_is_better, is_accuracy, is_duration, unit_of

_GROUPS = ("central", "evaluate", "train")


@dataclass(frozen=True)
class Outcome:
    """One run of one arm."""

    path: str
    source: str
    """The trace that it was built from."""
    run: Run
    curves: Mapping[str, Curve]
    final: float
    """The metric's mean over the last tenth of the rounds, which is steadier than its last value."""
    worst_client: float | None
    """The same for the client that did worst in federated evaluation, if there was any, and worse is known."""

    def has_curves_of(self, other: "Outcome") -> bool:
        """Whether both runs have the same curve of every metric but times, to the last digit."""
        return self.curves.keys() == other.curves.keys() and all(
            np.array_equal(curve, other.curves[name], equal_nan=True)
            for name, curve in self.curves.items()
            if not is_duration(name)
        )


def choose_metric(wanted: str | None, names: Collection[str], recorded: Collection[str] = ()) -> str:
    """One of the curves `names`: central if there is one, else federated. By default an accuracy, else a loss.

    Among those, one that was also `recorded` comes first, so that the recorded run can be the reference.
    """
    found = [name for name in names if wanted in (None, name, name.partition(".")[2])]
    if not names:
        raise TracekitError("The runs report no metric, so there is nothing to compare. Have the app evaluate.")
    if not found:
        raise TracekitError(f"--metric: the runs have no curve {wanted!r}. Choose from {', '.join(list(names)[:20])}.")

    def preference(name: str) -> tuple[bool | int | str, ...]:
        group, _, short = name.partition(".")
        kind = 0 if is_accuracy(name) else 1 if "loss" in short.lower() else 2
        return group == "train", kind == 2, name not in recorded, kind, _GROUPS.index(group), short != "accuracy", name

    return min(found, key=preference)


def outcome(trace: Trace, path: str, source: str, metric: str) -> Outcome:
    if metric not in trace.curves:
        raise TracekitError(f"The run {path} has no curve {metric}, though other runs do. Choose another --metric.")
    rounds, values = trace.curves[metric]
    late = rounds > rounds[-1] - max(rounds[-1] // 10, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        return Outcome(path, source, trace.run, trace.curves, float(values[late].mean()), _worst_client(trace, metric))


def _clients_name(metric: str, names: Sequence[str]) -> str | None:
    """What the clients call `metric`. Apps often say `accuracy` on the server and `eval_acc` on a client."""
    short = metric.partition(".")[2]
    if short in names:
        return short
    for kind in ("acc", "loss"):
        alike = [name for name in names if kind in name.lower()]
        if kind in short.lower() and len(alike) == 1:
            return alike[0]
    return None


def _worst_client(trace: Trace, metric: str) -> float | None:
    table, rounds = trace.client_round_table, trace.round_table
    metrics = table.maps("metrics")
    values, rows = expect(metrics.values, Choice).numbers("number"), metrics.owners
    usable = values.mask & table.text("phase").equals("evaluate")[rows]
    name = _clients_name(metric, [metrics.keys.names[code] for code in np.unique(metrics.keys.codes[usable])])
    higher = higher_is_better(metric)
    if name is None or higher is None:
        return None
    usable &= metrics.keys.equals(name)
    rows = rows[usable]
    when, who = rounds.numbers("round").values[rounds.lists("clients").owners][rows], table.text("id").codes[rows]
    own = Curve(when, values.values[usable])
    scores = converted(own, unit_of(name, own.values), unit_of(metric, trace.curves[metric].values)).values
    late = when > when[-1] - max(when[-1] // 10, 1)
    turns = np.bincount(who[late])
    means = np.bincount(who[late], scores[late])[turns > 0] / turns[turns > 0]
    worst = float(means.min() if higher else means.max())
    return worst if math.isfinite(worst) else math.nan
