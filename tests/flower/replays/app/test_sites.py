import numpy as np
import pytest

from tests.flower.replays.app.building import (
    EVERYONE,
    LOOPS,
    PLAIN_DATA,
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

slow = pytest.mark.slow
SLICES, OWN = "Its partitions are slices of that", "Its partitions are not slices of one data set"
FILE_A_SITE = """
def load_data(context):
    x, y = read(f"data/site-{context.node_config['partition-id']}.npz")
    return DataLoader(TensorDataset(x[80:], y[80:]), 99, True), DataLoader(TensorDataset(x[:80], y[:80]), 99)
"""
SLICED = """
class Own(Dataset):
    def __init__(self, pairs, me):
        self.pairs, self.me, self.generator = pairs, me, np.random.default_rng(me)

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, row):
        x, y = self.pairs[row]
        x = x.clone()
        CHANGE
        return x, y

def load_data(context):
    me, everyone = context.node_config["partition-id"], context.node_config["num-partitions"]
    pairs = list(zip(*read("data/points.npz")))
    return DataLoader(Own(pairs[300:][me::everyone], me), 99, True), DataLoader(Own(pairs[:300][me::everyone], me), 99)
"""
NOISE = "x[1:] += torch.from_numpy(self.generator.normal(size=4)) / 20"
UNEVEN = """
def load_data(context):
    x, y = read("data/points.npz")
    rows = torch.argsort(y, stable=True)
    if context.node_config["num-partitions"] > 1:
        rows = [rows[:100], torch.cat([rows[100:130], rows[-30:]]), rows[400:440]][context.node_config["partition-id"]]
    held = torch.arange(len(rows)) % 5 == 0
    a, b = rows[~held], rows[held]
    return DataLoader(TensorDataset(x[a], y[a]), 99, True), DataLoader(TensorDataset(x[b], y[b]), 99)
"""


@pytest.fixture
def said(caplog):
    caplog.set_level("INFO", "tracekit")
    return caplog


def with_sites(folder, sites=3, **parts):
    app = build(folder, **{"data": FILE_A_SITE, **parts})
    for number in range(sites):
        x, y = points(400, first=1000 * (number + 1))
        np.savez(app / f"data/site-{number}.npz", x=x, y=y)
    return app


def sites_of(files, phase="train"):
    return [{sample // 1000 - 1 for sample in entry["passes"][0]} for entry in logged(files, phase)]


def test_each_client_draws_from_its_own_file_which_a_worker_loads_once(tmp_path, said):
    imports = tmp_path / "imports"
    with_sites(tmp_path / "app", data=f"{FILE_A_SITE}\nopen({str(imports)!r}, 'ab', 0).write(b'.')")

    result, files = replay_app(tmp_path, allow_write=imports)

    assert_exact(result, files)
    assert sites_of(files) == sites_of(files, "evaluate") == 2 * [{0}, {1}, {2}]
    assert OWN in said.text
    assert imports.stat().st_size == 10  # Five to find the data, the server, the worker, and one for each site.


def test_labels_that_one_partition_flips_stay_flipped_for_that_client_alone(tmp_path, said):
    flip = (
        "    if context.node_config['partition-id'] == 1:\n        whole.tensors[1].add_(1).remainder_(3)\n    part ="
    )
    build(tmp_path / "app", data=edited(PLAIN_DATA, "    part =", flip))

    result, files = replay_app(tmp_path, rounds=1)

    assert_exact(result, files, rounds=1)
    true = points()[1]
    shifts = [set((np.array(e["labels"]) - true[e["passes"][-1]]) % 3) for e in logged(files, "train")]
    assert shifts == [{0}, {1}, {0}]


@slow
@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ("x[1:] += torch.randn(4)", SLICES),
        (NOISE, SLICES),
        ("x[1:] += torch.randn(4) + self.me", OWN),
        (f"{NOISE} + 3 * self.me; x[0] += 1000 * self.me", OWN),
        ("y = 1 - y if self.me == 2 and y < 2 else y", OWN),
    ],
)
def test_what_a_data_set_does_to_each_sample_is_told_from_augmentation(tmp_path, said, change, finding):
    build(tmp_path / "app", data=SLICED.replace("CHANGE", change))

    replay_app(tmp_path, dry_run=True)

    assert finding in said.text


@slow
def test_slices_of_which_the_app_holds_out_a_third_part_are_still_slices(tmp_path, said):
    three = "train_set, validation_set, _ = random_split(part, [0.7, 0.1, 0.2])"
    build(
        tmp_path / "app", data=edited(PLAIN_DATA, "train_set, validation_set = random_split(part, [0.8, 0.2])", three)
    )

    replay_app(tmp_path, dry_run=True)

    assert SLICES in said.text


@slow
def test_a_flip_on_top_of_flower_datasets_is_seen(tmp_path, said):
    data = """
from datasets import Dataset
from flwr_datasets.partitioner import IidPartitioner

def load_data(context):
    partitioner, (x, y) = IidPartitioner(context.node_config["num-partitions"]), read("data/points.npz")
    partitioner.dataset = Dataset.from_dict({"x": x.numpy(), "label": y.numpy()})
    part = partitioner.load_partition(context.node_config["partition-id"])
    if context.node_config["partition-id"] == 1:
        part = part.map(lambda row: {"label": (row["label"] + 1) % 3})
    parts = part.train_test_split(0.2, seed=1).with_format("torch")
    return DataLoader(parts["train"], 99, True), DataLoader(parts["test"], 99)
"""
    build(tmp_path / "app", data=data)

    _, files = replay_app(tmp_path, rounds=1)

    true = points()[1]
    shifts = [set((np.array(e["labels"]) - true[e["passes"][-1]]) % 3) for e in logged(files, "train")]
    assert (shifts, OWN in said.text) == ([{0}, {1}, {0}], True)


@slow
def test_a_large_fleet_of_slices_takes_few_rehearsals(tmp_path, said):
    calls = tmp_path / "calls"
    count = f"    with open({str(calls)!r}, 'ab') as file:\n        file.write(b'.')\n    part ="
    build(tmp_path / "app", data=edited(PLAIN_DATA, "    part =", count))
    trace = Trace([{"id": str(number), "label_counts": {"0": 1}} for number in range(200)])

    replay_app(tmp_path, trace, dry_run=True, allow_write=calls)

    assert "slices of that (16 of 200 were compared)" in said.text
    assert calls.stat().st_size <= 2 * 17


@slow
def test_a_fleet_with_more_clients_than_sites_shares_them(tmp_path, said):
    with_sites(tmp_path / "app", sites=2)

    _, files = replay_app(tmp_path, rounds=1)

    assert sites_of(files) == [{0}, {1}, {0}]
    assert "There are only 2 partitions" in said.text


@slow
def test_a_drawn_client_has_the_site_of_its_original(tmp_path):
    with_sites(tmp_path / "app")

    _, files = replay_app(tmp_path, clients=5, rounds=1, fraction=1)

    assert sites_of(files) == [{int(entry["tracekit-id"][0])} for entry in logged(files, "train")]


@slow
def test_a_site_is_not_asked_for_a_class_that_it_lacks_unless_the_trace_says_so(tmp_path):
    app = with_sites(tmp_path / "app")
    x, y = points(400, first=2000)
    np.savez(app / "data/site-1.npz", x=x, y=y % 2)

    _, files = replay_app(tmp_path, only="none", rounds=1, fraction=1)

    assert [sorted(counts(entry)) for entry in logged(files, "train")] == [["0", "1", "2"], ["0", "1"], ["0", "1", "2"]]
    assert [len(entry["labels"]) for entry in logged(files, "train")] == [40, 40, 40]
    with pytest.raises(ReplayError, match="Client '1' is to train on 40 samples of class '2', but its own data"):
        replay_app(tmp_path, name="exact")


@pytest.mark.parametrize("wanted", [3, pytest.param(4, marks=slow)])
def test_an_app_that_insists_on_its_fleet_size_gets_that(tmp_path, wanted):
    check = "    assert context.node_config['num-partitions'] == len(SITES)\n    part ="
    build(tmp_path / "app", data=f"SITES = {list(range(wanted))}\n" + edited(PLAIN_DATA, "    part =", check))

    result, files = replay_app(tmp_path, rounds=1)

    assert_exact(result, files, rounds=1)
    assert [{sample % wanted for sample in e["passes"][0]} for e in logged(files, "train")] == [{0}, {1}, {2}]


@slow
def test_labels_given_to_assignment_show_that_sites_have_their_own_files(tmp_path):
    data = """
from tracekit_flower import assignment

def load_data(context):
    x, y = read(f"data/site-{context.node_config['partition-id']}.npz")
    work = assignment(context, labels=y[80:], eval_labels=y[:80])
    a, b = work.indices + 80, work.eval_indices
    return DataLoader(TensorDataset(x[a], y[a]), work.batch_size, True), DataLoader(TensorDataset(x[b], y[b]), 99)
"""
    with_sites(tmp_path / "app", data=data)

    result, files = replay_app(tmp_path)

    assert_exact(result, files)
    assert sites_of(files) == 2 * [{0}, {1}, {2}]


def test_with_volume_and_labels_left_each_client_keeps_its_partition_and_gets_its_batch_size(tmp_path):
    build(tmp_path / "app", data=UNEVEN)

    result, files = replay_app(tmp_path, leave="volume,labels", rounds=1)

    rows = np.argsort(points()[1], kind="stable")
    first = logged(files, "train")[0]
    assert sorted(first["passes"][0]) == [row for place, row in enumerate(rows[:100].tolist()) if place % 5]
    assert [(e["batch_size"], len(e["labels"])) for e in logged(files, "train")] == [(8, 80), (16, 48), (5, 32)]
    assert (result.run.factors, result.run.unverified_factors) == (["batch-size", "epochs", "participation"], [])


@slow
def test_a_table_of_volumes_keeps_the_label_mixes_of_the_apps_partitions(tmp_path):
    build(tmp_path / "app", data=UNEVEN)

    _, files = replay_app(tmp_path, Trace([{"id": name, "volume": 10} for name in EVERYONE]), rounds=1)

    assert [counts(entry) for entry in logged(files, "train")] == [{"0": 10}, {"0": 5, "2": 5}, {"1": 10}]


@slow
def test_with_volume_left_the_traces_label_mixes_fill_the_apps_volumes(tmp_path):
    build(tmp_path / "app", data=UNEVEN)
    clients = [{"id": name, "label_counts": {"0": 3, "2": 1}} for name in EVERYONE]

    _, files = replay_app(tmp_path, Trace(clients), leave="volume", rounds=1)

    assert [counts(e) for e in logged(files, "train")] == [{"0": 60, "2": 20}, {"0": 36, "2": 12}, {"0": 24, "2": 8}]
    assert [len(entry["labels"]) for entry in logged(files, "evaluate")] == [20, 12, 8]


@pytest.mark.parametrize(
    ("only", "work"),
    [
        ("none", [(8, 32)] * 3),
        pytest.param("volume", [(9, 41), (9, 25), (9, 33)], marks=slow),
    ],
)
def test_an_app_with_batch_normalization_gets_no_last_batch_of_one(tmp_path, only, work):
    build(tmp_path / "app", loops=edited(LOOPS, "nn.Linear(4, 3)", "nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))"))
    recorded = [(7, 41), (7, 25), (11, 33)]
    clients = [{"id": str(n), "batch_size": b, "label_counts": {"0": v}} for n, (b, v) in enumerate(recorded)]

    _, files = replay_app(tmp_path, Trace(clients), only=only, rounds=1, epochs=1)

    assert [(entry["batch_size"], len(entry["labels"])) for entry in logged(files, "train")] == work


def test_an_app_that_makes_every_sites_loaders_trains_with_its_own_sites_transform(tmp_path):
    data = """
    class Site(Dataset):
        def __init__(self, x, y, transform):
            self.x, self.targets, self.transform = x, y, transform

        def __len__(self):
            return len(self.x)

        def __getitem__(self, row):
            return self.transform(self.x[row]), self.targets[row]

    def loaders(site):
        x, y = read("data/points.npz")
        x, y, mark = x[site::3], y[site::3], lambda row: torch.cat([row[:-1], torch.tensor([float(site)])])
        return DataLoader(Site(x[60:], y[60:], mark), 99, True), DataLoader(Site(x[:60], y[:60], mark), 99)

    def load_data(context):
        return [loaders(site) for site in range(3)][context.node_config["partition-id"]]
    """
    build(tmp_path / "app", data=data)

    _, files = replay_app(tmp_path, rounds=1)

    assert [[entry["last"] for entry in logged(files, phase)] for phase in ("train", "evaluate")] == [[0, 1, 2]] * 2
