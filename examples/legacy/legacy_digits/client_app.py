"""A NumPyClient, made by a `client_fn`."""

import torch
from flwr.client import ClientApp, NumPyClient
from flwr.common import Context
from torch.utils.data import DataLoader

from legacy_digits.task import Digits, get_weights, make_model, score


class DigitsClient(NumPyClient):
    def __init__(self, train_loader, test_loader, epochs):
        self.train_loader, self.test_loader, self.epochs = train_loader, test_loader, epochs

    def fit(self, parameters, config):
        model = make_model(parameters)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for _ in range(self.epochs):
            for batch in self.train_loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
                optimizer.step()
        return get_weights(model), len(self.train_loader.dataset), {}

    def evaluate(self, parameters, config):
        loss, accuracy = score(make_model(parameters), self.test_loader)
        return loss, len(self.test_loader.dataset), {"accuracy": accuracy}


def client_fn(context: Context):
    share = context.node_config["partition-id"], context.node_config["num-partitions"]
    train_loader = DataLoader(Digits("train", *share), batch_size=context.run_config["batch-size"], shuffle=True)
    test_loader = DataLoader(Digits("test", *share), batch_size=64)
    return DigitsClient(train_loader, test_loader, context.run_config["local-epochs"]).to_client()


app = ClientApp(client_fn=client_fn)
