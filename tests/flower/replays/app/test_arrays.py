"""Apps that train on arrays and know nothing of tracekit, judged by their own logs."""

import logging

import pytest

from tests.flower.replays.app.building import CLIENTS, CONFIG, build, counts, edited, logged, points, replay_app
from tracekit.errors import ReplayError

PLAIN = """
import json
import os
from functools import cache

import numpy as np

def log(context, phase, round, serials, y, **more):
    entry = dict(phase=phase, round=round, serials=[int(n) for n in serials], labels=[int(n) for n in y], **more)
    with open("log.jsonl", "a") as file:
        print(json.dumps(entry | context.node_config), file=file)

def partition(context):
    data = np.load("data/points.npz")
    part = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    return data["x"][part].astype(float), data["y"][part]
"""
FEDERATED = (
    PLAIN
    + """
def federated(context):
    from datasets import Dataset
    from flwr_datasets.partitioner import IidPartitioner

    partitioner, data = IidPartitioner(context.node_config["num-partitions"]), np.load("data/points.npz")
    partitioner.dataset = Dataset.from_dict({"x": data["x"], "label": data["y"]})
    return partitioner.load_partition(context.node_config["partition-id"]).with_format("numpy")
"""
)

CLIENT = """
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from .task import *

app = ClientApp()

@app.train()
def train(message, context):
    weights, count = fit(message.content["arrays"].to_numpy_ndarrays(), context, message.content["config"])
    content = {"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": count})}
    return Message(RecordDict(content), reply_to=message)

@app.evaluate()
def evaluate(message, context):
    accuracy, count = test(message.content["arrays"].to_numpy_ndarrays(), context, message.content["config"])
    metrics = MetricRecord({"accuracy": float(accuracy), "num-examples": count})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
"""
SERVER = """
import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()

@app.main()
def main(grid, context):
    FedAvg().start(grid, ArrayRecord([np.zeros((3, 4)), np.zeros(3)]))
"""
SCIKIT = """
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

def model_with(weights):
    model = SGDClassifier().fit(np.random.rand(30, 4), np.arange(30) % 3)
    model.coef_, model.intercept_ = weights
    return model

def fit(weights, context, config):
    x, y, _, _, mean = load(context)
    model, size, epochs = model_with(weights), context.run_config["batch-size"], context.run_config["local-epochs"]
    for _ in range(epochs):
        order = np.random.permutation(len(y))
        for start in range(0, len(y), size):
            model.partial_fit(x[order[start : start + size], 1:], y[order[start : start + size]])
    log(context, "train", config["server-round"], x[:, 0], y, mean=mean, work=[size, epochs])
    return [model.coef_, model.intercept_], len(y)

def test(weights, context, config):
    _, _, x, y, mean = load(context)
    log(context, "evaluate", config["server-round"], x[:, 0], y, mean=mean)
    return (model_with(weights).predict(x[:, 1:]) == y).mean(), len(y)
"""
SCALED = """
def load(context):
    x, x_test, y, y_test = train_test_split(*partition(context))
    scaler = StandardScaler().fit(x[:, 1:])
    x[:, 1:], x_test[:, 1:] = scaler.transform(x[:, 1:]), scaler.transform(x_test[:, 1:])
    return x, y, x_test, y_test, scaler.mean_[0]
"""
SLICED = """
def load(context):
    x, y = partition(context)
    cut = int(0.8 * len(x))
    x_train = x[:cut]
    x_test = x[len(x_train):]
    return x_train, y[:cut], x_test, y[cut:], 0
"""
CACHED = """
import pandas as pd

@cache
def frames(number, count):
    data = np.load("data/points.npz")
    frame = pd.DataFrame(data["x"]).assign(kind=data["y"])[number::count].sample(frac=1)
    return train_test_split(frame, test_size=0.5, stratify=frame.kind)

def load(context):
    train, test = frames(context.node_config["partition-id"], context.node_config["num-partitions"])
    return train.values[:, :5], train.kind.values, test.values[:, :5], test.kind.values, 0
"""
SCALED_BEFORE = """
def load(context):
    data = np.load("data/points.npz")
    x, x_test, y, y_test = train_test_split(data["x"].astype(float), data["y"], random_state=1)
    mean = float(x[:, 1].mean())
    own = np.array_split(np.argsort(y), context.node_config["num-partitions"])[context.node_config["partition-id"]]
    return x[own], y[own], x_test, y_test, mean
"""
KERAS = """
os.environ["KERAS_BACKEND"] = "torch"
import keras
import torch

class Counting(keras.Sequential):
    def train_step(self, data):
        BATCHES.append(data)
        return super().train_step(data)

BATCHES = []

def network():
    model = Counting([keras.Input((5,)), keras.layers.Dense(3, activation="softmax")])
    model.compile("sgd", "categorical_crossentropy", metrics=["accuracy"])
    return model

def load(context):
    x, y = partition(context)
    y = keras.utils.to_categorical(y, 3)
    cut = len(x) * 3 // 4
    return (x[:cut], y[:cut]), (x[cut:], y[cut:])

def fit(weights, context, config):
    (x, y), _ = load(context)
    BATCHES.clear()
    epochs = len(network().fit(x, y, epochs=2, batch_size=64, validation_split=0.2, verbose=0).epoch)
    inputs, targets = (torch.cat([batch[part] for batch in BATCHES[: len(BATCHES) // epochs]]) for part in (0, 1))
    log(context, "train", config["server-round"], inputs[:, 0], targets.argmax(1), work=[len(BATCHES[0][0]), epochs])
    return weights, len(inputs)

def test(weights, context, config):
    _, (x, y) = load(context)
    log(context, "evaluate", config["server-round"], x[:, 0], y.argmax(1))
    return network().evaluate(x, y, verbose=0)[1], len(x)
"""
BY_HAND = """
def load(context):
    parts = federated(context).train_test_split(test_size=0.2)
    return parts["train"][:]["x"], parts["train"][:]["label"], parts["test"][:]["x"], parts["test"][:]["label"]

def fit(weights, context, config):
    x, y, _, _ = load(context)
    log(context, "train", config["server-round"], x[:, 0], y)
    return [weights[0] + np.eye(3)[y].T @ x[:, 1:], weights[1]], len(y)

def test(weights, context, config):
    _, _, x, y = load(context)
    log(context, "evaluate", config["server-round"], x[:, 0], y)
    return ((x[:, 1:] @ weights[0].T).argmax(1) == y).mean(), len(y)
"""
BOOSTING_CLIENT = """
import xgboost as xgb
from flwr.client import ClientApp, NumPyClient

from .task import *

PARAMS = {"objective": "multi:softprob", "num_class": 3, "nthread": 1}

def matrix(data):
    return xgb.DMatrix(data[:]["x"], label=data[:]["label"])

def load(context):
    parts = federated(context).train_test_split(test_size=0.2, seed=42)
    return matrix(parts["train"]), matrix(parts["test"]), len(parts["train"]), len(parts["test"])

class Client(NumPyClient):
    def __init__(self, context):
        self.node = context
        self.train, self.valid, self.count, self.valid_count = load(context)

    def note(self, phase, config, data, **more):
        log(self.node, phase, config["round"], data.get_data().toarray()[:, 0], data.get_label(), **more)

    def fit(self, parameters, config):
        rounds = self.node.run_config["local-epochs"]
        if config["round"] == 1:
            booster = xgb.train(PARAMS, self.train, rounds, evals=[(self.valid, "valid")], verbose_eval=False)
        else:
            booster = xgb.Booster(PARAMS, model_file=bytearray(parameters[0]))
            for _ in range(rounds):
                booster.update(self.train, booster.num_boosted_rounds())
        self.note("train", config, self.train, rounds=rounds)
        return [np.frombuffer(booster.save_raw(), np.uint8)], self.count, {}

    def evaluate(self, parameters, config):
        result = xgb.Booster(PARAMS, model_file=bytearray(parameters[0])).eval_set([(self.valid, "valid")])
        self.note("evaluate", config, self.valid)
        return float(result.split(":")[1]), self.valid_count, {}

app = ClientApp(lambda context: Client(context).to_client())
"""
BOOSTING_SERVER = """
from flwr.common import Parameters
from flwr.server import ServerApp, ServerAppComponents
from flwr.server.strategy import FedAvg

class Largest(FedAvg):
    def aggregate_fit(self, round, results, failures):
        return max((result for _, result in results), key=lambda result: result.num_examples).parameters, {}

def server_fn(context):
    config = lambda round: {"round": round}
    first = Parameters([], "")
    return ServerAppComponents(
        strategy=Largest(on_fit_config_fn=config, on_evaluate_config_fn=config, initial_parameters=first)
    )

app = ServerApp(server_fn=server_fn)
"""
WORK = [[client["batch_size"], client["epochs"]] for client in CLIENTS] * 2
slow = pytest.mark.slow


def replayed(tmp_path, data, loops=PLAIN, client=CLIENT, server=SERVER, config=CONFIG, **settings):
    """The replay and the app's log, which must show that each client had the plan's samples, and its own."""
    build(tmp_path / "app", loops=loops, data=data, client=client, server=server, config=config)
    result, files = replay_app(tmp_path, **settings)
    training, evaluation = logged(files, "train"), logged(files, "evaluate")
    assert [counts(entry) for entry in training] == [client["label_counts"] for client in CLIENTS] * 2
    serials = [serial for entry in training[:3] + evaluation[:3] for serial in entry["serials"]]
    assert len(serials) == len(set(serials)) > 120
    for entry in training + evaluation:
        assert entry["labels"] == points()[1][entry["serials"]].tolist()
    for trained, evaluated in zip(training, evaluation, strict=True):
        assert counts(evaluated).keys() <= counts(trained).keys()
    weights = {(row.id, row.phase): row.weight for row in result.rounds[-1].clients}
    assert weights == {(entry["tracekit-id"], entry["phase"]): len(entry["labels"]) for entry in training + evaluation}
    return result, training, evaluation


def test_scikit_learn_trains_scales_and_evaluates_on_each_clients_own_samples(tmp_path):
    result, training, evaluation = replayed(tmp_path, SCIKIT + SCALED)

    assert [entry["work"] for entry in training] == WORK
    means = [points()[0][entry["serials"], 1].mean() for entry in training]
    assert [entry["mean"] for entry in training + evaluation] == pytest.approx(means * 2, abs=1e-5)
    assert {"batch-size", "epochs", "volume", "labels"} <= set(result.run.factors)


@slow
@pytest.mark.parametrize("loading", [SLICED, CACHED], ids=["sliced", "cached"])
def test_samples_are_narrowed_after_whatever_needs_them_whole(tmp_path, loading):
    assert {"volume", "labels"} <= set(replayed(tmp_path, SCIKIT + loading)[0].run.factors)


@slow
def test_what_the_app_works_out_before_it_takes_its_partition_stays_that_of_all_data(tmp_path):
    _, training, evaluation = replayed(tmp_path, SCIKIT + SCALED_BEFORE)

    assert len({entry["mean"] for entry in training + evaluation}) == 1


@slow
def test_keras_gets_the_plans_samples_beside_its_validation_split_and_its_hard_coded_settings(tmp_path):
    result, training, _ = replayed(tmp_path, KERAS, config={"num-server-rounds": 2})

    assert [entry["work"] for entry in training] == WORK
    assert {"batch-size", "epochs", "volume", "labels"} <= set(result.run.factors)


@slow
def test_xgboost_in_a_legacy_app_on_flower_datasets(tmp_path):
    result, training, _ = replayed(tmp_path, "", FEDERATED, BOOSTING_CLIENT, BOOSTING_SERVER)

    assert [entry["rounds"] for entry in training] == [epochs for _, epochs in WORK]
    assert (result.run.unverified_factors, "labels" in result.run.factors) == (["batch-size"], True)


@slow
def test_boosting_that_stops_early_is_accepted_and_its_epochs_are_unverified(tmp_path):
    stopping = 'early_stopping_rounds=1, custom_metric=lambda *_: ("flat", 0), verbose_eval=False'
    client = edited(BOOSTING_CLIENT, "verbose_eval=False", stopping)

    result, _, _ = replayed(tmp_path, "", FEDERATED, client, BOOSTING_SERVER)

    assert result.run.unverified_factors == ["batch-size", "epochs"]


@slow
def test_counts_that_the_app_has_cached_with_its_samples_are_the_clients_too(tmp_path):
    client = edited(BOOSTING_CLIENT, "= load(context)", "= CACHE.get(0) or CACHE.setdefault(0, load(context))")
    client = edited(edited(client, "PARAMS =", "CACHE = {}\nPARAMS ="), "rounds=rounds", "count=self.count")

    _, training, _ = replayed(tmp_path, "", FEDERATED, client, BOOSTING_SERVER)

    assert [entry["count"] for entry in training] == [client["volume"] for client in CLIENTS] * 2


@slow
def test_any_framework_on_flower_datasets_is_steered_but_unverified(tmp_path):
    result, _, _ = replayed(tmp_path, BY_HAND, FEDERATED)

    assert {"volume", "labels"} <= set(result.run.unverified_factors)


@slow
def test_samples_that_are_in_no_variable_are_not_steered_and_the_app_is_told_how(tmp_path):
    direct = """
    from sklearn.linear_model import LogisticRegression

    def fit(weights, context, config):
        model = LogisticRegression().fit(np.load("data/points.npz")["x"][:, 1:], np.load("data/points.npz")["y"])
        return [model.coef_, model.intercept_], 900

    def test(weights, context, config):
        return 0, 1
    """
    build(tmp_path / "app", loops=PLAIN, data=direct, client=CLIENT, server=SERVER)

    with pytest.raises(ReplayError, match=r"(?s)900 samples.*no variable.*assignment\(context, labels=y\)"):
        replay_app(tmp_path)


@slow
def test_an_evaluation_that_cannot_be_steered_is_named(tmp_path, caplog):
    data = edited(SCIKIT, "(model_with(weights).predict(x[:, 1:]) == y).mean(), len(y)", "0, 1") + SCALED
    build(tmp_path / "app", loops=PLAIN, data=data, client=CLIENT, server=SERVER)

    with caplog.at_level(logging.WARNING, "tracekit"):
        result, _ = replay_app(tmp_path, rounds=1)

    assert "do not evaluate on their own label mixes" in caplog.text
    assert {"volume", "labels"} <= set(result.run.factors)
