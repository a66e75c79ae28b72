"""What a dry run says of an app, against what a replay of it does."""

import json

import pytest

from tests.fleets import fleet
from tests.flower.replays.app import test_assignment as assigned
from tests.flower.replays.app.building import (
    CLIENT,
    CLIENTS,
    CONFIG,
    EVERYONE,
    FLEET,
    LEGACY_CLIENT,
    LEGACY_SERVER,
    LOOPS,
    PLAIN_DATA,
    SERVER,
    build,
    edited,
    replay_app,
    snapshot,
)
from tests.flower.replays.app.test_verification import build_numpy, trace_of
from tracekit import Trace, load, save
from tracekit.errors import ReplayError
from tracekit_flower.replays.run import run_replay
from tracekit_flower.replays.settings import Settings

EPOCHS = 'context.run_config["local-epochs"]'
RATED = fleet(EVERYONE, clients=[{**each, "learning_rate": 0.1 * (1 + n)} for n, each in enumerate(CLIENTS)])
# A loader that cannot be steered, so that only a key can give the app its epochs.
WEIGHTED = edited(PLAIN_DATA, "shuffle=True", "sampler=WeightedRandomSampler([1] * len(train_set), len(train_set))")
EPOCHS_ALONE = fleet(EVERYONE, clients=[{"id": each["id"], "epochs": each["epochs"]} for each in CLIENTS])
ONE_MESSAGE_EACH = (
    edited(SERVER, "strategy = FedAvg(", "strategy = Personal(")
    + """
from flwr.app import ConfigRecord, Message, RecordDict

class Personal(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        configs = {node: ConfigRecord({"server-round": server_round, "you": str(node)}) for node in grid.get_node_ids()}
        return [Message(RecordDict({"arrays": arrays, "config": configs[node]}), node, "train") for node in configs]
"""
)


def forecast(tmp_path, trace=FLEET, **settings):
    served = run_replay(trace, Settings(app=tmp_path / "app", **settings), None, dry_run=True)
    return {each.factor: each for each in served.forecasts}


def results(forecasts, *factors):
    return [forecasts[factor].result for factor in factors]


def line_with(file, text):
    [number] = [number for number, line in enumerate(file.read_text().splitlines(), 1) if text in line]
    return f"my_app/{file.name}:{number}"


def test_a_dry_run_gives_the_means_of_each_factor_and_leaves_only_its_plan(tmp_path, cli):
    app = build(tmp_path / "app")
    save(FLEET, tmp_path / "trace.h5")
    before = snapshot(tmp_path)

    outcome = cli("replay", tmp_path / "trace.h5", "--app", app, "--dry-run", "--json", "-o", tmp_path / "plan.h5")

    loader = f"the DataLoader made at {line_with(app / 'my_app/task.py', 'return DataLoader')}"
    assert [tuple(each.values()) for each in json.loads(outcome.out)["app_factors"]] == [
        ("batch-size", "follows", loader, None),
        ("epochs", "follows", "run config key local-epochs", None),
        ("learning-rate", "left to the app", None, None),
        ("volume", "follows", loader, None),
        ("labels", "follows", loader, None),
        ("participation", "follows", "Flower's sampler", None),
        ("timing", "left to the app", None, None),
    ]
    assert [path.name for path in snapshot(tmp_path).keys() ^ before.keys()] == ["plan.h5"]


def test_a_dry_run_and_the_replays_stop_give_the_same_cause(tmp_path, cli):
    client = edited(CLIENT, EPOCHS, 'context.run_config["E"]')
    app = build(tmp_path / "app", client=client, data=WEIGHTED, config={**CONFIG, "E": 2})
    save(EPOCHS_ALONE, tmp_path / "trace.h5")

    outcome = cli("replay", tmp_path / "trace.h5", "--app", app, "--dry-run", "-o", tmp_path / "plan.h5")
    with pytest.raises(ReplayError) as stop:
        replay_app(tmp_path, EPOCHS_ALONE)

    line = line_with(app / "my_app/client_app.py", '"E"')
    cause = f"takes its local epochs from run config key E ({line}), which the replay does not set. Add --epochs-key E."
    assert (outcome.code, len(load(tmp_path / "plan.h5").clients)) == (0, 3)
    assert "epochs does not follow" in " ".join(outcome.out.split())
    assert cause in outcome.out
    assert cause in str(stop.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "epochs", "cause"),
    [
        ("", f"min({EPOCHS}, 2)", "reads run config key local-epochs .* caps its local epochs at 2"),
        ("", f"{EPOCHS} + 1", "reads run config key local-epochs .* has 1 more than planned"),
        ("", f"3 * {EPOCHS}", "reads run config key local-epochs .* has 3 times the planned"),
        ("", '2 * dict(context.run_config)["local-epochs"]', "copies its run config .* twice the planned"),
        ("KEPT = {}", f'KEPT["e"] if KEPT else KEPT.setdefault("e", {EPOCHS})', "only once a process"),
        ("", "2", "does not look it up, and has 2 as its epochs for every client"),
        (
            "import tomllib\nN = tomllib.loads(open('pyproject.toml').read())['tool']['flwr']['app']['config']",
            'N["local-epochs"]',
            r"has 7 as its epochs for every client. It opens pyproject.toml by itself \(my_app/client_app.py:2\)",
        ),
        ("", 'int(Path("train.yaml").read_text().split()[1])', "opens train.yaml by itself"),
        (
            "from argparse import *\nP = ArgumentParser()\nP.add_argument('--epochs', default=2)\nA = P.parse_args([])",
            "A.epochs",
            r"has epochs from argparse \(my_app/client_app.py:4\)",
        ),
    ],
)
def test_advice_says_where_the_app_takes_its_epochs_from_and_what_it_does(tmp_path, start, epochs, cause):
    app = build(tmp_path / "app", client=start + edited(CLIENT, EPOCHS, epochs), data=WEIGHTED)
    (app / "train.yaml").write_text("epochs: 2\n")

    with pytest.raises(ReplayError, match=cause) as stop:
        replay_app(tmp_path, EPOCHS_ALONE)

    assert ("take it from" in str(stop.value)) == ("run_config" not in epochs)


@pytest.mark.slow
def test_a_value_that_a_legacy_server_sends_under_another_name_is_found(tmp_path):
    server = edited(LEGACY_SERVER, '"local_epochs": "9"', '"classes": 3, "E": "3"')
    build(tmp_path / "app", client=edited(LEGACY_CLIENT, "local_epochs", "E"), server=server, data=WEIGHTED)

    assert "from message key E (" in forecast(tmp_path, EPOCHS_ALONE)["epochs"].advice
    assert forecast(tmp_path, EPOCHS_ALONE, epochs_key="E")["epochs"].means == "message key E"


@pytest.mark.slow
def test_learning_rates_follow_by_their_key_or_else_in_the_optimizer(tmp_path):
    loops = edited(LOOPS, "lr=0.1", "lr=context.run_config[context.run_config['key']]")
    build(tmp_path / "app", loops=loops, config={**CONFIG, "lr": 0.1, "eta": 0.05, "key": "lr"})

    assert forecast(tmp_path, RATED)["learning-rate"].means == "run config key lr"
    assert "PyTorch optimizers" in forecast(tmp_path, RATED, run_config="key='eta'")["learning-rate"].means


@pytest.mark.slow
def test_an_apps_own_values_follow_if_they_are_the_planned_ones(tmp_path):
    build(tmp_path / "app", client=edited(CLIENT, EPOCHS, '[1, 3, 2][context.node_config["partition-id"]]'))

    assert forecast(tmp_path)["epochs"].result == "follows"
    assert "epochs" in replay_app(tmp_path)[0].run.factors


@pytest.mark.slow
def test_huge_clients_are_tried_on_a_few_batches_with_no_last_batch_of_one(tmp_path):
    loops = edited(LOOPS, "sizes.append(len(y))", "sizes.append(len(y)); assert phase != 'train' or 1 < len(y) < 20")
    build(tmp_path / "app", loops=loops)
    clients = [
        {"id": str(n), "batch_size": 4096, "epochs": 50 + n, "label_counts": {"0": 400_000, "1": 7 + n}} for n in (0, 1)
    ]
    turns = [{"id": "0", "seconds": 9}, {"id": "1", "seconds": 7}]

    found = forecast(tmp_path, Trace(clients, [{"round": 1, "clients": turns}]), exclude="participation")

    assert results(found, "batch-size", "epochs", "volume", "labels", "timing") == 5 * ["follows"]
    assert found["participation"].result == "off"


@pytest.mark.slow
def test_a_short_last_batch_that_is_dropped_is_foreseen(tmp_path):
    build(tmp_path / "app", data=edited(PLAIN_DATA, "shuffle=True", "shuffle=True, drop_last=True"))

    found = forecast(tmp_path)

    unobserved = [factor for factor, each in found.items() if each.result == "cannot be observed"]
    assert "as with drop_last" in found["labels"].advice
    assert unobserved == replay_app(tmp_path)[0].run.unverified_factors == ["labels"]


@pytest.mark.slow
def test_a_server_with_a_message_for_each_client_follows_only_if_all_train(tmp_path):
    build(tmp_path / "app", server=ONE_MESSAGE_EACH)

    some = forecast(tmp_path, fleet(EVERYONE, ["1"], clients=CLIENTS))

    assert forecast(tmp_path)["participation"].result == "follows"
    assert results(some, "participation", "epochs") == ["does not follow", "follows"]
    assert "--leave participation" in some["participation"].advice


@pytest.mark.slow
def test_an_app_with_assignment_follows_by_it_and_python_logs_that(tmp_path, caplog):
    caplog.set_level("INFO", "tracekit")
    assigned.build_sklearn(tmp_path)

    replay_app(tmp_path, dry_run=True)

    assert "labels: follows, by `assignment` at my_app/" in caplog.text


@pytest.mark.slow
def test_data_that_cannot_be_steered_does_not_follow(tmp_path):
    build_numpy(tmp_path)

    found = forecast(tmp_path, trace_of(volume=100))["volume"]

    assert found.result == "does not follow"
    assert "reported 400 samples, and was to have 100" in found.advice


@pytest.mark.slow
def test_a_trial_does_not_write_where_a_replay_may(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "model.pt").write_text("mine")
    writes = f"torch.save(model, '{out}/model.pt'); open('{out}/log', 'a').write('x'); metrics = MetricRecord({{"
    build(tmp_path / "app", client=CLIENT.replace("metrics = MetricRecord({", writes))

    found = forecast(tmp_path, allow_write=out)

    assert found["epochs"].result == "follows"
    assert {path.name: path.read_text() for path in out.iterdir()} == {"model.pt": "mine"}


@pytest.mark.slow
def test_a_turn_that_does_not_end_is_stopped(tmp_path):
    build(tmp_path / "app", client=edited(CLIENT, EPOCHS, f"{EPOCHS} * 10**7"))

    found = forecast(tmp_path)["epochs"]

    assert (found.result, "was stopped" in found.advice) == ("cannot be observed", True)


@pytest.mark.slow
def test_samples_that_are_left_to_the_app_are_cut_down_too(tmp_path):
    loops = edited(LOOPS, "    entry = dict(", "    assert len(labels) < 70\n    entry = dict(")
    build(tmp_path / "app", loops=loops)

    found = forecast(tmp_path, leave="volume,labels")

    assert results(found, "batch-size", "epochs", "volume") == ["follows", "follows", "left to the app"]
