"""Small Flower apps with known values, and a way to run them on the local engine."""

import json

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from tracekit_flower import declare, engines, record
from tracekit_flower.recorder.server.recorder import Recorder
from tracekit_flower.recorder.sink import Sink

LABELS = [{"a": 6, "b": 2}, {"b": 16}, {"a": 3, "b": 4, "c": 25}]
VOLUMES = [sum(counts.values()) for counts in LABELS]
BATCH_SIZES = [4, 8, 16]
SHAPES = [(2, 3), (3,)]


def initial():
    return [np.zeros(shape, np.float32) for shape in SHAPES]


def update(client, arrays):
    """Each client adds its own multiple of 1/8, so that sums are exact in any order."""
    declare(batch_size=BATCH_SIZES[client % 3], epochs=client + 1, label_counts=LABELS[client % 3])
    return [array + np.float32((client + 1) / 8) for array in arrays]


def message_client(before=lambda client, message, context: None, mods=None):
    """A Message API app. `before` runs first in each training message."""
    app = ClientApp(mods=mods)

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        before(client, message, context)
        arrays = ArrayRecord(update(client, message.content["arrays"].to_numpy_ndarrays()))
        metrics = MetricRecord({"num-examples": VOLUMES[client % 3], "loss": client / 4})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        declare(eval_label_counts={"a": 1, "c": 3})
        metrics = MetricRecord({"num-examples": 4, "accuracy": context.node_config["partition-id"] / 4})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


class Legacy(NumPyClient):
    def __init__(self, client):
        self.client = client

    def get_parameters(self, config):
        return initial()

    def fit(self, parameters, config):
        metrics = {"loss": self.client / 4, "host": "hospital-7.example"}
        return update(self.client, parameters), VOLUMES[self.client % 3], metrics

    def evaluate(self, parameters, config):
        declare(eval_label_counts={"a": 1, "c": 3})
        return 0.5, 4, {"accuracy": self.client / 4}


def client_fn(context: Context):
    return Legacy(int(context.node_config["partition-id"])).to_client()


def central(server_round, arrays):
    return MetricRecord({"mean": float(arrays.to_numpy_ndarrays()[0].mean())})


def server(main):
    app = ServerApp()
    app.main()(main)
    return app


def context(**run_config):
    return Context(run_id=1, node_id=1, node_config={}, state=RecordDict(), run_config=run_config)


def run(server_app, client_app, nodes=3, wrap=lambda grid: grid, **run_config):
    engines.run(
        "local", lambda grid: server_app(wrap(grid), context(**run_config)), lambda: client_app, nodes, workers=1
    )


def train_messages(nodes, arrays=None, **metadata):
    content = RecordDict({"arrays": ArrayRecord(arrays or initial())})
    return [Message(content, node, metadata.get("kind", "train"), group_id=metadata.get("group")) for node in nodes]


def statuses(trace, phase="train"):
    """Each round's status by client."""
    return {
        each.round: {entry.id: entry.status for entry in each.clients if entry.phase == phase}
        for each in trace.rounds
        if each.clients
    }


def assert_true_clients(trace, evaluated=True):
    assert trace.ids == ["0", "1", "2"]
    for number, client in enumerate(trace.clients):
        assert (client.batch_size, client.epochs) == (BATCH_SIZES[number], number + 1)
        assert (client.volume, client.label_counts) == (VOLUMES[number], LABELS[number])
        assert client.eval_label_counts == ({"a": 1, "c": 3} if evaluated else None)
        assert client.changes == []


def recorded(main, client_app=None, nodes=3, wrap=lambda grid: grid, path=None, **options):
    """The Sink of a run of `main(grid)`."""
    sink = Sink(path)
    with Recorder(sink, **options) as recorder:
        run(lambda grid, _: main(recorder.grid(grid)), client_app or record(message_client()), nodes, wrap)
    return sink


def fedavg(grid, rounds=3, evaluate_fn=central, **keywords):
    strategy = FedAvg(min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1, **keywords)
    return strategy.start(grid, ArrayRecord(initial()), rounds, evaluate_fn=evaluate_fn)


def round_in(message):
    return message.content["config"]["server-round"]


def scripted(script):
    """A client with no probe. `script(client, round)` gives its report and its metrics."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        report, metrics = script(context.node_config["partition-id"], int(message.metadata.group_id))
        text = report if isinstance(report, str | bytes) else json.dumps(report)
        content = {"arrays": message.content["arrays"], "metrics": MetricRecord(metrics)}
        return Message(RecordDict({**content, "tracekit": ConfigRecord({"report": text})}), reply_to=message)

    return app


def numbered_loop(rounds):
    def main(grid):
        for number in range(1, rounds + 1):
            grid.send_and_receive(train_messages(grid.get_node_ids(), group=str(number)))

    return main
