import json
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from tracekit import Trace, TracekitError
from tracekit.schema import Run
from tracekit.study.analysis import Analysis, choose_metric, outcome, paired_interval, run_rows
from tracekit.study.arms import Arm, Variation
from tracekit.study.conclusions import conclusions

ACCURACY = "central.accuracy"


def run(path, lift=0.0, *, rounds=4, times=1, name="accuracy", clients=()):
    """A curve that rises by 0.1 a round, shifted by `lift`."""
    rows = [{"id": str(k), "phase": "evaluate", "metrics": {"eval_acc": value}} for k, value in enumerate(clients)]
    history = [
        {"round": r, "metrics": {"central": {name: (0.1 * r + lift) * times}}, "clients": rows}
        for r in range(1, rounds + 1)
    ]
    return outcome(Trace([{"id": row["id"]} for row in rows], history), path, "t.h5", f"central.{name}")


def analyse(reference=None, **lifts):
    outcomes = {
        name.replace("_", "-"): [run(f"{name}{k}", lift) for k, lift in enumerate(each)] for name, each in lifts.items()
    }
    outcomes = {"reference": [reference or run("t.h5")] * len(lifts["everything"]), **outcomes}
    analysis = Analysis(ACCURACY, [Arm(name, name) for name in outcomes], outcomes)
    return analysis, analysis.to_dict(conclusions(analysis))


def vary(metric, a, b):
    arms = [Arm("reference", "a"), Arm("setting-2", "b")]
    analysis = Analysis(metric, arms, {"reference": a, "setting-2": b}, "varied", Variation("strategy", ("a", "b")))
    return analysis.to_dict(conclusions(analysis))


def test_the_interval_is_students():
    values = [0.3, -0.1, 0.8, 0.45, 0.2]
    interval = paired_interval([*values, math.nan], "aaaaaa")
    assert (interval.low, interval.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert interval.pairs == 5


@pytest.mark.parametrize("between", [0, 1, 3])
@pytest.mark.parametrize(("traces", "seeds"), [(1, 5), (2, 3), (3, 5), (5, 1), (5, 4)])
def test_the_interval_covers_the_truth_95_times_in_100(traces, seeds, between):
    generator, sources, covered = np.random.default_rng(0), np.repeat(range(traces), seeds).tolist(), 0
    for _ in range(1500):
        effects = generator.normal(0, between, traces)
        interval = paired_interval(effects[sources] + generator.normal(size=len(sources)), sources)
        truth = effects[0] if traces == 1 else 0
        covered += interval.low <= truth <= interval.high
    assert covered / 1500 == pytest.approx(0.95, abs=0.02)


def test_many_seeds_do_not_make_a_winner_of_traces_that_disagree():
    lifts = {"x": 0.10, "y": 0.08, "z": -0.01}
    a = [replace(run(f"a{name}{k}"), source=name) for name in lifts for k in range(5)]
    b = [replace(run(f"b{name}{k}", lift + k / 1000), source=name) for name, lift in lifts.items() for k in range(5)]
    (found,) = vary(ACCURACY, a, b)["vary"]["comparisons"]
    expected = stats.ttest_1samp([lift + 0.002 for lift in lifts.values()], 0).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(expected)
    assert (found["pairs"], found["traces"], found["detectable"]) == (15, 3, False)


def test_one_trace_left_of_several_gives_no_interval():
    assert math.isnan(paired_interval([1, 2, 3, math.nan], "aaab").low)


@pytest.mark.parametrize(
    ("name", "verdict"), [("c_index", "b beats a by 20"), ("sparsity", "sparsity is higher with b than with a")]
)
def test_a_winner_is_named_only_where_the_direction_is_known(name, verdict):
    a, b = ([run(f"{k}", lift + k * lift / 100, name=name) for k in range(3)] for lift in (0, 0.2))
    assert verdict in vary(f"central.{name}", a, b)["conclusions"][0]


def test_an_arm_in_percent_that_stays_below_one_percent_keeps_the_other_arms_unit():
    a, b = ([run(f"{k}", times=times) for k in range(3)] for times in (1, 100))
    found = vary(ACCURACY, a, b)
    assert (found["unit"], found["arms"]["setting-2"]["mean_gap"]) == ("percent", pytest.approx(24.75))
    assert "b beats a by 39.6 points" in found["conclusions"][0]


def test_a_factor_that_was_not_seen_to_be_applied_is_not_said_to_have_no_effect():
    runs = [replace(run(f"{k}"), run=Run(unverified_factors=["epochs"])) for k in range(3)]
    outcomes = dict.fromkeys(["reference", "everything", "without-epochs"], runs)
    said = conclusions(Analysis(ACCURACY, [Arm(name, name) for name in outcomes], outcomes))
    assert said == ["Not judged, since the replays were not seen to apply them: local epochs."]


def test_factors_are_ranked_by_what_leaving_each_out_adds_to_the_mse():
    analysis, found = analyse(
        everything=[0.01, -0.01, 0.0],
        without_epochs=[0.0, 0.03, 0.01],
        without_volume=[0.01, -0.01, 0.0],
        without_labels=[0.10, 0.11, 0.10],
    )
    assert found["ranking"] == ["labels", "epochs", "volume"]
    assert found["effects"]["labels"]["mean"] == pytest.approx((0.0099 + 0.012 + 0.01) / 3)
    assert [effect["within_noise"] for effect in found["effects"].values()] == [False, True, True]
    assert found["conclusions"][0].startswith("Record the label counts: leaving that out adds 106 squared points")
    assert "Within noise: local epochs" in found["conclusions"][1]
    assert "No effect at all on this fleet: volumes" in found["conclusions"][2]
    everything = found["arms"]["everything"]
    assert (everything["mse_of_means"], everything["mse_by_run"]) == pytest.approx((0, 2e-4 / 3))
    assert everything["best"][ACCURACY] == pytest.approx({"mean": 0.4, "std": 0.01})
    assert found["arms"]["reference"]["runs"] == found["traces"] == ["t.h5"]
    matrix = dict(zip(found["mse_matrix"]["arms"], found["mse_matrix"]["values"], strict=True))
    assert matrix["without-labels"] == pytest.approx([(0.31 / 3) ** 2, (0.31 / 3) ** 2, 0.09**2, (0.31 / 3) ** 2, 0])
    assert [row["mse"] for row in run_rows(analysis)][-3:] == pytest.approx([0.01, 0.0121, 0.01])


def test_two_pairs_give_no_verdict():
    _, found = analyse(everything=[0, 0], without_labels=[0.2, 0.2])
    assert (found["effects"]["labels"]["low"], found["effects"]["labels"]["within_noise"]) == (None, True)
    assert found["conclusions"] == ["2 pairs of runs cannot tell a difference from noise. It takes 3: raise --seeds."]


def test_a_longer_recording_in_percent_is_compared_in_its_unit_over_the_replayed_rounds():
    _, found = analyse(run("t.h5", rounds=9, times=100), everything=[0.02] * 3)
    assert found["arms"]["reference"]["best"][ACCURACY]["mean"] == pytest.approx(40)
    assert found["arms"]["everything"]["best"][ACCURACY]["mean"] == pytest.approx(42)
    assert found["arms"]["everything"]["mse_of_means"] == pytest.approx(4)


def test_a_run_that_diverged_is_named_and_the_file_stays_strict_json():
    _, found = analyse(everything=[0, 0, 0], without_labels=[math.nan] * 3, without_epochs=[0.1, 0.1, 0.1])
    assert json.loads(json.dumps(found, allow_nan=False))["ranking"] == ["epochs", "labels"]
    assert "without-labels diverged (NaN or infinity) in 3 runs" in found["conclusions"][-1]


def test_a_setting_can_win_overall_and_lose_for_the_worst_client():
    a = [run(f"a{k}", k / 100, clients=[90, 50 + k]) for k in range(3)]
    b = [run(f"b{k}", 0.05 + k / 90, clients=[99, 30 + 2 * k]) for k in range(3)]
    found = vary(ACCURACY, a, b)
    overall, worst = found["vary"]["comparisons"]
    assert (overall["mean"], worst["mean"]) == pytest.approx((0.05 + 1 / 900, -0.19))
    assert found["conclusions"][0].startswith("Overall, b beats a by 5.11 points")
    assert found["conclusions"][1].startswith("For the worst client, a beats b by 19 points")
    assert "features between sites" in found["conclusions"][-1]


@pytest.mark.parametrize(
    ("lifts", "verdict"), [((0.2, 0.21, 0.2), "a beats b"), ((0.2, -0.2, 0.1), "no detectable difference")]
)
def test_a_lower_loss_wins_unless_the_difference_is_noise(lifts, verdict):
    a, b = ([run(f"{k}", lift, name="loss") for k, lift in enumerate(each)] for each in ((0, 0, 0), lifts))
    found = vary("central.loss", a, b)
    assert verdict in found["conclusions"][0]
    assert "The worst client is unknown" in found["conclusions"][1]


@pytest.mark.parametrize(
    ("wanted", "names", "recorded", "chosen"),
    [
        (None, ["train.accuracy", "evaluate.accuracy", "central.loss", ACCURACY], [], ACCURACY),
        (None, ["train.acc", "evaluate.eval_loss", "evaluate.eval_acc"], [], "evaluate.eval_acc"),
        (None, [ACCURACY, "central.loss"], ["central.loss"], "central.loss"),
        ("loss", ["train.loss", "evaluate.loss", ACCURACY], [], "evaluate.loss"),
        ("train.loss", ["train.loss", "evaluate.loss"], [], "train.loss"),
    ],
)
def test_the_metric_is_central_where_there_is_one_and_else_federated(wanted, names, recorded, chosen):
    assert choose_metric(wanted, names, recorded) == chosen


def test_a_metric_that_the_runs_lack_lists_those_they_have():
    with pytest.raises(TracekitError, match=r"no curve 'f1'\. Choose from central\.accuracy"):
        choose_metric("f1", [ACCURACY])
