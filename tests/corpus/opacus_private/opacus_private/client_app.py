"""DP-SGD on Poisson batches; odd partitions add more noise."""

import torch
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from opacus import PrivacyEngine

from opacus_private.task import get_weights, load_data, make_net, set_weights, test, train


class PrivateClient(NumPyClient):
    def __init__(self, run, train_loader, test_loader, noise_multiplier):
        self.run, self.train_loader, self.test_loader = run, train_loader, test_loader
        self.noise_multiplier = noise_multiplier
        self.net = make_net()

    def fit(self, parameters, config):
        set_weights(self.net, parameters)
        engine = PrivacyEngine(accountant="rdp")
        net, optimizer, self.train_loader = engine.make_private(
            module=self.net,
            optimizer=torch.optim.SGD(self.net.parameters(), lr=0.2, momentum=0.9),
            data_loader=self.train_loader,
            noise_multiplier=self.noise_multiplier,
            max_grad_norm=self.run.run_config["max-grad-norm"],
        )
        train(net, self.train_loader, optimizer).write(self.run, "train")
        epsilon = float(engine.get_epsilon(self.run.run_config["target-delta"]))
        return get_weights(net), len(self.train_loader.dataset), {"epsilon": epsilon}

    def evaluate(self, parameters, config):
        set_weights(self.net, parameters)
        loss, accuracy, tally = test(self.net, self.test_loader)
        tally.write(self.run, "evaluate")
        return loss, len(self.test_loader.dataset), {"accuracy": accuracy}


def client_fn(context):
    partition_id = context.node_config["partition-id"]
    loaders = load_data(partition_id, context.node_config["num-partitions"])
    return PrivateClient(context, *loaders, noise_multiplier=1.3 if partition_id % 2 else 0.9).to_client()


app = ClientApp(client_fn=client_fn)
