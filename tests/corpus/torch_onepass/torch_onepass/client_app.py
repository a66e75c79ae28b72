"""Loads its partition anew for every message."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from torch_onepass.task import Net, load_data
from torch_onepass.task import test as test_fn
from torch_onepass.task import train as train_fn

app = ClientApp()


@app.train()
def train(msg, context):
    net, config = Net(), msg.content["config"]
    net.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    trainloader, _ = load_data(context.node_config["partition-id"], context.node_config["num-partitions"])
    loss, tally = train_fn(net, trainloader, config["lr"])
    tally.write(context, "train", config["server-round"])
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(trainloader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics}), reply_to=msg)


@app.evaluate()
def evaluate(msg, context):
    net = Net()
    net.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    _, valloader = load_data(context.node_config["partition-id"], context.node_config["num-partitions"])
    loss, accuracy, tally = test_fn(net, valloader)
    tally.write(context, "evaluate", msg.content["config"]["server-round"])
    metrics = MetricRecord({"eval_loss": loss, "eval_acc": accuracy, "num-examples": len(valloader.dataset)})
    return Message(RecordDict({"metrics": metrics}), reply_to=msg)
