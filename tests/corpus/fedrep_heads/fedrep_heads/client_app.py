"""A client whose head stays in its context."""

from flwr.app import ArrayRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from fedrep_heads.task import SplitNet, get_weights, load_data, set_weights, test, train


class RepClient(NumPyClient):
    def __init__(self, run, trainloader, testloader):
        self.run, self.trainloader, self.testloader = run, trainloader, testloader
        self.net = SplitNet()
        if "head" in run.state:
            self.net.head.load_state_dict(run.state["head"].to_torch_state_dict())

    def fit(self, parameters, config):
        set_weights(self.net.body, parameters)
        train(self.net, self.trainloader, self.run.run_config).write(self.run, "train")
        self.run.state["head"] = ArrayRecord(self.net.head.state_dict())
        return get_weights(self.net.body), len(self.trainloader.dataset), {}

    def evaluate(self, parameters, config):
        set_weights(self.net.body, parameters)
        loss, accuracy, tally = test(self.net, self.testloader)
        tally.write(self.run, "evaluate")
        return loss, len(self.testloader.dataset), {"accuracy": accuracy}


def client_fn(context):
    node = context.node_config
    return RepClient(context, *load_data(int(node["partition-id"]), int(node["num-partitions"]), context)).to_client()


app = ClientApp(client_fn)
