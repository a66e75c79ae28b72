"""A client that is, by chance, too slow to finish its epochs."""

import numpy as np
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common.config import unflatten_dict

from fedprox_stragglers.task import get_weights, load_data, make_net, set_weights, test, train


class ProxClient(NumPyClient):
    def __init__(self, run, loaders, settings, slow_rounds):
        self.run, self.settings, self.slow_rounds = run, settings, slow_rounds
        self.trainloader, self.valloader = loaders
        self.net = make_net()

    def fit(self, parameters, config):
        set_weights(self.net, parameters)
        epochs = self.settings["local-epochs"]
        slow = bool(self.slow_rounds[config["current_round"] - 1]) and epochs > 1
        if slow:
            epochs = np.random.randint(1, epochs)
        tally = train(self.net, self.trainloader, epochs, self.settings["learning-rate"], config["proximal_mu"])
        tally.write(self.run, "train", config["current_round"])
        return get_weights(self.net), len(self.trainloader), {"is_straggler": slow}

    def evaluate(self, parameters, config):
        set_weights(self.net, parameters)
        loss, accuracy, tally = test(self.net, self.valloader)
        tally.write(self.run, "evaluate")
        return loss, len(self.valloader), {"accuracy": accuracy}


def client_fn(context):
    config = unflatten_dict(context.run_config)
    settings = config["algorithm"]
    slow_rounds = np.random.rand(settings["num-server-rounds"]) < settings["stragglers-fraction"]
    loaders = load_data(config["dataset"], context.node_config["partition-id"], context.node_config["num-partitions"])
    return ProxClient(context, loaders, settings, slow_rounds).to_client()


app = ClientApp(client_fn)
