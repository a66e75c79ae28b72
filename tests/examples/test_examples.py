"""The example apps, recorded: the trace has what they really trained on, and they train the same model."""

import random
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
from flwr.clientapp import ClientApp
from flwr.server.strategy import FedAvg

from tests.flower.recorder import fleet
from tracekit import load
from tracekit_flower import record
from tracekit_flower.config import read_toml

EXAMPLES = Path(__file__).parents[2] / "examples"


def labels_of(name, task, client):
    """A client's training and evaluation labels, straight from the app's own code."""
    if name == "pytorch":
        return [[int(label) for _, label in loader.dataset] for loader in task.load_data(client, 3, 1)]
    if name == "legacy":
        return [task.Digits(split, client, 3).targets for split in ("train", "test")]
    return [labels[task.share(labels, client, 3)] for labels in task.load_data()[1::2]]


@pytest.mark.parametrize("name", ["pytorch", "legacy", "sklearn"])
def test_an_example_is_recorded_truly_and_trains_the_same_model(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES / name)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    config = read_toml(EXAMPLES / name / "pyproject.toml")["tool"]["flwr"]["app"]["config"]
    server, client, task = (import_module(f"{name}_digits.{part}") for part in ("server_app", "client_app", "task"))
    models, evaluate, aggregate = [], server.evaluate, FedAvg.aggregate_fit

    def keeping(number, arrays, *config):
        models.append([array.tobytes() for array in (arrays if config else arrays.to_numpy_ndarrays())])
        return evaluate(number, arrays, *config)

    def in_one_order(strategy, number, results, failures):
        return aggregate(strategy, number, sorted(results, key=lambda pair: pair[0].cid), failures)

    class Configured(ClientApp):
        def __call__(self, message, context):
            context.run_config = config
            return client.app(message, context)

    monkeypatch.setattr(server, "evaluate", keeping)
    monkeypatch.setattr(FedAvg, "aggregate_fit", in_one_order)
    for attach in (lambda app, *_: app, record):
        random.seed(0)
        fleet.run(attach(server.app, "trace.h5"), attach(Configured()), **config)

    assert len(models) == 8 and models[:4] == models[4:]
    trace = load("trace.h5")
    assert trace.ids == ["0", "1", "2"]
    for number, found in enumerate(trace.clients):
        train, evaluation = (Counter(map(str, labels)) for labels in labels_of(name, task, number))
        assert (found.batch_size, found.epochs) == (config["batch-size"], config["local-epochs"])
        assert (found.volume, found.label_counts, found.eval_label_counts) == (train.total(), train, evaluation)
    accuracy = trace.curves["central.accuracy"].values
    assert accuracy[-1] > accuracy[0] + 0.1
