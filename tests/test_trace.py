import math

import pytest

from tracekit import Trace, TracekitError
from tracekit.schema import Client, Round, Run

CLIENTS = [
    Client(id="a", volume=3, label_counts={"cat": 2, "dog": 1}, custom={"on": True, "n": 1, "x": 1.0, "s": ""}),
    Client(id="", label_counts={}, changes=[{"round": 2, "epochs": 0, "origins": {"epochs": "partial"}}]),
    Client(id="c"),
]
ROUNDS = [
    Round(round=0, metrics={"central": {"accuracy": 0.1, "per class": [], "loss": math.inf}}),
    Round(round=2, metrics={"central": {"accuracy": 0.5}}, clients=[{"id": "a", "metrics": {"f": [1.0, 2.0]}}]),
]


def test_rows_come_back_from_columns_unchanged():
    run = Run(source="replay", factors=[], config={"secret": None, "lr": 0.1}, finished=False)
    trace = Trace(CLIENTS, ROUNDS, run)
    assert (list(trace.clients), list(trace.rounds), trace.run) == (CLIENTS, ROUNDS, run)
    assert [type(value) for value in trace.clients[0].custom.values()] == [bool, int, float, str]
    assert trace.clients[-1].volume is None


def test_curves_hold_scalar_metrics_of_the_rounds_that_have_them():
    curves = Trace(CLIENTS, ROUNDS).curves
    assert {name: (curve.rounds.tolist(), curve.values.tolist()) for name, curve in curves.items()} == {
        "central.accuracy": ([0, 2], [0.1, 0.5]),
        "central.loss": ([0], [math.inf]),
    }


def test_nan_equals_nan_and_nothing_else():
    def trace(norm):
        return Trace([], [{"round": 1, "update_norm": norm}])

    assert trace(math.nan) == trace(math.nan) != trace(None)


def test_a_misspelt_field_is_refused():
    with pytest.raises(TracekitError, match="batchsize"):
        Trace([{"id": "a", "batchsize": 3}])
