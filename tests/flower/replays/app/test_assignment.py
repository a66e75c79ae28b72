from types import SimpleNamespace

import numpy as np
import pytest

from tests.flower.replays.app.building import CLIENTS, FLEET, build, counts, edited, logged, points, replay_app
from tracekit import Trace, save
from tracekit.errors import ReplayError, TracekitError
from tracekit.format import to_json
from tracekit_flower import assignment

LOOPS = """
import json

import numpy as np
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split

from tracekit_flower import assignment, declare

def log(context, phase, message, x, y, epochs=1):
    entry = dict(phase=phase, round=message.content["config"]["server-round"], labels=y.tolist())
    with open("log.jsonl", "a") as file:
        print(json.dumps({**entry, "passes": [x[:, 0].tolist()] * epochs, **context.node_config}), file=file)
"""
DATA = """
def load_data(context):
    data = np.load("data/points.npz")
    part = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    x, x_test, y, y_test = train_test_split(data["x"][part], data["y"][part])
    work = assignment(context, labels=y, eval_labels=y_test)
    return work, x[work.indices], y[work.indices], x_test[work.eval_indices], y_test[work.eval_indices]
"""
PARTITIONED = """
from datasets import Dataset
from tracekit_flower import TracePartitioner

def load_data(context):
    partitioner = TracePartitioner("trace.json")
    data = np.load("data/points.npz")
    partitioner.dataset = Dataset.from_dict({"x": data["x"], "label": data["y"]})
    own = partitioner.load_partition(context.node_config["partition-id"]).with_format("numpy")[:]
    return partitioner.assignment(0), own["x"], own["label"], own["x"], own["label"]
"""
CLIENT = """
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from .task import *

app = ClientApp()

@app.train()
def train(message, context):
    work, x, y, _, _ = load_data(context)
    model = SGDClassifier()
    for _ in range(work.epochs):
        for start in range(0, len(y), work.batch_size):
            model.partial_fit(x[start : start + work.batch_size, 1:], y[start : start + work.batch_size], [0, 1, 2])
    declare(batch_size=work.batch_size, epochs=work.epochs, labels=y)
    log(context, "train", message, x, y, work.epochs)
    metrics = MetricRecord({"num-examples": len(y)})
    return Message(RecordDict({"arrays": ArrayRecord([model.coef_]), "metrics": metrics}), reply_to=message)

@app.evaluate()
def evaluate(message, context):
    _, _, _, x, y = load_data(context)
    log(context, "evaluate", message, x, y)
    return Message(RecordDict({"metrics": MetricRecord({"num-examples": len(y)})}), reply_to=message)
"""
SERVER = """
import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()

@app.main()
def main(grid, context):
    FedAvg().start(grid, ArrayRecord([np.zeros((3, 4))]))
"""


def build_sklearn(tmp_path, **changes):
    return build(tmp_path / "app", **{"loops": LOOPS, "data": DATA, "client": CLIENT, "server": SERVER, **changes})


def table():
    from datasets import Dataset

    x, y = points()
    return Dataset.from_dict({"serial": x[:, 0], "label": y})


def test_outside_a_replay_the_app_keeps_its_own_values_and_all_its_samples():
    context = SimpleNamespace(run_config={"train.batch_size": 4, "local-epochs": 3})
    y = np.array([2, 0, 1])

    work = assignment(context, labels=y, epochs=5)

    assert (work.batch_size, work.epochs) == (4, 5)
    assert y[work.indices].tolist() == y[work.eval_indices].tolist() == [2, 0, 1]


def test_a_scikit_learn_app_is_replayed_through_one_line_despite_its_unseeded_split(tmp_path):
    build_sklearn(tmp_path)

    result, files = replay_app(tmp_path)

    training, evaluation = logged(files, "train"), logged(files, "evaluate")
    assert [(len(e["passes"]), counts(e)) for e in training] == [(c["epochs"], c["label_counts"]) for c in CLIENTS] * 2
    samples = [sample for entry in training[:3] + evaluation[:3] for sample in entry["passes"][0]]
    assert len(samples) == len(set(samples)) > 120
    assert [entry["passes"] for entry in training[:3]] == [entry["passes"] for entry in training[3:]]
    assert {"batch-size", "epochs", "volume", "labels"} <= set(result.run.factors)


def test_what_an_app_is_given_but_does_not_declare_is_unverified(tmp_path):
    by_hand = edited(CLIENT, "model.partial_fit(", "model.coef_, _ = np.ones((3, 4)), (")
    build_sklearn(tmp_path, client=edited(by_hand, "declare(batch_size=work.batch_size, ", "declare("))

    result, _ = replay_app(tmp_path, rounds=1)

    assert result.run.unverified_factors == ["batch-size"]
    assert "batch-size" not in result.run.factors


def test_a_batch_size_that_was_evened_out_as_by_opacus_is_unverified_and_any_other_is_caught(tmp_path):
    evened = "declare(batch_size=round(len(y) / -(-len(y) // work.batch_size))"
    build_sklearn(tmp_path, client=edited(CLIENT, "declare(batch_size=work.batch_size", evened))
    build_sklearn(
        tmp_path / "fixed", client=edited(CLIENT, "declare(batch_size=work.batch_size", "declare(batch_size=4")
    )

    assert replay_app(tmp_path, rounds=1)[0].run.unverified_factors == ["batch-size"]
    with pytest.raises(ReplayError, match="batch-size did not take effect"):
        replay_app(tmp_path / "fixed")


def test_an_app_that_ignores_the_indices_is_caught(tmp_path):
    build_sklearn(tmp_path, data=DATA.replace("[work.indices]", ""))

    with pytest.raises(ReplayError, match="volume did not take effect"):
        replay_app(tmp_path)


def test_fedprox_is_refused_for_an_app_that_is_not_pytorch_and_ignores_mu(tmp_path):
    build_sklearn(tmp_path)

    with pytest.raises(TracekitError, match="only sends μ"):
        replay_app(tmp_path, strategy="fedprox:mu=0.1")


@pytest.mark.parametrize("suffix", [".h5", ".json"])
def test_the_partitioner_alone_gives_each_partition_its_clients_label_counts(tmp_path, suffix):
    from tracekit_flower import TracePartitioner

    shuffled, path = Trace(CLIENTS[::-1]), tmp_path / f"trace{suffix}"
    save(shuffled, path) if suffix == ".h5" else path.write_text(to_json(shuffled))
    partitioner = TracePartitioner(path)
    partitioner.dataset = table()

    parts = [partitioner.load_partition(number)[:] for number in range(partitioner.num_partitions)]

    assert [counts({"labels": part["label"]}) for part in parts] == [client["label_counts"] for client in CLIENTS]
    assert len({serial for part in parts for serial in part["serial"]}) == 120
    assert (partitioner.assignment(1).batch_size, partitioner.assignment(1).epochs) == (16, 3)
    with pytest.raises(TracekitError, match="no partition 3: the trace has 3 clients"):
        partitioner.load_partition(3)


def test_the_partitioner_names_a_missing_column_and_a_trace_that_a_bundle_dropped():
    from tracekit_flower import TracePartitioner

    partitioner = TracePartitioner(FLEET, "digit")
    partitioner.dataset = table()

    with pytest.raises(TracekitError, match=r"no column 'digit'.*serial, label"):
        partitioner.load_partition(0)
    with pytest.raises(TracekitError, match="JSON export"):
        TracePartitioner("left-behind.h5")


def test_in_a_replay_the_partitioner_follows_the_plan_and_not_its_own_trace(tmp_path):
    app = build_sklearn(tmp_path, data=PARTITIONED)
    (app / "trace.json").write_text(to_json(Trace([{"id": "other", "label_counts": {"0": 5}}])))

    _, files = replay_app(tmp_path, exclude="volume", rounds=1)

    assert [len(entry["labels"]) for entry in logged(files, "train")] == [40, 40, 40]
    assert [len(entry["passes"]) for entry in logged(files, "train")] == [client["epochs"] for client in CLIENTS]
