"""Which keys a replay changes, and which it leaves to the app."""

import json
from dataclasses import replace

import pytest
from flwr.app import ConfigRecord, Context, Message, Metadata, RecordDict

from tests.flower.replays.app.building import CLIENT, CLIENTS, CONFIG, SERVER, assert_exact, build, edited, replay_app
from tracekit import Trace
from tracekit.errors import ReplayError
from tracekit.planning.assignments import Assignment
from tracekit_flower import assignment
from tracekit_flower.project import read_project
from tracekit_flower.replays.app.configs import make_configs, tell_proximal_mu
from tracekit_flower.replays.settings import Settings

BATCH, PASSES, ROUNDS, FLEET, MU = 71, 72, 73, 2, 0.75


def changed(folder, config, *, sent=None, node=None, trace=None, kind="train", **sources):
    """What a replay changes in the run config, the node config and a message's records, by name."""
    project, ids = read_project(build(folder, config=config, **{"server": "", "client": "", **sources})), ["a", "b"]
    configs = make_configs(project, ids, Settings(node_config=node), trace or Trace([]), kept=())
    context = replace(configs, rounds=ROUNDS).context(Context(1, 1, {}, RecordDict(), {}), 0, alone=False)
    content = RecordDict({name: ConfigRecord(dict(record)) for name, record in (sent or {}).items()})
    message = Message(content=content, metadata=Metadata(1, "", 0, 1, "", "", 0, 9, kind))
    configs.assign(Assignment("a", 0, 1, 0, {"batch_size": BATCH, "epochs": PASSES}, {}, {}), message, context)
    tell_proximal_mu(MU, message, context, reads=False)
    pairs = [("", config, context.run_config), ("node:", node or {}, context.node_config)]
    pairs += [(f"{name}:", record, message.content[name]) for name, record in (sent or {}).items()]
    return {f"{place}{key}": new[key] for place, old, new in pairs for key in old if new[key] != old[key]}


def recorded(config, **run):
    """A run of the app with 4 clients of batch size 8 and 2 epochs, for 3 rounds."""
    clients = [{"id": str(number), "batch_size": 8, "epochs": 2} for number in range(4)]
    return Trace(clients, [{"round": 3}], {"workload": "my-app", "finished": True, "config": config, **run})


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model.num-nodes": 64, "graph.num-partitions": 9, "num-nodes": 34, "attack.num-clients": 3}, {}),
        ({"xgb.num-rounds": 50, "client.rounds": 4, "generator.epochs": 9, "generator.batch-size": 9}, {}),
        ({"pretrain-epochs": 9, "server.epochs": 3, "mu": 1.0, "ditto.prox-mu": 1.0}, {}),
        ({"num-server-rounds": 3, "num-rounds": 3, "xgb.num-rounds": 3}, {"num-server-rounds": ROUNDS}),
        ({"local-epochs": 1, "epochs": 1, "personal.local-epochs": 1}, {"local-epochs": PASSES}),
        ({"epochs": 1, "generator.train.epochs": 5}, {"epochs": PASSES}),
        ({"train-batch-size": 8, "batch-size": 256}, {"train-batch-size": BATCH}),
        ({"num-partitions": 100, "num-clients": 10}, {"num-partitions": FLEET}),
        ({"proximal-mu": 0.1, "personal.proximal-mu": 1.0}, {"proximal-mu": MU}),
        ({"epochs": 1, "num-epochs": 100, "batch-size": "8,16"}, {}),
        ({"num-partitions": 10, "data.num_clients": 10}, {"num-partitions": FLEET, "data.num_clients": FLEET}),
        ({"federation.num-nodes": 5, "fedprox.mu": 0.1}, {"federation.num-nodes": FLEET, "fedprox.mu": MU}),
        ({"num-rounds": 3, "model.epochs": "1"}, {"num-rounds": ROUNDS, "model.epochs": str(PASSES)}),
        ({"mnist.local-epochs": 1, "dataset.bs": 4}, {"mnist.local-epochs": PASSES, "dataset.bs": BATCH}),
    ],
)
def test_a_key_is_set_only_if_its_name_its_table_and_its_rivals_speak_for_it(tmp_path, config, expected):
    assert changed(tmp_path, config) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"mnist.epochs": 2, "generator.epochs": 9}, {"mnist.epochs": PASSES}),
        ({"num-nodes": 4, "mine.rounds": 3}, {"num-nodes": FLEET, "mine.rounds": ROUNDS}),
        ({"local-epochs": 5, "epochs": 2}, {"epochs": PASSES}),
        ({"num-rounds": 50, "num-nodes": 34}, {}),
        ({"model.num-nodes": 4, "generator.batch-size": 8}, {}),
        ({"num-server-rounds": 9, "xgb.num-rounds": 3}, {"num-server-rounds": ROUNDS}),
    ],
)
def test_the_values_in_a_recording_of_the_app_are_evidence(tmp_path, config, expected):
    assert changed(tmp_path, config, trace=recorded(config)) == expected


def test_rounds_that_only_the_client_reads_or_that_a_strategy_did_not_run_are_not_the_servers(tmp_path):
    config, reads = {"num-rounds": 50}, 'context.run_config["num-rounds"]'

    assert changed(tmp_path / "a", config, client=reads) == {}
    assert changed(tmp_path / "trees", config, client="import xgboost") == {}
    assert changed(tmp_path / "b", config, server=reads, trace=recorded(config, strategy="FedAvg")) == {}
    assert changed(tmp_path / "c", config, server=reads, client=reads, trace=recorded(config)) == {"num-rounds": ROUNDS}


def test_messages_and_node_configs_are_judged_in_the_same_way(tmp_path):
    config, node = {"local-epochs": 2, "pretrain-epochs": 50}, {"batch-size": 4, "gan.batch-size": 4}
    sent = {"config": {"epochs": 2}, "generator": {"epochs": 7}}

    assert changed(tmp_path / "a", config, sent=sent, node=node) == {
        "local-epochs": PASSES,
        "config:epochs": PASSES,
        "node:batch-size": BATCH,
    }
    assert changed(tmp_path / "b", config, sent={"config": {"epochs": 50}}) == {"local-epochs": PASSES}
    assert changed(tmp_path / "c", {}, sent={"config": {"batch_size": 512}}, kind="evaluate") == {}
    assert changed(tmp_path / "d", {"mine.epochs": 2}, sent={"any": {"epochs": 2}}) == {"any:epochs": PASSES}


def test_outside_a_replay_assignment_reads_the_only_key_of_its_kind_in_any_table():
    context = Context(1, 1, {}, RecordDict(), {"mnist.epochs": 3, "gan.batch-size": 9, "batch-size": 4})

    assert (assignment(context).epochs, assignment(context).batch_size) == (3, 4)


@pytest.mark.slow
def test_both_halves_of_an_app_keep_the_keys_of_other_things(tmp_path):
    own = {"model.num-nodes": 64, "xgb.num-rounds": 50, "generator.epochs": 9}
    check = f"    assert {json.dumps(own)}.items() <= context.run_config.items()\n    model = Net()\n"
    server, client = (edited(text, "    model = Net()\n", check) for text in (SERVER, CLIENT))
    build(tmp_path / "app", config=CONFIG | own, server=server, client=client)

    result, files = replay_app(tmp_path)

    assert_exact(result, files)
    assert own.items() <= result.run.config.items()


@pytest.mark.slow
def test_a_doubtful_key_that_was_the_right_one_is_named_with_its_option(tmp_path):
    config = {key.replace("local-", "mnist."): value for key, value in CONFIG.items()}
    build(tmp_path / "app", config=config, client=edited(CLIENT, "local-epochs", "mnist.epochs"))

    with pytest.raises(ReplayError, match=r"--epochs-key mnist\.epochs"):
        replay_app(tmp_path)


@pytest.mark.slow
def test_a_recording_of_the_app_settles_a_doubtful_key(tmp_path):
    config = {key.replace("local-", "mnist."): value for key, value in CONFIG.items()}
    build(tmp_path / "app", config=config, client=edited(CLIENT, "local-epochs", "mnist.epochs"))
    trace = Trace(CLIENTS, run={"workload": "my-app", "config": {"mnist.epochs": 3}})

    assert_exact(*replay_app(tmp_path, trace, fraction=1))
