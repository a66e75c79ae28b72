from textwrap import dedent

import pytest
import torch

from tests.fleets import fleet, participants
from tests.flower.replays.app.building import (
    CLIENT,
    CLIENTS,
    CONFIG,
    LEGACY_CLIENT,
    LEGACY_SERVER,
    LOOPS,
    PLAIN_DATA,
    SERVER,
    assert_exact,
    build,
    edited,
    logged,
    points,
    replay_app,
)
from tracekit.errors import ReplayError, TracekitError

IN_ORDER = edited(PLAIN_DATA, "shuffle=True", "shuffle=False")
OWN_TERM = edited(
    edited(CLIENT, 'context.run_config["local-epochs"]', 'context.run_config["local-epochs"], pull'),
    '    loss = run(model, loader, context, "train"',
    "    w0 = [p.detach().clone() for p in model.parameters()]\n"
    '    pull = lambda m: config["proximal-mu"] / 2 * sum((p - q).pow(2).sum() for p, q in zip(m.parameters(), w0))\n'
    '    loss = run(model, loader, context, "train"',
)
SECURE_SERVER = """
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from .task import *

app = ServerApp()

@app.main()
def main(grid, context):
    config = lambda round: {"round": round, "local_epochs": 9}
    first = ndarrays_to_parameters([value.numpy() for value in Net().state_dict().values()])
    strategy = FedAvg(on_fit_config_fn=config, on_evaluate_config_fn=config, initial_parameters=first)
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))
    workflow(grid, LegacyContext(context, ServerConfig(num_rounds=50), strategy))
"""


def final_model(tmp_path, **settings):
    _, files = replay_app(tmp_path, name=str(len(list(tmp_path.iterdir()))), **settings)
    return torch.load(files / "final_model.pt"), files


def plain_fedprox(files, mu):
    """The same rounds in a loop of its own, on the samples that the app logged."""
    x, y = map(torch.from_numpy, points())
    weights = torch.load(files / "first_model.pt")
    for round in (1, 2):
        total = dict.fromkeys(weights, 0)
        for entry in (entry for entry in logged(files, "train") if entry["round"] == round):
            model = torch.nn.Linear(4, 3)
            model.load_state_dict(weights)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
            for rows in (
                batch for order in entry["passes"] for batch in torch.tensor(order).split(entry["batch_size"])
            ):
                distance = sum((value - weights[name]).square().sum() for name, value in model.named_parameters())
                optimizer.zero_grad()
                (torch.nn.functional.cross_entropy(model(x[rows, 1:]), y[rows]) + mu / 2 * distance).backward()
                optimizer.step()
            total = {
                name: total[name] + value * len(entry["labels"]) / 120 for name, value in model.state_dict().items()
            }
        weights = total
    return weights


def test_fedprox_is_fedavg_without_mu_and_matches_a_plain_loop_with_it(tmp_path):
    build(tmp_path / "app")

    own, _ = final_model(tmp_path)
    without, _ = final_model(tmp_path, strategy="fedprox:mu=0")
    pulled, files = final_model(tmp_path, strategy="fedprox:mu=0.5")

    torch.testing.assert_close(without, own, rtol=0, atol=0)
    torch.testing.assert_close(pulled, plain_fedprox(files, 0.5))
    assert (pulled["weight"] - own["weight"]).abs().max() > 0.01


@pytest.mark.parametrize(("strategy", "mu"), [("fedprox:mu=0.5", 0.5), ("fedavg", 0), (None, 0.2)])
def test_an_app_with_its_own_proximal_term_gets_it_once(tmp_path, strategy, mu):
    server = SERVER.replace("FedAvg", "FedProx").replace("min_available_nodes=10", "proximal_mu=0.2")
    build(tmp_path / "app", client=OWN_TERM, server=server)

    model, files = final_model(tmp_path, strategy=strategy)

    torch.testing.assert_close(model, plain_fedprox(files, mu))


def test_fedprox_is_refused_when_no_optimizer_steps(tmp_path):
    build(tmp_path / "app", loops=edited(LOOPS, "optimizer.step()", "model.weight.data -= 0.1 * model.weight.grad"))

    with pytest.raises(ReplayError, match="proximal term cannot be applied"):
        replay_app(tmp_path, strategy="fedprox:mu=0.1")


def test_a_swapped_strategy_keeps_the_apps_evaluation_and_aggregation_settings(tmp_path):
    settings = "fraction_evaluate=0, train_metrics_aggr_fn=lambda replies, key: MetricRecord({'replies': len(replies)})"
    server = edited(SERVER, "min_available_nodes=10", settings).replace("ArrayRecord\n", "ArrayRecord, MetricRecord\n")
    build(tmp_path / "app", server=edited(server, '"])', "\"], evaluate_fn=lambda n, _: MetricRecord({'n': n}))"))

    result, files = replay_app(tmp_path, strategy="fedmedian")

    assert "FedMedian" in result.run.strategy
    assert (result.rounds[-1].metrics.train, result.rounds[-1].metrics.central) == ({"replies": 3}, {"n": 2})
    assert logged(files, "evaluate") == []


@pytest.mark.parametrize(
    ("method", "body", "reason"),
    [
        (
            "aggregate_train",
            "return super().aggregate_train(*args)",
            "own strategy FedAvg, and lose its aggregate_train",
        ),
        (
            "start",
            "args[0].send_and_receive(self.configure_train(1, args[1], ConfigRecord(), args[0]))",
            "loop of its own",
        ),
    ],
)
def test_an_apps_own_strategy_is_never_lost(tmp_path, method, body, reason):
    own = f"from flwr.app import ConfigRecord\nclass FedAvg(FedAvg):\n    def {method}(self, *args):\n        {body}\n"
    build(tmp_path / "app", server=edited(SERVER, "app = ServerApp()", f"{own}app = ServerApp()"))

    with pytest.raises(ReplayError, match=reason):
        replay_app(tmp_path, strategy="fedadam")


def test_a_legacy_app_gets_its_epochs_in_the_servers_config_and_the_plans_rounds(tmp_path):
    build(tmp_path / "app", client=LEGACY_CLIENT, server=LEGACY_SERVER)

    one, files = replay_app(tmp_path)
    two, _ = replay_app(tmp_path, name="two", workers=2)

    assert_exact(one, files)
    assert [round.metrics.central for round in one.rounds] == [round.metrics.central for round in two.rounds]


@pytest.mark.parametrize("strategy", [None, "fedadam", "fedprox:mu=0.5"])
def test_failures_late_joiners_and_lonely_rounds_are_replayed_under_legacy_strategies(tmp_path, strategy):
    build(tmp_path / "app", client=LEGACY_CLIENT, server=LEGACY_SERVER)
    rounds = [{"0": "ok", "1": "error"}, {"1": "timeout"}, {"2": "ok"}, {"0": "lost", "1": "ok", "2": "ok"}]

    result, files = replay_app(tmp_path, fleet(*rounds, clients=CLIENTS), strategy=strategy)

    assert participants(result) == rounds
    assert [(e["round"], e["tracekit-id"]) for e in logged(files, "train")] == [(1, "0"), (3, "2"), (4, "1"), (4, "2")]
    assert (strategy or "fedavg").partition(":")[0] in result.run.strategy.lower()
    losses = [round.metrics.central["loss"] for round in result.rounds]
    assert losses[0] != losses[1] == losses[2] != losses[3]


@pytest.mark.parametrize(
    ("client", "server"), [(CLIENT, SERVER), (LEGACY_CLIENT, LEGACY_SERVER)], ids=["new", "legacy"]
)
def test_a_cyclic_strategy_gets_through_a_round_without_clients(tmp_path, client, server):
    server = server.replace("import FedAvg", "import FedXgbCyclic as FedAvg").replace("evaluate_fn=evaluate, ", "")
    # The legacy one keeps only the last array, which it takes for a whole model.
    build(tmp_path / "app", client=client.replace("self.take(parameters)", "pass"), server=server)

    _, files = replay_app(tmp_path, fleet(["2"], [], ["0"], clients=CLIENTS))

    assert [(entry["round"], entry["tracekit-id"]) for entry in logged(files, "train")] == [(1, "2"), (3, "0")]


def test_an_app_with_secure_aggregation_is_steered_and_verified(tmp_path):
    client = edited(LEGACY_CLIENT, "ClientApp(client_fn)", "ClientApp(client_fn, mods=[secaggplus_mod])")
    build(tmp_path / "app", client=f"from flwr.client.mod import secaggplus_mod\n{client}", server=SECURE_SERVER)

    result, files = replay_app(tmp_path)

    assert [len(entry["labels"]) for entry in logged(files, "train")] == [60, 41, 19] * 2
    assert {"batch-size", "epochs", "volume", "labels"} <= set(result.run.factors)


def test_differential_privacy_stays_around_a_swapped_strategy_and_hides_no_labels(tmp_path):
    private = "DifferentialPrivacyClientSideFixedClipping"
    server = edited(SERVER, "FedAvg(min_available_nodes=10)", f"{private}(FedAvg(), 0.0, 0.01, 3)")
    client = edited(CLIENT, "@app.train()", "from flwr.clientapp.mod import *\n@app.train(mods=[fixedclipping_mod])")
    build(tmp_path / "app", client=client, server=server.replace("import FedAvg", f"import FedAvg, {private}"))

    result, files = replay_app(tmp_path, strategy="fedmedian")

    assert_exact(result, files)
    assert all(row.update_norm < 0.0101 for row in result.rounds[-1].clients if row.phase == "train")


def test_a_server_with_its_own_loop_follows_the_rounds_key_and_cannot_wait_for_ever(tmp_path, monkeypatch):
    loop = """
    while len(grid.get_node_ids()) < context.run_config["least"]:
        time.sleep(0.01)
    for round in range(1, context.run_config["num-server-rounds"] + 1):
        config = ConfigRecord({"server-round": round})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "config": config})
        for phase in ("train", "evaluate"):
            grid.send_and_receive([Message(content, node, phase) for node in grid.get_node_ids()])
"""
    server = "import time\nfrom flwr.app import *\n" + SERVER[: SERVER.index("    strategy =")] + loop
    build(tmp_path / "app", server=server, config={**CONFIG, "num-server-rounds": 50, "least": 3})

    assert_exact(*replay_app(tmp_path))
    with (tmp_path / "app/my_app/server_app.py").open("a") as file:
        file.write("from tracekit_flower.replays.app import server\nserver.PATIENCE_SECONDS = 0.1\n")
    with pytest.raises(ReplayError, match="keeps waiting for nodes, but all 3"):
        replay_app(tmp_path, name="waiting", run_config="least=4")


def test_a_strategy_that_needs_a_value_names_it(tmp_path):
    build(tmp_path / "app")

    with pytest.raises(TracekitError, match="as in --strategy qfedavg:client_learning_rate=VALUE"):
        replay_app(tmp_path, strategy="qfedavg")


def test_a_legacy_strategy_that_inherits_from_nothing_gets_the_plans_clients(tmp_path):
    server = edited(LEGACY_SERVER, "strategy=strategy,", "strategy=Passing(strategy),") + dedent("""
        class Passing:
            def __init__(self, inner):
                self.inner = inner

        def passed_on(name):
            method = vars(FedAvg)[name]
            return lambda self, *arguments, **keywords: method(self.inner, *arguments, **keywords)

        for name in Strategy.__abstractmethods__:
            setattr(Passing, name, passed_on(name))
    """)
    build(tmp_path / "app", client=LEGACY_CLIENT, server=edited(server, "import FedAvg", "import FedAvg, Strategy"))
    trace = fleet(["1"], ["0", "2"], clients=CLIENTS)

    result, _ = replay_app(tmp_path, trace)

    assert participants(result) == participants(trace)
