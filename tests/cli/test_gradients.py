import json

import numpy as np

import tracekit


def test_label_skew_shows_in_the_picking_and_not_in_the_ratio(cli):
    tracekit.save(tracekit.synth(clients=6, samples=600, alpha=0.1), "fleet.h5")
    options = ["fleet.h5", "--model", "mlp", "--rounds", 1, "--workers", 1]
    skewed, blind = (json.loads(cli("gradients", *options, "--only", only, "--json").out) for only in ("all", "none"))
    assert (skewed["samples"], skewed["bound"], skewed["picked"]) == (600, 6, 3)
    assert 0.5 < skewed["ratio"] < blind["ratio"] <= 1
    assert skewed["participation"] > 10 * blind["participation"] > 0
    assert "K = 6" in cli("gradients", *options).out


def test_the_ratio_is_within_its_bound_when_the_data_set_is_smaller_than_a_client(cli):
    x, y = np.random.default_rng(0).normal(size=(40, 5)), np.arange(40) % 2
    np.savez("few.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    tracekit.save(tracekit.synth(clients=2, samples=400, classes=2), "fleet.h5")
    options = ["fleet.h5", "--model", "mlp", "--data", "few.npz", "--rounds", 0, "--workers", 1]
    found = json.loads(cli("gradients", *options, "--json").out)
    assert found["clients"] == 2 < found["ratio"] <= found["bound"]
    assert f"M = {found['bound']}" in cli("gradients", *options).out
