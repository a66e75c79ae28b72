"""Apps whose sites have their own learning rates are recorded, and replayed into themselves."""

import os
import subprocess
import sys

import pytest

from tests.fleets import fleet
from tests.flower.replays.app.building import (
    CLIENT,
    CONFIG,
    LEGACY_CLIENT,
    LEGACY_SERVER,
    LOOPS,
    SERVER,
    build,
    edited,
    logged,
    replay_app,
)
from tests.flower.replays.app.test_learning_rates import FLEET, SITES, app_with, rates
from tracekit import Trace, load
from tracekit.errors import ReplayError

FACTORS = [1, 0.5, 4, 2, 0.25]
SITE = f"{FACTORS}[context.node_config['partition-id']]"
STRATEGY = """
class Tailoring(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        nodes, messages = sorted(grid.get_node_ids()), []
        for message in super().configure_train(server_round, arrays, config, grid):
            factor = %s[(nodes.index(message.metadata.dst_node_id) + int(os.environ.get("SHIFT", 0))) %% 5]
            own = ConfigRecord({**config, "lr": 0.1 * factor * %s})
            content = RecordDict({"arrays": arrays, "config": own})
            messages.append(Message(content, message.metadata.dst_node_id, "train"))
        return messages
"""
RECORD = """
import random, sys
from tests.flower.recorder.fleet import run
from tracekit_flower import record
from my_app import client_app, server_app

def client(message, context):
    context.node_config = {**context.node_config, "tracekit-id": str(context.node_config["partition-id"])}
    context.node_config |= NODES[context.node_config["partition-id"]]
    context.run_config = CONFIG
    return recorded(message, context)

recorded = record(client_app.app)
random.seed(3)
run(record(server_app.app, "../trace.h5"), client, 5, **CONFIG)
"""
APPS = {
    "table": (f"0.1 * {SITE}", None),
    "factor": (f"context.run_config['lr'] * {SITE}", None),
    "factor and decay": (f"context.run_config['lr'] * {SITE} * 0.8 ** round", None),
    "factor and decay by turn": (f"context.run_config['lr'] * {SITE} / turn(context, phase)", None),
    "node config": ("context.node_config.get('lr', context.run_config['lr'])", None),
    "node config and decay": ("context.node_config.get('lr', context.run_config['lr']) / round", None),
    "server": ("SENT.get('lr', 0)", "1"),
    "server and decay": ("SENT.get('lr', 0)", "0.8 ** server_round"),
}
HELPERS = """
from flwr.app import ConfigRecord
SENT = {}

def turn(context, phase):
    state = context.state.setdefault("turns", ConfigRecord({"count": 0}))
    state["count"] += phase == "train"
    return max(state["count"], 1)
"""


def record_app(folder, rate, decay, fraction):
    """Build and record an app. The server's node ids come in another order than in a replay, as real ones do."""
    task = edited(edited(LOOPS, "lr=0.1", f"lr={rate}"), "dict(phase", "dict(rate=optimizer.defaults['lr'], phase")
    client = edited(
        CLIENT,
        '    loss = run(model, loader, context, "train"',
        '    SENT.update(config)\n    loss = run(model, loader, context, "train"',
    )
    kind = "Tailoring" if decay else "FedAvg"
    server = edited(SERVER, "FedAvg(min_available_nodes=10)", f"{kind}({fraction}, 0.0)")
    server = f"import os\nfrom flwr.app import Message, RecordDict\n{server}{STRATEGY % (FACTORS, decay)}"
    config = CONFIG | {"num-server-rounds": 5, "local-epochs": 1, "lr": 0.1}
    app = build(folder / "app", loops=task + HELPERS, client=client, server=server, config=config)
    nodes = [{"lr": 0.1 * factor} if "node_config.get" in rate else {} for factor in FACTORS]
    code = f"CONFIG, NODES = {config!r}, {nodes!r}\n{RECORD}"
    paths = os.pathsep.join(sys.path)
    subprocess.run(
        [sys.executable, "-c", code], cwd=app, check=True, env=os.environ | {"SHIFT": "2", "PYTHONPATH": paths}
    )
    (app / "log.jsonl").rename(folder / "log.jsonl")
    return load(folder / "trace.h5")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fraction"), [*((name, 0.6) for name in APPS), ("server and decay", 1.0)])
def test_an_app_replays_its_sites_rates(tmp_path, caplog, name, fraction):
    trace = record_app(tmp_path, *APPS[name], fraction)

    result, files = replay_app(tmp_path, trace)

    then, now = ([(e["round"], e["tracekit-id"]) for e in logged(each, "train")] for each in (tmp_path, files))
    assert now == then
    assert rates(files) == pytest.approx(rates(tmp_path))
    assert "learning-rate" in result.run.factors
    assert [text for text in caplog.messages if " differs" in text] == []


@pytest.mark.slow
def test_rates_that_were_all_lower_in_the_recording_are_named(tmp_path, caplog):
    app_with(tmp_path, "context.node_config.get('lr', context.run_config['lr'])", lr=0.1)
    trace = Trace(FLEET.clients, FLEET.rounds, {"workload": "my-app"})

    replay_app(tmp_path, trace)
    _, files = replay_app(tmp_path, trace, name="again", run_config="lr=0.02")

    [said] = [text for text in caplog.messages if " differs" in text]
    assert "5 times" in said
    assert said.endswith("add --run-config lr=0.02.")
    assert rates(files) == pytest.approx(2 * [0.01, 0.02, 0.08])


@pytest.mark.slow
def test_a_planned_change_that_the_app_ignores_is_not_taken_for_a_schedule(tmp_path):
    app_with(tmp_path, "[0.01, 0.02, 0.08][context.node_config['partition-id']]")
    profile = {key: value for key, value in SITES[2].items() if key != "id"}
    changed = SITES[2] | {"changes": [profile | {"round": 3, "learning_rate": 0.04}]}
    trace = fleet(["0", "2"], ["1", "2"], ["0", "1", "2"], clients=[*SITES[:2], changed])

    with pytest.raises(ReplayError, match="learning-rate did not take effect: in round 3"):
        replay_app(tmp_path, trace)


def test_the_rates_that_a_server_tailors_give_way_to_the_traces(tmp_path):
    app = app_with(tmp_path, "SENT.get('lr', 0)") / "my_app"
    for name, old, new in [
        ("task", "def Net", f"{HELPERS}\ndef Net"),
        ("client_app", '["config"]\n', '["config"]\n    SENT.update(config)\n'),
        (
            "server_app",
            "app = S",
            f"import os\nfrom flwr.app import *\n{STRATEGY % (FACTORS, 'server_round')}\napp = S",
        ),
        ("server_app", "= FedAvg(", "= Tailoring("),
    ]:
        (app / f"{name}.py").write_text(edited((app / f"{name}.py").read_text(), old, new))

    assert rates(replay_app(tmp_path, FLEET)[1]) == pytest.approx([0.05, 0.1, 0.4, 0.1, 0.2, 0.8])


@pytest.mark.slow
def test_the_rates_that_a_legacy_server_tailors_give_way_too(tmp_path):
    tailoring = """
class Tailoring(FedAvg):
    def configure_fit(self, *args, **kwargs):
        pairs = super().configure_fit(*args, **kwargs)
        rates = dict(zip(sorted(int(proxy.cid) for proxy, _ in pairs), [0.3, 0.1, 0.05]))
        return [(proxy, type(ins)(ins.parameters, ins.config | {"lr": rates[int(proxy.cid)]})) for proxy, ins in pairs]

def config("""
    server = edited(edited(LEGACY_SERVER, "= FedAvg(", "= Tailoring("), "def config(", tailoring)
    client = edited(LEGACY_CLIENT, "self.take(parameters)\n", "self.take(parameters); SENT.update(config)\n")
    app = app_with(tmp_path, "SENT.get('lr', 0)") / "my_app"
    (app / "task.py").write_text(HELPERS + (app / "task.py").read_text())
    (app / "server_app.py").write_text(server)
    (app / "client_app.py").write_text(client)

    assert rates(replay_app(tmp_path, FLEET)[1]) == pytest.approx(2 * [0.05, 0.1, 0.4])


SCHEDULERS = {
    "StepLR": ("torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5).step", [0.1, 0.05]),
    "OneCycleLR": (
        "torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, 1000, anneal_strategy='linear').step",
        [0.04, 0.04 + 0.96 / 299],
    ),
    "by hand": ("lambda: set_rate(optimizer)", [0.1, 0.03]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_hard_coded_rate_is_multiplied_throughout_its_schedule(tmp_path, name):
    scheduler, own = SCHEDULERS[name]
    task = edited(LOOPS, "    passes, sizes", f"    advance, moves = {scheduler}, []\n    passes, sizes")
    task = edited(edited(task, ", momentum=0.5", ""), "dict(phase", "dict(moves=moves[:2], phase")
    step = """optimizer.param_groups[0]["momentum"], before = 0, model.bias.detach().clone()
                optimizer.step()
                moves.append(((before - model.bias).norm() / model.bias.grad.norm()).item())
                advance()"""
    by_hand = "\ndef set_rate(optimizer):\n    optimizer.param_groups[0]['lr'] = 0.03\n" * (name == "by hand")
    build(tmp_path / "app", loops=edited(task, "optimizer.step()", step) + by_hand)

    result, files = replay_app(tmp_path, FLEET, rounds=1)

    moves = [move for entry in logged(files, "train") for move in entry["moves"]]
    assert moves == pytest.approx([rate * multiple for multiple in (0.5, 1, 4) for rate in own], rel=1e-3)
    assert "learning-rate" in result.run.factors
