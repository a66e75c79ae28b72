"""What is left to the app, judged by the app's own log."""

import pytest

from tests.fleets import fleet, participants
from tests.flower.replays.app.building import (
    CLIENTS,
    EVERYONE,
    FLEET,
    LEGACY_CLIENT,
    LEGACY_SERVER,
    SERVER,
    build,
    edited,
    logged,
    replay_app,
)
from tracekit import Trace, TracekitError, plan
from tracekit_flower import replay

LAST_TWO = (
    edited(SERVER, "strategy = FedAvg(", "strategy = LastTwo(")
    + """
from flwr.app import Message, RecordDict

class LastTwo(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["server-round"] = server_round
        content = RecordDict({"arrays": arrays, "config": config})
        return [Message(content, node, "train") for node in sorted(grid.get_node_ids())[-2:]]
"""
)


def trained(files):
    return [(entry["round"], entry["tracekit-id"]) for entry in logged(files, "train")]


def test_an_app_that_trains_everyone_does_so_on_a_table_with_no_rounds(tmp_path, caplog):
    caplog.set_level("INFO", "tracekit")
    build(tmp_path / "app")

    result, files = replay_app(tmp_path, Trace(CLIENTS))

    assert trained(files) == [(round, client) for round in (1, 2) for client in EVERYONE]
    assert result.run.factors == ["batch-size", "epochs", "volume", "labels"]
    assert "so the app picks its clients" in caplog.text


def test_a_strategy_that_selects_is_overruled_aloud_unless_participation_is_left_to_it(tmp_path, caplog):
    build(tmp_path / "app", server=LAST_TWO)
    turns = [{"id": name, "seconds": seconds} for name, seconds in (("0", 9.0), ("1", 2.0), ("2", 3.0))]
    trace = Trace(CLIENTS, [{"round": 1, "clients": turns}, {"round": 2, "clients": turns[:1]}])

    overruled, _ = replay_app(tmp_path, trace)
    left, files = replay_app(tmp_path, trace, name="left", leave="participation")

    assert participants(overruled) == participants(trace)
    assert caplog.text.count("add --leave participation") == 1
    assert trained(files) == [(1, "1"), (1, "2"), (2, "1"), (2, "2")]
    assert [round.simulated_seconds for round in left.rounds if round.round] == pytest.approx([3, 3])
    assert (left.run.factors, left.run.unverified_factors) == (
        ["batch-size", "epochs", "volume", "labels", "timing"],
        [],
    )


def test_a_legacy_strategy_keeps_its_criterion(tmp_path):
    server = (
        edited(LEGACY_SERVER, "strategy = FedAvg(", "strategy = Picky(")
        + """
from flwr.common import FitIns

class Picky(FedAvg):
    def select(self, client):
        return client.node_id != self.first

    def configure_fit(self, server_round, parameters, client_manager):
        self.first = min(client.node_id for client in client_manager.all().values())
        return [(client, FitIns(parameters, config(server_round))) for client in client_manager.sample(2, 2, self)]
"""
    )
    build(tmp_path / "app", client=LEGACY_CLIENT, server=server)

    _, files = replay_app(tmp_path, fleet(["0"], ["0"], clients=CLIENTS), leave="participation")

    assert trained(files) == [(1, "1"), (1, "2"), (2, "1"), (2, "2")]


def test_a_scalar_that_is_left_is_the_apps_own(tmp_path):
    build(tmp_path / "app")

    result, files = replay_app(tmp_path, leave="epochs", rounds=1)

    assert [(len(entry["passes"]), entry["batch_size"]) for entry in logged(files, "train")] == [
        (7, 8),
        (7, 16),
        (7, 5),
    ]
    assert "epochs" not in result.run.factors + result.run.unverified_factors


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"leave": "epochs", "epochs": 2}, "and --epochs sets it"),
        ({"leave": "labels", "only": "labels"}, "and --only sets it"),
        ({"leave": "participation", "fraction": 0.5}, "and --fraction sets it"),
        ({"leave": "volume", "scale": 2}, "and --scale sets it"),
        ({"leave": "speed"}, "--leave: there is no factor 'speed'"),
    ],
)
def test_a_factor_cannot_be_both_left_and_set(options, reason):
    with pytest.raises(TracekitError, match=reason):
        plan(FLEET, **options)


def test_only_an_app_can_be_left_a_factor():
    with pytest.raises(TracekitError, match="--leave is for an app"):
        replay(FLEET, leave="participation")


def test_a_flag_takes_a_lacking_factor_from_the_app_and_a_dry_run_makes_up_no_picks():
    left, sampled = (plan(Trace(CLIENTS), app_values={}, rounds=1, fraction=share) for share in (None, 0.5))
    assert (participants(left.to_trace()), len(sampled.turns(1))) == ([{}], 1)
    assert left.digest() != plan(Trace(CLIENTS), app_values={}, rounds=1, fraction=1.0).digest()


def test_a_strategy_that_yields_a_message_for_each_client_gets_the_plans_clients(tmp_path):
    server = (
        edited(SERVER, "strategy = FedAvg(", "strategy = Tailor(")
        + """
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import strategy_utils

class Tailor(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        for node in strategy_utils.sample_nodes(grid, 3, 3)[0]:
            own = ConfigRecord({"server-round": server_round, "node": node})
            yield Message(RecordDict({"arrays": arrays, "config": own}), node, "train")
"""
    )
    build(tmp_path / "app", server=server)

    _, files = replay_app(tmp_path, fleet(["1"], ["0", "2"], clients=CLIENTS))

    assert trained(files) == [(1, "1"), (2, "0"), (2, "2")]
