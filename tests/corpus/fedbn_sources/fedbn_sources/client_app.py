"""A client that keeps its BatchNorm layers to itself."""

import torch
from flwr.app import ArrayRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from fedbn_sources.task import Net, get_data, shared_state, shared_weights, test, train


class BnClient(NumPyClient):
    def __init__(self, run, trainloader, testloader, source):
        self.run, self.trainloader, self.testloader, self.source = run, trainloader, testloader, source
        self.algorithm = run.run_config["algorithm-name"]
        self.net = Net(run.run_config["num-classes"])

    def restore(self, parameters):
        if "batch-norm" in self.run.state:
            self.net.bn.load_state_dict(self.run.state["batch-norm"].to_torch_state_dict())
        pairs = zip(shared_state(self.net, self.algorithm), parameters, strict=True)
        self.net.load_state_dict({key: torch.tensor(array) for key, array in pairs}, strict=False)

    def fit(self, parameters, config):
        self.restore(parameters)
        loss_before, _, _ = test(self.net, self.trainloader)
        tally = train(self.net, self.trainloader, epochs=1, learning_rate=self.run.run_config["learning-rate"])
        tally.write(self.run, "train", config["round"])
        self.run.state["batch-norm"] = ArrayRecord(self.net.bn.state_dict())
        metrics = {"dataset_name": self.source, "pre_train_loss": loss_before}
        return shared_weights(self.net, self.algorithm), len(self.trainloader), metrics

    def evaluate(self, parameters, config):
        self.restore(parameters)
        loss, accuracy, tally = test(self.net, self.testloader)
        tally.write(self.run, "evaluate")
        return loss, len(self.testloader), {"accuracy": accuracy, "dataset_name": self.source}


def client_fn(context):
    return BnClient(context, *get_data(context)[int(context.node_config["partition-id"])]).to_client()


app = ClientApp(client_fn)
