import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import wasserstein_distance

from tests.comparison.examples import curve_trace
from tracekit import Trace, TracekitError
from tracekit.statistics import label_skew, summarize
from tracekit.statistics.fleet import distribution_distance
from tracekit.statistics.metrics import higher_is_better, unit_of
from tracekit.statistics.rounds import alignment, time_to_target
from tracekit.units import points


@given(st.lists(st.lists(st.integers(0, 9), min_size=4, max_size=4), min_size=1, max_size=6))
def test_label_skew_equals_the_formula_on_a_dense_matrix(rows):
    trace = Trace([{"id": str(i), "label_counts": dict(zip("wxyz", row, strict=True))} for i, row in enumerate(rows)])
    counts = np.array([row for row in rows if any(row)])
    if not len(counts):
        assert label_skew(trace) is None
        return
    distances = np.abs(counts / counts.sum(1, keepdims=True) - counts.sum(0) / counts.sum()).sum(1) / 2
    assert label_skew(trace) == pytest.approx(np.average(distances, weights=counts.sum(1)), abs=1e-9)


def test_partial_counts_are_weighted_by_the_volume():
    clients = [
        {"id": "a", "volume": 30, "label_counts": {"x": 10}},
        {"id": "b", "label_counts": {"y": 10}},
        {"id": "c"},
    ]
    assert label_skew(Trace(clients)) == 0.375


@given(*[st.lists(st.integers(0, 50), min_size=1, max_size=8)] * 2)
def test_the_distance_between_distributions_is_scipys(a, b):
    assert distribution_distance(np.array(a, float), np.array(b, float)) == pytest.approx(wasserstein_distance(a, b))


def round_of(number, updates, weights):
    updates = np.array(updates, float)
    rows = [
        {"id": str(i), "weight": weight, "update_norm": np.linalg.norm(update)}
        for i, (update, weight) in enumerate(zip(updates, weights, strict=True))
    ]
    return {"round": number, "update_norm": np.linalg.norm(np.average(updates, 0, weights)), "clients": rows}


def test_alignment_is_k_for_equal_updates_and_1_for_orthogonal_ones():
    rounds = [
        round_of(1, [[1, 2]] * 3, [5, 5, 5]),
        round_of(2, [[3, 0], [0, 1]], [1, 9]),
        round_of(3, [[1], [-1]], [2, 2]),
    ]
    rounds[0]["clients"] += [{"id": "3", "status": "lost"}, {"id": "0", "phase": "evaluate", "weight": 9}]
    assert alignment(Trace([], rounds)).values == pytest.approx([3, 1, 0])


def test_alignment_leaves_out_rounds_with_a_withheld_norm_or_no_movement():
    rounds = [round_of(1, [[1], [2]], [1, 1]), round_of(2, [[0], [0]], [1, 1]), round_of(3, [[1]], [1])]
    rounds[0]["clients"][0]["update_norm"] = None
    assert alignment(Trace([], rounds)).rounds.tolist() == [3]


@pytest.mark.parametrize(
    ("name", "higher", "scale"),
    [
        ("central.accuracy", True, 100),
        ("evaluate.valAcc", True, 100),
        ("central.top5", True, 100),
        ("central.f1-score", True, 100),
        ("central.r2", True, 1),
        ("train.dice_loss", False, 1),
        ("train.accumulated_steps", None, 1),
        ("central.perplexity", False, 1),
        ("central.c_index", True, 100),
        ("evaluate.val-Concordance", True, 100),
        ("central.top1_error", False, 100),
        ("central.explained_variance", True, 1),
        ("central.test_score", True, 1),
        ("central.risk_score", None, 1),
        ("central.accuracy_std", None, 1),
        ("central.neg_mean_squared_error", None, 1),
        ("central.negative_log_loss", False, 1),
        ("central.time_to_accuracy", None, 1),
    ],
)
def test_a_metrics_name_tells_its_direction_and_scale(name, higher, scale):
    assert (higher_is_better(name), points(1, unit_of(name, [0.5, math.nan]))) == (higher, scale)


def test_an_accuracy_in_percent_is_not_scaled_again():
    assert unit_of("central.accuracy", [0.9, 64.0]) == "percent"


def test_a_metric_of_unknown_direction_has_no_best_and_reaches_a_target_from_where_it_starts():
    trace = curve_trace([0.5, 0.7, 0.2], "sparsity")
    curve = summarize(trace).metrics["central.sparsity"]
    assert (curve.best, curve.higher_is_better, curve.last) == (None, None, 0.2)
    assert [time_to_target(trace, "sparsity", target).round for target in (0.6, 0.3, 0.9)] == [2, 3, None]


@pytest.mark.parametrize("target", [0.577, "57.7%", 57.7])
def test_a_target_is_timed_on_both_clocks(target):
    rounds = [
        {"round": n, "seconds": 2, "simulated_seconds": 10 * n or None, "metrics": {"central": {"accuracy": value}}}
        for n, value in enumerate([0.1, 0.5, 0.577, 0.4, 0.9])
    ]
    arrival = time_to_target(Trace([], rounds), "accuracy", target)
    assert (arrival.round, arrival.seconds, arrival.simulated_seconds) == (2, 6, 30)


def test_a_loss_reaches_its_target_from_above_or_never():
    trace = curve_trace([2, 0.4, 0.6], "loss")
    assert [time_to_target(trace, "loss", target).round for target in (0.5, 0.1)] == [2, None]


def test_a_fraction_as_the_target_of_a_percentage_is_refused_as_unclear():
    with pytest.raises(TracekitError, match=r"Write 80% or 0\.8%"):
        time_to_target(curve_trace([10, 90]), "accuracy", 0.8)


def test_a_summary_keeps_unknown_apart_from_zero():
    clients = [{"id": "a", "epochs": 0, "label_counts": {"x": 4}, "origins": {"label_counts": "noised"}}, {"id": "b"}]
    summary = summarize(Trace(clients, [{"round": 1, "clients": [{"id": "a", "status": "timeout"}]}]))
    assert (summary.values["epochs"].known, summary.values["epochs"].max, summary.samples) == (1, 0, 4)
    assert "batch_size" not in summary.values
    assert summary.origins == {"label_counts": {"noised": 1}}
    assert summary.participation["train"].statuses == {"ok": 0, "error": 0, "timeout": 1, "lost": 0}
    assert (summary.never_picked, summary.costs.seconds, summary.costs.bytes_up) == (1, None, None)


@pytest.mark.parametrize(
    ("client", "origins", "distinct", "volume", "inexact"),
    [
        ({"volume": 100}, {"label_counts": "suppressed"}, None, 100, {"labels": "at least"}),
        ({"volume": 100, "distinct_labels": 5}, {"label_counts": "suppressed"}, 5, 100, {"labels": "at least"}),
        ({}, {"label_counts": "partial"}, None, None, {"samples": "at least", "labels": "at least"}),
        ({}, {"label_counts": "noised"}, None, None, {"samples": "about", "labels": "about"}),
        ({"volume": 90}, {"label_counts": "noised"}, None, 90, {"labels": "about"}),
        ({"volume": 90}, {"label_counts": "partial"}, 2, 90, {}),
        ({"volume": 3}, {"volume": "unverified"}, 2, 90, {}),
    ],
)
def test_counts_that_are_not_exact_are_not_taken_for_exact(client, origins, distinct, volume, inexact):
    summary = summarize(Trace([{"id": "a", "label_counts": {"x": 60, "y": 30}, "origins": origins, **client}]))
    found = {name: spread.max for name, spread in summary.values.items()}
    assert (found.get("distinct_labels"), found.get("volume"), summary.inexact) == (distinct, volume, inexact)
