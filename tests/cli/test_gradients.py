import json

import tracekit


def test_label_skew_shows_in_the_picking_and_not_in_the_ratio(cli):
    tracekit.save(tracekit.synth(clients=6, samples=600, alpha=0.1), "fleet.h5")
    options = ["fleet.h5", "--model", "mlp", "--rounds", 1, "--workers", 1]
    skewed, blind = (json.loads(cli("gradients", *options, "--only", only, "--json").out) for only in ("all", "none"))
    assert (skewed["samples"], skewed["bound"], skewed["picked"]) == (600, 6, 3)
    assert 0.5 < skewed["ratio"] < blind["ratio"] <= 1
    assert skewed["participation"] > 10 * blind["participation"] > 0
    assert "K = 6" in cli("gradients", *options).out
