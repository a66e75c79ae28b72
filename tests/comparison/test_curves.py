import csv
import math
from pathlib import Path

import pytest

from tests.comparison.examples import curve_trace
from tracekit import Trace, TracekitError
from tracekit.comparison import comparable, diff

DATA = Path(__file__).parents[3] / "shared" / "data"


def compared(a, b, name="accuracy"):
    return diff(curve_trace(a, name), curve_trace(b, name)).metrics[f"central.{name}"]


def test_figures_are_in_the_metrics_own_unit():
    curve = compared([0.1, 0.6, 0.5], [0.1, 0.4, 0.6])
    assert (curve.mse, curve.mean_gap) == pytest.approx((0.05 / 3, -0.1 / 3))
    assert (curve.best.a, curve.best.b, curve.last.a, curve.last.b) == (0.6, 0.6, 0.5, 0.6)
    assert curve.notes == ()


def test_the_best_loss_is_the_lowest():
    assert compared([2, 1, 3], [2, 2, 2], "loss").best.a == 1


def test_curves_of_different_lengths_are_compared_where_both_exist():
    curve = compared([0.1, 0.2, 0.9], [0.1, 0.4])
    assert (curve.mse, curve.rounds, curve.best.a, curve.last.a) == (pytest.approx(0.02), 2, 0.2, 0.2)
    assert "A has rounds 1 to 3 and B has rounds 1 to 2" in curve.notes[0]


@pytest.mark.parametrize(("a", "b", "mse"), [([0.5, 0.6], [50, 70], 0.005), ([50, 70], [0.5, 0.6], 50)])
def test_percent_and_fractions_are_brought_to_the_first_curves_unit(a, b, mse):
    curve = compared(a, b)
    assert curve.mse == pytest.approx(mse)
    assert "converted" in curve.notes[0]


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_in_percent_that_stays_below_one_percent_is_not_taken_for_a_fraction(order):
    curve = compared(*[[1.0, 41.0], [1.0, 1.0]][::order])
    assert (curve.mse, curve.unit, curve.notes) == (800, "percent", ())


def test_a_loss_is_never_taken_for_a_percentage():
    assert compared([0.5], [50.5], "loss").mse == 2500


def test_nan_is_left_out_and_said():
    curve = compared([1, 2, 3], [1, 4, math.nan], "loss")
    assert (curve.mse, curve.rounds, curve.diverged) == (2, 2, 1)
    assert "B is NaN or infinite in round 3" in curve.notes[0]


@pytest.mark.parametrize(
    ("b", "limit", "passed"),
    [
        ([1, 3, math.nan], 0.5, True),
        ([1, 3, math.nan], 0.49, False),
        ([1, 2, 2], 9, False),
        ([1, 2, math.inf], 9, False),
    ],
)
def test_a_gate_fails_above_its_limit_or_when_only_one_run_diverged(b, limit, passed):
    found = diff(curve_trace([1, 2, math.nan], "loss"), curve_trace(b, "loss"))
    assert found.gate("loss", limit).passed is passed


@pytest.mark.parametrize(
    ("b", "metric", "limit", "message"),
    [
        (curve_trace([0.5, 0.5], first=0), "acuracy", 1, "no curve named 'acuracy'"),
        (curve_trace([0.5], "loss"), "accuracy", 1, "trace B has no such curve"),
        (curve_trace([0.5], first=7), "accuracy", 1, "share no training round"),
        (curve_trace([0.5], first=0), "accuracy", 1, "share no training round"),
        (curve_trace([0.5, 0.5], first=0), "accuracy", math.nan, "finite number"),
    ],
)
def test_a_gate_with_nothing_to_judge_is_an_error(b, metric, limit, message):
    with pytest.raises(TracekitError, match=message):
        diff(curve_trace([0.5, 0.5], first=0), b).gate(metric, limit)


def sampled(rounds, last=None, **run):
    """A run up to round `last` that was evaluated in `rounds`."""
    numbers = range((last or max(rounds)) + 1)
    return Trace([], [{"round": n, "metrics": {"central": {"loss": 1} if n in rounds else {}}} for n in numbers], run)


@pytest.mark.parametrize(
    ("a", "b", "fault"),
    [
        (sampled(range(501)), sampled(range(3)), "B ends at round 2 of 500; B has no value in rounds 3 to 500"),
        (sampled(range(3)), sampled(range(501)), "A has no value in rounds 3 to 500"),
        (sampled(range(9)), sampled(range(5), 8), "B has no value in rounds 5 to 8"),
        (sampled(range(9)), sampled([1, 2, 8]), "B has no value in rounds 3 to 7"),
        (sampled([5], 9), sampled([5], 6), "B ends at round 6 of 9"),
        (sampled([1]), sampled([1], finished=False), "B is unfinished"),
        (sampled([1], finished=False), sampled([1]), "A is unfinished"),
        (sampled([5, 10]), sampled(range(13)), None),
        (sampled([0, 1, 2]), sampled([1, 2]), None),
    ],
)
def test_a_gate_fails_on_missing_rounds_but_lets_the_reference_be_evaluated_less_often(a, b, fault):
    gate = diff(a, b).gate("loss", 1)
    assert (None if gate.passed else gate.reason) == fault


@pytest.mark.parametrize(
    ("name", "values", "refused", "accepted"),
    [
        ("accuracy", [0.5, 0.5], 0.25, 0.24),
        ("accuracy", [0.1, 0.9], 5, "5pt"),
        ("accuracy", [0.1, 0.9], "8200pt", "8000 points"),
        ("accuracy", [10, 90], 8100, 5),
        ("top5_error", [0.9, 0.1], 1, 0.8),
        ("kappa", [0.0, 0.0], 1, 0.9),
    ],
)
def test_a_limit_that_no_curve_could_break_is_refused(name, values, refused, accepted):
    found = diff(curve_trace(values, name), curve_trace(values, name))
    assert found.gate(name, accepted).passed
    with pytest.raises(TracekitError, match="cannot fail"):
        found.gate(name, refused)


@pytest.mark.parametrize("scale", [1, 100])
def test_a_limit_in_points_means_the_same_for_fractions_and_percent(scale):
    found = diff(curve_trace([0.5 * scale, 0.6 * scale]), curve_trace([0.52, 0.62]))
    assert [found.gate("accuracy", limit).passed for limit in ("4.1pt", "3.9pt")] == [True, False]
    assert found.gate("accuracy", "3.9pt").reason == "MSE 4 points² over 2 rounds is above 3.9"


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ({"dataset": "MNIST", "workload": "cnn"}, None),
        ({"dataset": "synthetic", "workload": "cnn"}, "the data sets differ (mnist and synthetic)"),
        ({"dataset": "mnist", "workload": "mlp"}, "the models differ (cnn and mlp)"),
        ({"workload": "cnn"}, "only one trace names its data set (mnist)"),
    ],
)
def test_other_data_or_another_model_is_no_fidelity_figure(run, reason):
    assert comparable(curve_trace([], dataset="mnist", workload="cnn"), curve_trace([], **run)) == reason


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the published FedNova curves")
def test_two_published_seeds_have_their_known_mse():
    def accuracies(name):
        return [float(row["test_accuracy"]) for row in csv.DictReader((DATA / name).read_text().splitlines())]

    curve = compared(accuracies("curve-seed1.csv"), accuracies("curve-seed2.csv"), "test_accuracy")
    assert (round(curve.mse, 4), round(curve.last.a, 2), round(curve.last.b, 2)) == (1.6686, 64.32, 62.51)
