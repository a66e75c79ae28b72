"""Apps on arrays whose partitions have the labels of slices, and inputs that may be their own."""

import logging

import pytest

from tests.flower.replays.app.test_arrays import SCALED, SCIKIT, replayed

LOAD = """
def load(context):
    shift = np.array([0, 100, 0, 0, 0]) * context.node_config["partition-id"]
    x, y = partition(context)
    {before}
    x, x_test, y, y_test = train_test_split(x, y, random_state=0)
    {after}
    return x, y, x_test, y_test, x[:, 1].mean()
"""
SAME_LABELS = """
def partition(context):
    data, number = np.load("data/points.npz"), context.node_config["partition-id"]
    rows = np.concatenate([np.flatnonzero(data["y"] == label)[number * 90 :][:90] for label in range(3)])
    return data["x"][rows].astype(float), data["y"][rows]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"),
    [("x += shift", ""), ("", "x += shift"), ("", "x, x_test = x + shift, x_test + shift")],
    ids=["before the split", "in place", "after the split"],
)
def test_a_site_keeps_the_shift_of_its_inputs(tmp_path, before, after):
    _, training, _ = replayed(tmp_path, SCIKIT + LOAD.format(before=before, after=after))

    assert [round(entry["mean"] / 100) for entry in training] == [0, 1, 2] * 2


@pytest.mark.slow
def test_a_site_keeps_a_shift_that_is_in_no_variable(tmp_path):
    direct = """
from sklearn.naive_bayes import GaussianNB

def fit(weights, context, config):
    x, y, _, _, _ = load(context)
    model = GaussianNB().fit(x[:, 1:] + 100 * context.node_config["partition-id"], y)
    log(context, "train", config["server-round"], x[:, 0], y, mean=model.theta_.mean())
    return weights, len(y)
"""
    _, training, _ = replayed(tmp_path, SCIKIT + LOAD.format(before="", after="") + direct)

    assert [round(entry["mean"] / 100) for entry in training] == [0, 1, 2] * 2


@pytest.mark.slow
def test_sites_with_the_same_labels_and_other_inputs_draw_from_their_own(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "tracekit"):
        replayed(tmp_path, SCIKIT + SAME_LABELS + LOAD.format(before="", after=""))

    assert "each client draws from its own" in caplog.text


@pytest.mark.slow
def test_a_scaler_that_is_fitted_on_each_partition_leaves_them_slices(tmp_path):
    _, training, _ = replayed(tmp_path, SCIKIT + SCALED)

    assert all({serial % 3 for serial in entry["serials"]} == {0, 1, 2} for entry in training)
