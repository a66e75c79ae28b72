"""The ClientApp."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from pytorch_digits import task

app = ClientApp()


def prepare(message: Message, context: Context):
    model = task.Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    node = context.node_config
    return model, *task.load_data(node["partition-id"], node["num-partitions"], context.run_config["batch-size"])


@app.train()
def train(message: Message, context: Context):
    model, loader, _ = prepare(message, context)
    config = message.content["config"]
    torch.manual_seed(1000 * config["server-round"] + context.node_config["partition-id"])
    loss = task.train(model, loader, context.run_config["local-epochs"], config["lr"])
    metrics = MetricRecord({"loss": loss, "num-examples": len(loader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context):
    model, _, loader = prepare(message, context)
    loss, accuracy = task.test(model, loader)
    metrics = MetricRecord({"loss": loss, "accuracy": accuracy, "num-examples": len(loader.dataset)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
