"""A site that remembers its last model, to move away from it."""

from copy import deepcopy

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from moon_steps.task import SITES, Net, load_data, test, train_moon

app = ClientApp()


def unpack(msg, context):
    net = Net(context.run_config["model-output-dim"])
    net.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    return net, int(context.node_config["partition-id"]), msg.content["config"]["server-round"]


@app.train()
def train(msg, context):
    config = context.run_config
    net, partition_id, server_round = unpack(msg, context)
    loader, _ = load_data(partition_id, config, server_round)
    previous = deepcopy(net)
    if "prev_net" in context.state:
        previous.load_state_dict(context.state["prev_net"].to_torch_state_dict())
    lr = config[f"learning-rates.{SITES[partition_id][0]}"]
    steps = config["local-steps"]
    tally = train_moon(net, deepcopy(net), previous, loader, steps, lr, config["mu"], config["temperature"])
    tally.write(context, "train", server_round)
    context.state["prev_net"] = ArrayRecord(net.state_dict())
    metrics = MetricRecord({"num-examples": len(loader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics}), reply_to=msg)


@app.evaluate()
def evaluate(msg, context):
    net, partition_id, server_round = unpack(msg, context)
    _, loader = load_data(partition_id, context.run_config, server_round)
    loss, accuracy, tally = test(net, loader)
    tally.write(context, "evaluate", server_round)
    metrics = MetricRecord({"loss": loss, "accuracy": accuracy, "num-examples": len(loader.dataset)})
    return Message(RecordDict({"metrics": metrics}), reply_to=msg)
