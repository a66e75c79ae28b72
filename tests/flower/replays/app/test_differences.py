"""An app's optimizer, accumulation, strategy and run config against the recording's, by the app's own log."""

import pytest
from flwr.app import ArrayRecord
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from tests.fleets import fleet
from tests.flower.recorder import fleet as recording
from tests.flower.replays.app.building import (
    CLIENTS,
    CONFIG,
    EVERYONE,
    LEGACY_CLIENT,
    LEGACY_SERVER,
    LOOPS,
    build,
    edited,
    logged,
    replay_app,
)
from tracekit import Trace, load
from tracekit_flower import record
from tracekit_flower.replays.app.optimization import find_keys
from tracekit_flower.replays.app.source import SourceCode

OWN = [("Adam", 2), ("SGD", 1), ("RMSprop", 4)]
SITES = [client | {"optimizer": name, "accumulation": n} for client, (name, n) in zip(CLIENTS, OWN, strict=True)]
KEYS = {"optimizer": "sgd", "gradient_accumulation_steps": 1}
BY_NAME = "dict(sgd=torch.optim.SGD, adam=torch.optim.Adam, rmsprop=torch.optim.RMSprop)[{}]"
FROM_CONFIG = BY_NAME.format("context.run_config['optimizer']"), "context.run_config['gradient_accumulation_steps']"


def app_with(folder, optimizer, accumulation, config, **parts):
    """An app that has these expressions as its optimizer's class and its accumulation, and logs them."""
    task = edited(LOOPS, "torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)", "kind(model.parameters(), 0.01)")
    task = edited(task, "    optimizer = ", f"    kind, every = {optimizer}, {accumulation}\n    optimizer = ")
    task = edited(task, "for batch in loader:", "for number, batch in enumerate(loader, 1):")
    task = edited(task, "                optimizer.zero_grad()\n", "")
    step = "if number % every == 0 or number == len(loader): optimizer.step(); optimizer.zero_grad()"
    task = edited(edited(task, "optimizer.step()", step), "entry = dict(", "entry = dict(used=[kind.__name__, every], ")
    return build(folder / "app", config=CONFIG | config, loops=task, **parts)


def used(files):
    return [tuple(entry["used"]) for entry in logged(files, "train")]


def said(caplog):
    return [text for text in caplog.messages if " differs" in text]


def recorded(sites=SITES, **run):
    trace = fleet(EVERYONE, clients=sites)
    return Trace(trace.clients, trace.rounds, run)


def test_each_client_gets_its_optimizer_and_accumulation_through_the_config(tmp_path, caplog):
    app_with(tmp_path, *FROM_CONFIG, KEYS)

    result, files = replay_app(tmp_path, recorded())

    assert used(files) == [(client.optimizer, client.accumulation) for client in result.clients] == OWN
    assert said(caplog) == []
    assert result.run.config.keys().isdisjoint(KEYS)


def test_what_the_user_sets_wins_and_is_named_before_and_after(tmp_path, caplog):
    app_with(tmp_path, *FROM_CONFIG, KEYS | {"decay": 0.5})
    config = CONFIG | KEYS | {"decay": 0.9, "data-path": None}
    trace = recorded(workload="resnet", strategy="FedMedian", config=config)

    _, files = replay_app(tmp_path, trace, run_config="optimizer='adam' gradient_accumulation_steps=2")

    assert used(files) == 3 * [("Adam", 2)]
    strategy, decay, optimizer, accumulation = said(caplog)[:4]
    assert said(caplog)[4:] == said(caplog)[:4]
    assert strategy.endswith("FedAvg in the replay. To replay what was recorded, pass --strategy fedmedian.")
    assert decay.endswith("add --run-config decay=0.9.")
    assert "2 of 3 clients: RMSprop, SGD in the recording, Adam in the replay" in optimizer
    assert accumulation.endswith("leave gradient_accumulation_steps out of --run-config and --node-config.")


@pytest.mark.slow
def test_an_app_without_keys_is_told_before_and_after(tmp_path, caplog):
    app_with(tmp_path, "torch.optim.SGD", "1", {})

    replay_app(tmp_path, recorded())

    assert said(caplog)[:2] == said(caplog)[2:]
    assert "Adam, RMSprop in the recording, SGD in the replay" in said(caplog)[0]
    assert "2, 4 in the recording, 1 in the replay" in said(caplog)[1]


@pytest.mark.slow
@pytest.mark.parametrize("run", [{"workload": "my-app"}, {"source": "simulation"}])
def test_an_app_whose_code_chooses_by_site_replays_its_recording_in_silence(tmp_path, caplog, run):
    site = "[context.node_config['partition-id']]"
    app_with(tmp_path, BY_NAME.format(f"['adam', 'sgd', 'rmsprop']{site}"), f"[2, 1, 4]{site}", {})

    _, files = replay_app(tmp_path, recorded(strategy="FedAvg", **run))

    assert (used(files), said(caplog)) == (OWN, [])


@pytest.mark.slow
def test_an_app_may_look_for_both_in_its_node_config_where_the_users_value_wins(tmp_path, caplog):
    kind = BY_NAME.format("context.node_config.get('optimizer', 'sgd')")
    app_with(tmp_path, kind, "context.node_config.get('accum-steps', 1)", {})

    assert (used(replay_app(tmp_path, recorded())[1]), said(caplog)) == (OWN, [])

    _, files = replay_app(tmp_path, recorded(), name="adam", node_config="optimizer='adam'")
    assert used(files) == [("Adam", 2), ("Adam", 1), ("Adam", 4)]
    assert ["leave optimizer out" in text for text in said(caplog)] == [True, True]


@pytest.mark.slow
def test_a_client_with_few_batches_keeps_the_apps_larger_accumulation(tmp_path, caplog):
    app_with(tmp_path, *FROM_CONFIG, KEYS | {"gradient_accumulation_steps": 4})
    first, _ = replay_app(tmp_path, recorded(CLIENTS), name="first")
    assert [client.accumulation for client in first.clients] == [4, 3, 4]

    _, files = replay_app(tmp_path, first)

    assert (used(files), said(caplog)) == (3 * [("SGD", 4)], [])


@pytest.mark.slow
def test_a_legacy_server_may_send_the_optimizer(tmp_path, caplog):
    server = edited(LEGACY_SERVER, '"round": round,', '"round": round, "optim": "SGD", "grad_accum": "1",')
    client = edited(LEGACY_CLIENT, "self.take(parameters)\n", "self.take(parameters); SENT.update(config)\n")
    kind, every = "getattr(torch.optim, SENT.get('optim', 'SGD'))", "int(SENT.get('grad_accum', 1))"
    task = app_with(tmp_path, kind, every, {}, client=client, server=server) / "my_app/task.py"
    task.write_text(f"SENT = {{}}\n{task.read_text()}")

    _, files = replay_app(tmp_path, recorded())

    assert (used(files), said(caplog)) == (OWN, [])


@pytest.mark.parametrize(
    ("own", "code", "name", "spelled"),
    [
        ("sgd", "", "AdamW", "adamw"),
        ("SGD", "", "adamw", "AdamW"),
        ("ADAM", "", "RMSprop", "RMSPROP"),
        ("torch.optim.Adam", "", "SGD", "torch.optim.SGD"),
        ("sgd", "{'sgd': SGD, 'adam_w': AdamW}", "AdamW", "adam_w"),
        ("SGD", "{'SGD': SGD, 'ADAM': Adam}", "Adam", "ADAM"),
        ("adam", "Adam if name == 'adam' else SGD", "SGD", "sgd"),
        ("sgd", "{'sgd': SGD}  # no Adam yet", "Adam", "sgd"),
        ("sgd", "{'sgd': ProxSGD}", "ProxSGD", "sgd"),
    ],
)
def test_an_optimizer_is_spelled_as_the_app_spells_it(tmp_path, own, code, name, spelled):
    (tmp_path / "task.py").write_text(code)

    assert find_keys({"optimizer": own}, {}, SourceCode(tmp_path), [name], []).spelled(name, own) == spelled


@pytest.mark.parametrize("legacy", [False, True])
def test_a_recorded_strategy_finds_the_run_config(tmp_path, legacy):
    path = tmp_path / "trace.h5"
    if legacy:
        parts = ServerAppComponents(strategy=record(LegacyFedAvg(), path), config=ServerConfig(1))
        server, client = ServerApp(server_fn=lambda context: parts), record(recording.ClientApp(recording.client_fn))
    else:
        start = record(FedAvg(), path).start
        server = recording.server(lambda grid, context: start(grid, ArrayRecord(recording.initial()), 1))
        client = record(recording.message_client())

    recording.run(server, client, lr=0.1, token="secret")

    assert load(path).run.config == {"lr": 0.1, "token": None}
