"""The factor learning-rate in an app, judged by the app's own log."""

import pytest

from tests.fleets import fleet
from tests.flower.replays.app.building import (
    CLIENTS,
    CONFIG,
    EVERYONE,
    LOOPS,
    build,
    edited,
    logged,
    replay_app,
)
from tracekit.errors import ReplayError

RATES = [0.01, 0.02, 0.08]
SITES = [{**client, "learning_rate": rate} for client, rate in zip(CLIENTS, RATES, strict=True)]
FLEET = fleet(EVERYONE, EVERYONE, clients=SITES)


def app_with(folder, rate, **config):
    """An app whose rate is the expression `rate`, and which logs it."""
    task = edited(LOOPS, "lr=0.1", f"lr={rate}")
    task = edited(task, "entry = dict(", "entry = dict(rate=optimizer.param_groups[0]['lr'], ")
    return build(folder / "app", config={**CONFIG, **config}, loops=task)


def rates(files):
    return [entry["rate"] for entry in logged(files, "train")]


def test_each_client_gets_its_multiple_of_the_apps_rate_and_schedule(tmp_path):
    app_with(tmp_path, "context.run_config['lr'] / round", **{"lr": 0.1, "server-lr": 1.0})

    result, files = replay_app(tmp_path, FLEET, run_config="lr=0.2")

    assert rates(files) == pytest.approx([0.1, 0.2, 0.8, 0.05, 0.1, 0.4])
    assert "learning-rate" in result.run.factors
    assert result.run.config["lr"] == 0.2


def test_a_hard_coded_rate_stops_the_replay_unless_the_factor_is_left_out(tmp_path):
    app_with(tmp_path, "0.1")

    with pytest.raises(ReplayError, match=r"(?s)learning-rate did not take effect.*--except learning-rate"):
        replay_app(tmp_path, FLEET)

    assert set(rates(replay_app(tmp_path, FLEET, name="left", exclude="learning-rate")[1])) == {0.1}
