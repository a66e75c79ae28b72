import numpy as np
import pytest
import torch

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
    counts,
    edited,
    logged,
    points,
    replay_app,
)
from tracekit import Trace
from tracekit.errors import ReplayError

QUICKSTART = """
from flwr_datasets import FederatedDataset
from flwr_datasets.partitioner import IidPartitioner

fds = None

def transform(batch):
    batch["x"] = [torch.tensor([*x[:-1], 0.25]) for x in batch["x"]]
    return batch

def load_data(context):
    global fds
    if fds is None:
        partitioner = IidPartitioner(num_partitions=context.node_config["num-partitions"])
        fds = FederatedDataset(dataset="data/table", partitioners={"train": partitioner})
    partition = fds.load_partition(context.node_config["partition-id"])
    parts = partition.train_test_split(test_size=0.2, seed=42).with_transform(transform)
    return DataLoader(parts["train"], batch_size=32, shuffle=True), DataLoader(parts["test"], batch_size=32)
"""
PRELUDE = """
def load_data(context):
    x, y = read("data/points.npz")
    me, everyone, size = (*map(context.node_config.get, ("partition-id", "num-partitions")), 99)
"""
STYLES = {
    "copies split by an unseeded generator": PRELUDE
    + """
    rows = np.random.default_rng().permutation(np.arange(me, len(y), everyone))
    a, b = rows[len(rows) // 5 :], rows[: len(rows) // 5]
    return DataLoader(TensorDataset(x[a], y[a]), size, True), DataLoader(TensorDataset(x[b], y[b]), size)
""",
    "a split that comes out differently in each phase": PRELUDE
    + """
    held = torch.rand(len(y)) < 0.3
    return DataLoader(TensorDataset(x[~held], y[~held]), size, True), DataLoader(TensorDataset(x[held], y[held]), size)
""",
    "copies in a class of the app's own, split differently in each phase": PRELUDE
    + """
    class Own(Dataset):
        def __init__(self, rows):
            self.inputs, self.answers = x[rows].numpy(), y[rows]

        def __len__(self):
            return len(self.answers)

        def __getitem__(self, row):
            return self.inputs[row], self.answers[row]

    held = torch.rand(len(y)) < 0.3
    return DataLoader(Own(~held), size, True), DataLoader(Own(held), size)
""",
    "samplers over one data set": PRELUDE
    + """
    whole, rows = TensorDataset(x, y), list(range(me, len(y), everyone))
    return [DataLoader(whole, size, sampler=SubsetRandomSampler(part)) for part in (rows[50:], rows[:50])]
""",
    "the same data for both, unshuffled": PRELUDE
    + """
    loader = DataLoader(list(zip(x, y))[me::everyone], size)
    return loader, loader
""",
    "an own class, with loaders that are kept": """
class Noisy(Dataset):
    def __init__(self, inner):
        self.pairs = list(inner)
    def __len__(self):
        return len(self.pairs)
    def __getitem__(self, index):
        x, y = self.pairs[index]
        return x + torch.rand(5) / 2, int(y)

kept = []

def load_data(context):
    if not kept:
        count = context.node_config["num-partitions"]
        for part in random_split(TensorDataset(*read("data/points.npz")), [1 / count] * count):
            a, b = random_split(part, [0.8, 0.2])
            kept.append((DataLoader(Noisy(a), 99, shuffle=True), DataLoader(Noisy(b), 99)))
    return kept[context.node_config["partition-id"]]
""",
    "a pass over the data on import": PLAIN_DATA
    + """
mean = sum(x.sum(0) for x, _ in DataLoader(TensorDataset(*read("data/points.npz")), 100)) / 900
""",
    "loaders made on import": """
parts = random_split(TensorDataset(*read("data/points.npz")), [0.8, 0.2])
loaders = DataLoader(parts[0], 99, shuffle=True), DataLoader(parts[1], 99, shuffle=True)

def load_data(context):
    return loaders
""",
}


def test_a_flower_datasets_app_trains_on_the_trace_after_its_own_split_and_with_its_own_transform(tmp_path):
    from datasets import ClassLabel, Dataset

    app = build(tmp_path / "app", data=QUICKSTART)
    x, y = points()
    table = Dataset.from_dict({"x": x.tolist(), "label": y}).cast_column(
        "label", ClassLabel(names=["eel", "cat", "dog"])
    )
    table.to_parquet(app / "data/table/train.parquet")
    names = {"0": "eel", "1": "cat", "2": "dog"}
    named = [{**c, "label_counts": {names[k]: n for k, n in c["label_counts"].items()}} for c in CLIENTS]

    result, files = replay_app(tmp_path, Trace(named), fraction=1)

    assert_exact(result, files)
    assert [client.label_counts for client in result.clients] == [client["label_counts"] for client in named]
    entries = logged(files, "train")
    assert {entry["last"] for entry in entries} == {0.25}
    assert [(entry["partition-id"], entry["num-partitions"]) for entry in entries[:3]] == [(0, 3), (1, 3), (2, 3)]


def test_a_plain_app_trains_on_the_trace_and_gives_the_same_model_with_any_number_of_workers(tmp_path):
    build(tmp_path / "app", root="src")

    one, first = replay_app(tmp_path, name="one")
    _, second = replay_app(tmp_path, name="two", workers=2)
    _, reseeded = replay_app(tmp_path, name="other", seed=5, model_seed=one.run.model_seed)

    assert_exact(one, first)
    models = [torch.load(files / "final_model.pt")["weight"] for files in (first, second, reseeded)]
    assert torch.equal(models[0], models[1])
    assert not torch.equal(models[0], models[2])
    assert (first / "first_model.pt").read_bytes() == (reseeded / "first_model.pt").read_bytes()
    before, after = (entry["passes"][0] for entry in logged(first, "train") if entry["tracekit-id"] == "0")
    assert before != after
    assert sorted(before) == sorted(after)


@pytest.mark.parametrize("style", STYLES)
def test_the_data_is_exact_however_the_app_makes_its_loaders(tmp_path, style):
    build(tmp_path / "app", data=STYLES[style])

    assert_exact(*replay_app(tmp_path))


def test_the_weight_is_right_when_the_app_counts_its_samples_before_it_makes_the_loader(tmp_path):
    data = edited(
        PLAIN_DATA, "    return", "    context.counted, context.held = len(train_set), validation_set\n    return"
    )
    client = CLIENT.replace("len(loader.dataset)", "context.counted", 1).replace("loader.dataset", "context.held")
    build(tmp_path / "app", data=data, client=edited(client, '"loss": loss,', '"held": len(context.held),'))

    result, files = replay_app(tmp_path)

    assert_exact(result, files)
    assert all(row.metrics["held"] == row.weight for row in result.rounds[-1].clients if row.phase == "evaluate")


def test_an_app_that_cannot_split_its_data_for_this_fleet_runs_as_one_partition(tmp_path, caplog):
    caplog.set_level("INFO", "tracekit")
    build(
        tmp_path / "app",
        data=edited(PLAIN_DATA, "    part =", '    [0, 1][context.node_config["partition-id"]]\n    part ='),
    )

    assert_exact(*replay_app(tmp_path))
    assert "partition 0 of 1" in caplog.text


def test_a_library_that_draws_numbers_as_it_is_first_imported_does_not_change_the_split(tmp_path, monkeypatch):
    (tmp_path / "restless.py").write_text("import numpy\nnumpy.random.rand()")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("restless")  # This process has it already, and the worker has not.
    style = STYLES["copies split by an unseeded generator"]
    build(tmp_path / "app", data=edited(style, "    rows = ", "    import restless\n    rows = "))

    assert_exact(*replay_app(tmp_path))


def test_a_shuffled_evaluation_loader_is_found_after_a_pass_over_the_training_one(tmp_path):
    both = "    first, loader = load_data(context)\n    list(first)\n"
    client = edited(CLIENT, "    _, loader = load_data(context)\n", both)
    build(tmp_path / "app", data=edited(PLAIN_DATA, "32)", "32, shuffle=True)"), client=client)

    assert_exact(*replay_app(tmp_path))


def test_a_run_config_unlike_the_recorded_one_is_pointed_out_and_the_replays_own_is_kept(tmp_path, caplog):
    caplog.set_level("INFO", "tracekit")
    build(tmp_path / "app", config={**CONFIG, "rate": 0.1, "decay": 0})
    recorded = {"rate": 0.5, "decay": 0, "local-epochs": 1, "data-path": None}

    result, _ = replay_app(tmp_path, Trace(CLIENTS, run={"workload": "my-app", "config": recorded}), rounds=1)

    assert "add --run-config rate=0.5." in caplog.text
    assert result.run.config == {"rate": 0.1, "decay": 0, "data-path": None}


def test_a_loader_of_other_data_is_left_alone(tmp_path):
    public = "    public = DataLoader(range(7), 7, shuffle=True)\n    assert len(public.dataset) == 7\n"
    build(tmp_path / "app", client=edited(CLIENT, "    config = ", f"{public}    config = "))

    assert_exact(*replay_app(tmp_path))


def test_epochs_under_another_key_are_set_with_the_flag(tmp_path):
    build(tmp_path / "app", client=CLIENT.replace("local-epochs", "fit.passes"), config={**CONFIG, "fit.passes": 1})

    assert_exact(*replay_app(tmp_path, epochs_key="fit.passes"))


def test_a_sampler_that_cannot_be_steered_is_named(tmp_path):
    weighted = "sampler=WeightedRandomSampler([1.0] * len(train_set), len(train_set))"
    build(tmp_path / "app", data=edited(PLAIN_DATA, "shuffle=True", weighted))

    with pytest.raises(ReplayError, match=r"(?s)volume did not take effect.*WeightedRandomSampler.*assignment\("):
        replay_app(tmp_path)


def test_values_that_change_between_rounds_are_followed(tmp_path):
    later = {"round": 2, "batch_size": 3, "epochs": 2, "volume": 9, "label_counts": {"2": 9}}
    build(tmp_path / "app", data=STYLES["loaders made on import"])

    _, files = replay_app(tmp_path, Trace([{**CLIENTS[0], "changes": [later]}]))

    seen = [(entry["batch_size"], len(entry["passes"]), counts(entry)) for entry in logged(files, "train")]
    assert seen == [(8, 1, CLIENTS[0]["label_counts"]), (3, 2, {"2": 9})]


def test_each_client_draws_from_the_file_that_its_node_config_names(tmp_path):
    app = build(tmp_path / "app")
    for number in range(3):
        x, y = points(400, first=1000 * (number + 1))
        np.savez(app / f"data/site-{number}.npz", x=x, y=y)

    result, files = replay_app(tmp_path, node_config="data-path='data/site-{id}.npz'")

    assert_exact(result, files)
    assert [{sample // 1000 for sample in e["passes"][0]} for e in logged(files, "train")[:3]] == [{1}, {2}, {3}]
    np.savez(app / "data/site-1.npz", x=x, y=y % 2)
    with pytest.raises(ReplayError, match="Client '1' is to train on 40 samples of class '2'"):
        replay_app(tmp_path, name="short", node_config="data-path='data/site-{id}.npz'")


def test_a_regression_app_gets_its_volumes_and_is_refused_labels(tmp_path):
    loops = edited(LOOPS, "cross_entropy(model(x[:, 1:]), y)", "mse_loss(model(x[:, 1:])[:, 0], y)")
    build(tmp_path / "app", loops=edited(loops, 'data["y"]', 'data["x"][:, 1]'))

    with pytest.raises(ReplayError, match=r"labels cannot be applied.*--except labels"):
        replay_app(tmp_path, name="refused")
    result, files = replay_app(tmp_path, exclude="labels", rounds=1)

    samples = [entry["passes"][0] for entry in logged(files, "train")]
    assert [len(own) for own in samples] == [60, 41, 19]
    assert len(set().union(*samples)) == 120
    assert "volume" in result.run.factors


def test_missing_data_is_an_error_that_shows_the_apps_lines_and_the_way_to_a_stand_in(tmp_path):
    app = build(tmp_path / "app", config={**CONFIG, "data-path": "hospital/records.npz"})

    with pytest.raises(ReplayError, match=r"(?s)task\.py.*FileNotFoundError.*records\.npz.*--run-config") as failure:
        replay_app(tmp_path, name="missing")

    assert f'File "{app}' in str(failure.value)
    assert "tracekit_flower" not in str(failure.value)
    assert_exact(*replay_app(tmp_path, run_config="data-path='data/points.npz'"))


def test_evaluation_is_steered_when_the_server_skips_it_in_the_first_round(tmp_path):
    later = (
        "class FedAvg(FedAvg):\n    def configure_evaluate(self, round, *rest):\n"
        "        return super().configure_evaluate(round, *rest) if round > 1 else []\n"
    )
    server = edited(SERVER, "app = ServerApp()", f"{later}app = ServerApp()")
    build(tmp_path / "app", data=edited(PLAIN_DATA, "32)", "32, shuffle=True)"), server=server)

    _, files = replay_app(tmp_path)

    assert [sorted(counts(entry)) for entry in logged(files, "evaluate")][:2] == [["0", "1"], ["2"]]


def test_a_larger_fleet_drawn_from_the_trace_gets_disjoint_samples(tmp_path):
    build(tmp_path / "app")

    result, files = replay_app(tmp_path, clients=7, rounds=1, fraction=1)

    entries = logged(files, "train")
    samples = [sample for entry in entries for sample in entry["passes"][0]]
    assert sorted(entry["partition-id"] for entry in entries) == list(range(7))
    assert len(set(samples)) == len(samples) == sum(client.volume for client in result.clients)


def test_a_client_that_fails_shows_its_work_and_the_apps_lines_alone(tmp_path):
    app = build(tmp_path / "app", data=edited(PLAIN_DATA, "shuffle=True", "shuffle=True, drop_last=True"))

    with pytest.raises(ReplayError, match=r"(?s)Client 2 failed in round 1, training on 19 samples.*ValueError") as end:
        replay_app(tmp_path, batch_size=20)

    assert f'File "{app}' in str(end.value)
    assert "tracekit_flower" not in str(end.value)


def test_what_the_trace_does_not_know_stays_as_the_app_has_it(tmp_path, caplog):
    data = edited(PLAIN_DATA, 'context.run_config["batch-size"]', "6")
    build(tmp_path / "app", data=data, client=LEGACY_CLIENT, server=LEGACY_SERVER)
    turn = {"id": "0", "seconds": 3}
    trace = Trace([{"id": "0", "label_counts": {"0": 14}}], [{"round": 1, "clients": [turn]}])

    result, files = replay_app(tmp_path, trace)

    assert [(entry["batch_size"], len(entry["passes"])) for entry in logged(files, "train")] == [(6, 9)]
    assert result.rounds[-1].simulated_seconds == pytest.approx(3)
    assert "goes its own way" not in caplog.text


def test_classes_that_are_named_by_other_numbers_than_their_labels_go_by_their_labels(tmp_path):
    named = '    whole.classes = ["0", "2", "1"]\n    part ='
    build(tmp_path / "app", data=edited(PLAIN_DATA, "    part =", named))

    assert_exact(*replay_app(tmp_path))
