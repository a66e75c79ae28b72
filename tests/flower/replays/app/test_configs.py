import pytest

from tests.fleets import fleet
from tests.flower.replays.app.building import CONFIG, PLAIN_DATA, build, edited, replay_app
from tracekit import Trace, plan
from tracekit.errors import TracekitError
from tracekit.planning.factors import BATCH_SIZE, EPOCHS
from tracekit_flower.config import files_named, parse_overrides, partition_ids, read_node_configs
from tracekit_flower.project import read_project
from tracekit_flower.replays.app.keys import ROUNDS, keys_of
from tracekit_flower.replays.app.workload import AppWorkload
from tracekit_flower.replays.settings import Settings


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("a=1 b=0.5 c=true d='x y' e=\"it's\"", {"a": 1, "b": 0.5, "c": True, "d": "x y", "e": "it's"}),
        (["path=data/x.npz lr=1e-3", " lr=.1 on=False "], {"path": "data/x.npz", "lr": 0.1, "on": False}),
        ("day=2024-01-01 id='7' file=a.toml", {"day": "2024-01-01", "id": "7", "file": "a.toml"}),
        ({"train": {"lr": 1}}, {"train.lr": 1}),
        (None, {}),
    ],
)
def test_overrides_are_read_as_people_type_them(given, meant):
    assert parse_overrides(given) == meant


@pytest.mark.parametrize("given", ["lr", "lr = 1", "path=my data", "name='open", "sizes=[1,2]", "missing.toml"])
def test_overrides_that_are_not_pairs_are_refused(given):
    with pytest.raises(TracekitError):
        parse_overrides(given)


def test_node_configs_come_from_pairs_placeholders_and_a_table_for_each_client(tmp_path):
    (file := tmp_path / "nodes.toml").write_text("\ufeffshard = '{partition-id}'\n[south]\npath = 'own'\n")

    nodes = read_node_configs(["path='data/{id}-{partition-id}'", str(file)], ["north", "south"])

    assert nodes.of("north", 0) == {"path": "data/north-0", "shard": 0}
    assert nodes.of("south", 1) == {"path": "own", "shard": 1}
    with pytest.raises(TracekitError, match="tables for south, but the fleet has no such client"):
        read_node_configs(file, ["north"])


def test_only_the_names_of_toml_files_count_as_files(tmp_path):
    assert files_named(["lr=0.1", "path=a.toml", "b.toml"]) == ["b.toml"]
    assert files_named(tmp_path) == [tmp_path]
    assert files_named({"c.toml": 1}) == files_named(None) == []


def test_clients_that_are_numbered_from_zero_keep_their_number_as_partition_id():
    assert partition_ids(["2", "0", "1"]) == [2, 0, 1]
    assert partition_ids(["7", "north", "0"]) == [0, 1, 2]


def test_usual_keys_are_found_and_those_of_other_things_are_not():
    keys = ["batch_size", "train.batchSize", "eval-batch-size", "server.batch-size", "local-epochs", "num_epochs"]
    keys += ["warmup-epochs", "server-epochs", "server.num-rounds", "num-server-rounds", "eval-every-rounds"]

    assert keys_of(BATCH_SIZE).among(keys) == ["train.batchSize"]
    assert keys_of(EPOCHS).among(keys) == ["local-epochs"]
    assert ROUNDS.among(keys) == ["server.num-rounds", "num-server-rounds"]


def test_nested_tables_are_flattened_and_give_the_apps_own_values(tmp_path):
    app = build(tmp_path, config={"train.epochs": 3, "train.batch_size": 5, "server.rounds": 9})

    fleet = Trace([{"id": "a"}])
    workload = AppWorkload(fleet, Settings(app=app, run_config="train.epochs=4"), plan(fleet), 0)

    assert read_project(app).config == {"train.epochs": 3, "train.batch_size": 5, "server.rounds": 9}
    assert (workload.own_values(), workload.rounds) == ({"epochs": 4, "batch-size": 5}, 9)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"run_config": "data_path='x'"}, r"sets data_path.*no such key\. Did you mean data-path\?"),
        ({"data": "mnist"}, "an app loads its own.*--run-config \"data-path='mnist'\""),
        ({"app": "nowhere"}, "nowhere is not a folder"),
    ],
)
def test_wrong_settings_are_refused_before_anything_runs(tmp_path, settings, reason):
    build(tmp_path / "app")

    with pytest.raises(TracekitError, match=reason):
        replay_app(tmp_path, **settings)
    assert [path.name for path in tmp_path.iterdir()] == ["app"]


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("pyproject.toml", "[project]", "[project", "not valid TOML"),
        ("pyproject.toml", "clientapp =", "client =", "does not say where the app's clientapp is"),
        ("pyproject.toml", "my_app.client_app", "my_app.client", "has no module my_app.client"),
        ("pyproject.toml", "server_app:app", "server_app:server", "has no 'server'"),
        ("pyproject.toml", "client_app:app", "server_app:app", "a ServerApp, not a ClientApp"),
        (
            "my_app/task.py",
            "import json",
            "import nothing_installed",
            "imports nothing_installed, which is not installed",
        ),
        ("my_app/server_app.py", "def main(", "def main((", r"(?s)server_app\.py.*SyntaxError"),
    ],
)
def test_a_broken_app_is_an_error_that_says_where(tmp_path, file, old, new, reason):
    path = build(tmp_path / "app", config=CONFIG) / file
    path.write_text(path.read_text().replace(old, new))

    with pytest.raises(TracekitError, match=reason):
        replay_app(tmp_path)


def test_a_dry_run_shows_the_apps_own_settings_where_the_trace_has_none_and_invents_no_others(tmp_path):
    config = {key: value for key, value in CONFIG.items() if key != "batch-size"}
    build(tmp_path / "app", config=config, data=edited(PLAIN_DATA, 'context.run_config["batch-size"]', "5"))

    planned, _ = replay_app(tmp_path, fleet(clients=[{"id": "a", "label_counts": {"0": 9}, "volume": 9}]), dry_run=True)

    assert [(client.batch_size, client.epochs) for client in planned.clients] == [(None, 7)]
