"""Files that other people wrote. They are not ours to ship, so these tests skip without them."""

from pathlib import Path

import pytest

import tracekit
from tracekit_flower import replay
from tracekit_formats import import_trace

DATA = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public files are not beside the checkout")


@pytest.mark.parametrize(
    ("name", "clients", "samples", "labels", "first"),
    [
        ("femnist-label-counts.npy", 3382, 338_378, 10, None),
        ("isic2019-samples.csv", 6, 18_597, 8, 9930),
        ("fedlab-partition-report.csv", 10, 60_000, 10, 6968),
        ("leaf-synthetic.json", 30, 1084, 10, 8),
        ("thesis-clients.json", 25, 50_000, 0, 2105),
    ],
)
def test_a_fleet_has_its_published_size_and_replays(name, clients, samples, labels, first):
    trace = import_trace(DATA / name)
    volumes = {client.id: client.volume for client in trace.clients}
    assert (len(volumes), sum(volumes.values())) == (clients, samples)
    assert len({label for client in trace.clients for label in client.label_counts or ()}) == labels
    assert first in (None, trace.clients[0].volume)
    result = replay(trace, model="mlp", rounds=1, epochs=1, fraction=min(1, 5 / clients), workers=1)
    trained = {client.id: client.volume for client in result.clients if client.volume is not None}
    assert len(trained) == 5
    assert trained.items() <= volumes.items()


def test_isic_folds_add_up_to_the_published_sizes():
    clients = import_trace(DATA / "isic2019-samples.csv").clients
    assert [client.volume + client.eval_volume for client in clients] == [12_413, 3954, 3363, 2259, 819, 439]


def test_isic_training_fold():
    trace = import_trace(
        DATA / "isic2019-samples.csv", client_column="center", label_column="target", where="fold=train"
    )
    assert [client.volume for client in trace.clients] == [9930, 3163, 2691, 1807, 655, 351]


def test_the_thesis_first_client():
    client = import_trace(DATA / "thesis-clients.json").clients[0]
    assert (client.batch_size, client.epochs, client.distinct_labels) == (128, 7, 8)


def test_curves():
    seeds = [import_trace(DATA / f"curve-seed{seed}.csv") for seed in (1, 2, 3)]
    assert [round(trace.curves["central.accuracy"].values[-1], 2) for trace in seeds] == [64.32, 62.51, 60.0]
    assert tracekit.diff(*seeds[:2]).metrics["central.accuracy"].mse == pytest.approx(1.6686, abs=5e-5)
    losses = import_trace(DATA / "curve-diverged.csv").curves["central.loss"].values
    assert (len(losses), sum(losses != losses)) == (100, 31)
