"""A Keras app that fits its model twice in a turn, so that its recorded epochs are not those of its key."""

import pytest

from tests.flower.replays.app.building import CLIENTS, FLEET, build, logged, replay_app
from tests.flower.replays.app.test_arrays import CLIENT, KERAS, PLAIN, SERVER
from tracekit import Trace

TWICE = """
def fit(weights, context, config):
    (x, y), _ = load(context)
    model = network()
    warm_up = model.fit(x, y, epochs=1, verbose=0)
    rest = model.fit(x, y, epochs=context.run_config["local-epochs"], verbose=0)
    log(context, "train", config["server-round"], x[:, 0], y.argmax(1), epochs=[len(warm_up.epoch), len(rest.epoch)])
    return weights, len(x)
"""


@pytest.mark.slow
def test_two_fits_of_one_model_replay_their_own_recording(tmp_path):
    config = {"num-server-rounds": 2, "local-epochs": 2}
    build(tmp_path / "app", loops=PLAIN, data=KERAS + TWICE, client=CLIENT, server=SERVER, config=config)
    clients = [client | {"epochs": 3} for client in CLIENTS]
    run = {"source": "simulation", "workload": "my-app", "config": config}

    result, files = replay_app(tmp_path, Trace(clients, FLEET.rounds, run=run))

    assert [entry["epochs"] for entry in logged(files, "train")] == [[1, 2]] * 6
    assert "epochs" in result.run.factors
