"""Apps on arrays replay their own recordings: their logs of the run and of the replay say the same."""

import json
import sys
from importlib import import_module

import numpy as np
import pytest
from flwr.clientapp import ClientApp

from tests.flower.recorder import fleet
from tests.flower.replays.app.building import build, counts, points, replay_app
from tests.flower.replays.app.test_arrays import CLIENT, PLAIN, SERVER
from tracekit import load
from tracekit_flower import record

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
INLINE = """
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

X, Y = load_iris(return_X_y=True)
ORDER = np.random.RandomState(0).permutation(150)

def model_with(weights, context):
    model = LogisticRegression(warm_start=True, max_iter=context.run_config["local-epochs"])
    model.classes_, (model.coef_, model.intercept_) = np.arange(3), weights
    return model

def fit(weights, context, config):
    rows = np.array_split(ORDER, context.node_config["num-partitions"])[context.node_config["partition-id"]]
    x, _, y, _ = train_test_split(X[rows], Y[rows], test_size=0.3, random_state=0)
    model = model_with(weights, context).fit(x, y)
    log(context, "train", config["server-round"], [], y, work=model.max_iter)
    return [model.coef_, model.intercept_], len(x)

def test(weights, context, config):
    rows = np.array_split(ORDER, context.node_config["num-partitions"])[context.node_config["partition-id"]]
    _, x, _, y = train_test_split(X[rows], Y[rows], test_size=0.3, random_state=0)
    log(context, "evaluate", config["server-round"], [], y, work=0)
    return log_loss(y, model_with(weights, context).predict_proba(x)), len(x)
"""
SITE_FILES = """
import pandas as pd
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import LabelEncoder
from xgboost import XGBClassifier

def load(context):
    frame = pd.read_csv(f"data/site-{context.node_config['partition-id']}.csv")
    train, test = train_test_split(frame, random_state=0)
    encoder = LabelEncoder().fit(["a", "b", "c"])
    return train[["u", "v"]], encoder.transform(train.kind), test[["u", "v"]], encoder.transform(test.kind)

def fitted(context, x, y):
    return XGBClassifier(n_estimators=context.run_config["local-epochs"], n_jobs=1).fit(x, y)

def fit(weights, context, config):
    x, y, _, _ = load(context)
    log(context, "train", config["server-round"], [], y, work=[fitted(context, x, y).n_estimators, int(x.v.mean())])
    return weights, len(x)

def test(weights, context, config):
    x, y, x_test, y_test = load(context)
    log(context, "evaluate", config["server-round"], [], y_test, work=0)
    return fitted(context, x, y).score(x_test, y_test), len(y_test)
"""
REGRESSION = """
from sklearn.linear_model import SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

def load(context):
    x = np.load("data/points.npz")["x"]
    bounds = (np.linspace(0, 1, context.node_config["num-partitions"] + 1) ** 2 * len(x)).astype(int)
    own = x[bounds[context.node_config["partition-id"]] : bounds[context.node_config["partition-id"] + 1]]
    return {"x": own[:, 1:4], "y": own[:, 4]}

def fitted(data):
    return make_pipeline(StandardScaler(), SGDRegressor(max_iter=3, tol=None)).fit(data["x"], data["y"])

def fit(weights, context, config):
    data = load(context)
    log(context, "train", config["server-round"], [], [0] * len(data["y"]), work=fitted(data)[-1].n_iter_)
    return weights, len(data["y"])

def test(weights, context, config):
    data = load(context)
    log(context, "evaluate", config["server-round"], [], [0] * len(data["y"]), work=0)
    return fitted(data).score(data["x"], data["y"]), len(data["y"])
"""
LOADER = """
os.environ["KERAS_BACKEND"] = "torch"
import keras
import torch
from torch.utils.data import DataLoader, TensorDataset

def load(context):
    x, y = map(torch.tensor, partition(context))
    size = context.run_config["batch-size"]
    train, test = TensorDataset(x[40:].float(), y[40:]), TensorDataset(x[:40].float(), y[:40])
    return DataLoader(train, size, shuffle=True), DataLoader(test, size)

def network():
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(3, activation="softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model

def fit(weights, context, config):
    loader, model = load(context)[0], network()
    model.fit(loader, epochs=context.run_config["local-epochs"], verbose=0)
    labels = torch.cat([y for _, y in loader])
    log(context, "train", config["server-round"], [], labels, work=int(model.optimizer.iterations.value))
    return weights, len(loader.dataset)

def test(weights, context, config):
    loader = load(context)[1]
    loss = network().evaluate(loader, verbose=0)
    log(context, "evaluate", config["server-round"], [], torch.cat([y for _, y in loader]), work=0)
    return loss, len(loader.dataset)
"""


def write_sites(folder):
    for site in range(3):
        x, y = points(80 + 40 * site)
        rows = [f"{u},{10 * site + 0.5},{'abc'[kind]}\n" for u, kind in zip(x[:, 1], y, strict=True)]
        (folder / f"site-{site}.csv").write_text("".join(["u,v,kind\n", *rows]))


def recorded(app, monkeypatch):
    """A trace of three clients that train for 1, 2 and 3 epochs."""
    with monkeypatch.context() as patch:
        patch.chdir(app)
        patch.syspath_prepend(app)
        patch.setenv("KERAS_BACKEND", "torch")
        server, client = (import_module(f"my_app.{part}_app") for part in ("server", "client"))

        class Configured(ClientApp):
            def __call__(self, message, context):
                number = context.node_config["partition-id"]
                context.run_config = {"local-epochs": number + 1, "batch-size": 50 + 20 * number}
                return client.app(message, context)

        fleet.run(record(server.app, app.parent / "trace.h5"), record(Configured()))
    for name in [name for name in sys.modules if name.startswith("my_app")]:
        del sys.modules[name]
    return load(app.parent / "trace.h5")


def work_in(log):
    entries = map(json.loads, log.read_text().splitlines())
    return {
        (entry["phase"], entry["round"], str(entry.get("tracekit-id", entry["partition-id"]))): (
            counts(entry),
            entry["work"],
        )
        for entry in entries
    }


@pytest.mark.parametrize("task", [INLINE, SITE_FILES, REGRESSION, LOADER], ids=["inline", "files", "numbers", "loader"])
def test_an_app_replays_its_own_recording(task, tmp_path, monkeypatch):
    app = build(tmp_path / "app", loops=PLAIN, data=task, client=CLIENT, server=SERVER)
    write_sites(app / "data")
    trace = recorded(app, monkeypatch)
    run = (app / "log.jsonl").rename(tmp_path / "run.jsonl")

    result, files = replay_app(tmp_path, trace)

    assert work_in(files / "log.jsonl") == work_in(run)
    assert result.run.unverified_factors == []
    assert np.isin(["epochs", "volume"], result.run.factors).all()
