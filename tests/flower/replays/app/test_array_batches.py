"""Apps that go through a Flower Datasets partition in batches, with no framework that tracekit knows."""

import pytest

from tests.fleets import fleet
from tests.flower.replays.app.building import CONFIG, build, counts, logged, replay_app
from tests.flower.replays.app.test_arrays import CLIENT, FEDERATED, SERVER
from tracekit.errors import ReplayError

LOOP = """
def through(context, phase, config, name):
    parts = federated(context).train_test_split(test_size=0.2)
    batches = {batches}
    seen = list(batches)
    x, y = (np.concatenate([batch[column] for batch in seen]) for column in ("x", "label"))
    log(context, phase, config["server-round"], x[:, 0], y, steps=len(seen))
    return {count}

def fit(weights, context, config):
    return weights, through(context, "train", config, "train")

def test(weights, context, config):
    return 0, through(context, "evaluate", config, "test")
"""
LABELS = [{"0": 30, "1": 12}, {"2": 21}, {"0": 7, "1": 7, "2": 49}]
HELD_OUT = [{"1": 14}, {"0": 3, "2": 4}, {"2": 21}]


def replayed(tmp_path, clients, batches, count):
    data = LOOP.format(batches=batches, count=count)
    build(tmp_path / "app", loops=FEDERATED, data=data, client=CLIENT, server=SERVER, config=CONFIG)
    rows = [{"id": str(number), **client} for number, client in enumerate(clients)]
    trace = fleet(["0", "1", "2"], clients=rows)
    _, files = replay_app(tmp_path, trace, rounds=1)
    return logged(files, "train"), logged(files, "evaluate")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batches", "count"),
    [
        ("parts[name].batch(7, drop_last_batch=True)", "len(batches) * 7"),
        ("parts[name].batch(7)", "len(batches)"),
        ("parts[name].iter(8)", "len(seen)"),
        ("parts[name].iter(10)", "len(seen) * 10"),
        ("parts[name].iter(8)", "len(seen) * context.run_config['local-epochs']"),
    ],
    ids=["dropped", "batched", "iterated", "whole data fills its last batch", "all epochs"],
)
def test_each_client_gets_its_label_counts_however_the_reply_counts_batches(tmp_path, batches, count):
    clients = [{"label_counts": own, "eval_label_counts": held} for own, held in zip(LABELS, HELD_OUT, strict=True)]

    training, evaluation = replayed(tmp_path, clients, batches, count)

    assert [counts(entry) for entry in training + evaluation] == LABELS + HELD_OUT
    serials = [serial for entry in training + evaluation for serial in entry["serials"]]
    assert len(serials) == len(set(serials))


@pytest.mark.slow
def test_a_round_that_loads_its_data_in_another_way_stops_the_replay(tmp_path):
    other_way = """
def fit(weights, context, config):
    return weights, through(context, "train", config, "train") if config["server-round"] == 1 else 5
"""
    data = LOOP.format(batches="parts[name].iter(64)", count="len(seen)") + other_way
    build(tmp_path / "app", loops=FEDERATED, data=data, client=CLIENT, server=SERVER, config=CONFIG)

    with pytest.raises(ReplayError, match="did not get its planned samples"):
        replay_app(tmp_path)


@pytest.mark.slow
def test_an_app_that_fails_without_a_full_batch_is_told_so(tmp_path):
    clients = [{"label_counts": own} for own in LABELS]

    with pytest.raises(ReplayError, match="21 samples for this call, and the app drops a batch of fewer than 32"):
        replayed(tmp_path, clients, "parts[name].iter(32, drop_last_batch=True)", "len(seen) * 32")


@pytest.mark.slow
def test_recorded_volumes_that_count_batches_stay_numbers_of_batches(tmp_path):
    clients = [{"volume": volume, "origins": {"volume": "unverified"}} for volume in (3, 9, 5)]

    training, _ = replayed(tmp_path, clients, "parts[name].batch(6)", "len(batches)")

    assert [entry["steps"] for entry in training] == [3, 9, 5]
