"""One epoch a round; an incomplete last batch is left out."""

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from numpy_softmax.task import load_data, record, run_epoch

app = ClientApp()


def joined(seen):
    inputs, labels = zip(*seen, strict=True)
    return np.concatenate(inputs), np.concatenate(labels), max(map(len, labels))


@app.train()
def train(msg, context):
    batches, _ = load_data(context.node_config["partition-id"], context.run_config["batch-size"])
    lr = context.run_config["learning-rate"]
    params, scores, seen = run_epoch(msg.content["arrays"].to_numpy_ndarrays(), batches, lr)
    record(context, "train", msg.content["config"]["server-round"], *joined(seen), epochs=1, steps=len(seen), lr=lr)
    metrics = MetricRecord({**scores, "num-examples": len(batches) * context.run_config["batch-size"]})
    return Message(RecordDict({"arrays": ArrayRecord(params), "metrics": metrics}), reply_to=msg)


@app.evaluate()
def evaluate(msg, context):
    _, batches = load_data(context.node_config["partition-id"], context.run_config["batch-size"])
    _, scores, seen = run_epoch(msg.content["arrays"].to_numpy_ndarrays(), batches)
    record(context, "evaluate", msg.content["config"]["server-round"], *joined(seen))
    metrics = MetricRecord({**scores, "num-examples": len(batches) * context.run_config["batch-size"]})
    return Message(RecordDict({"metrics": metrics}), reply_to=msg)
