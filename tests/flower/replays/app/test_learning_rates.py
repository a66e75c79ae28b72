"""The factor learning-rate in an app, judged by the app's own log."""

import pytest

from tests.fleets import fleet
from tests.flower.replays.app import test_assignment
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


def test_a_hard_coded_rate_is_multiplied_unless_the_factor_is_left_out(tmp_path):
    app_with(tmp_path, "0.1")

    assert rates(replay_app(tmp_path, FLEET)[1]) == pytest.approx(2 * [0.05, 0.1, 0.4])
    assert set(rates(replay_app(tmp_path, FLEET, name="left", exclude="learning-rate")[1])) == {0.1}


BY_SITE = "context.run_config['lr'] * [0.1, 0.2, 0.8][context.node_config['partition-id']]"
SAVING = """            if phase == "train" and not sizes:  # As large as a download.
                Path(f"turn-{len(list(Path().glob('turn-*')))}").write_bytes(bytes(1 << 20))
            passes[-1] +="""


def test_an_app_that_scales_its_rate_by_site_replays_its_own_rates_and_the_rehearsal_leaves_no_file(tmp_path):
    task = app_with(tmp_path, BY_SITE, lr=0.1) / "my_app/task.py"
    task.write_text(edited(task.read_text(), "            passes[-1] +=", SAVING))

    result, files = replay_app(tmp_path, FLEET)

    assert rates(files) == pytest.approx(2 * RATES)
    assert "learning-rate" in result.run.factors
    assert len(list(files.glob("turn-*"))) == 6


@pytest.mark.slow
def test_a_rate_that_the_app_scales_by_the_planned_batch_size_is_not_scaled_again(tmp_path):
    app_with(tmp_path, "context.run_config['lr'] * loader.batch_size / 8", lr=0.1)
    sites = [{**client, "learning_rate": 0.1 * client["batch_size"] / 8} for client in CLIENTS]

    _, files = replay_app(tmp_path, fleet(EVERYONE, clients=sites))

    assert rates(files) == pytest.approx([0.1, 0.2, 0.0625])


@pytest.mark.slow
def test_rates_that_the_node_configs_give_are_not_multiplied(tmp_path):
    app_with(tmp_path, "context.node_config['lr']")
    (nodes := tmp_path / "nodes.toml").write_text("".join(f"[{id}]\nlr = {rate}\n" for id, rate in enumerate(RATES)))

    _, files = replay_app(tmp_path, FLEET, node_config=str(nodes), rounds=1)

    assert rates(files) == pytest.approx(RATES)


@pytest.mark.slow
def test_an_app_without_pytorch_keeps_the_rates_that_it_declares(tmp_path):
    rate = edited(BY_SITE, "context.node_config['partition-id']", "int(context.node_config['tracekit-id'])")
    client = edited(test_assignment.CLIENT, "declare(", f"declare(learning_rate={rate}, ")
    loops = edited(test_assignment.LOOPS, "entry = dict(", f"entry = dict(rate={rate}, ")
    test_assignment.build_sklearn(tmp_path, client=client, loops=loops, config={**CONFIG, "lr": 0.1})

    _, files = replay_app(tmp_path, FLEET, rounds=1)

    assert rates(files) == pytest.approx(RATES)


@pytest.mark.slow
def test_a_client_between_the_rehearsed_two_is_still_checked(tmp_path):
    app_with(tmp_path, edited(BY_SITE, "0.2", "0.5"), lr=0.1)

    with pytest.raises(ReplayError, match=r"(?s)client 1 had learning rate 0.05.*different learning rates by itself"):
        replay_app(tmp_path, FLEET)


@pytest.mark.parametrize(("exclude", "processes"), [(None, 4), ("learning-rate", 3)])
@pytest.mark.slow
def test_the_rates_are_rehearsed_only_when_the_factor_is_on(tmp_path, exclude, processes):
    app = app_with(tmp_path, BY_SITE, lr=0.1)
    (folder := tmp_path / "processes").mkdir()
    (app / "my_app/__init__.py").write_text(f"import os\nopen(f'{folder}/{{os.getpid()}}', 'w').close()\n")

    replay_app(tmp_path, FLEET, rounds=1, exclude=exclude, allow_write=folder)

    assert len(list(folder.iterdir())) == processes
