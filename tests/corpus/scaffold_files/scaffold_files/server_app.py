"""Adds the clients' mean change to the weights and to the server's variate."""

import numpy as np
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp

from scaffold_files.task import get_weights, make_net


class Scaffold(FedAvg):
    def __init__(self, weights, **options):
        self.arrays = weights + [np.zeros_like(array) for array in weights]
        super().__init__(initial_parameters=ndarrays_to_parameters(self.arrays), **options)

    def aggregate_fit(self, server_round, results, failures):
        if not results:
            return None, {}
        changes = zip(*(parameters_to_ndarrays(result.parameters) for _, result in results), strict=True)
        self.arrays = [old + np.mean(change, axis=0) for old, change in zip(self.arrays, changes, strict=True)]
        return ndarrays_to_parameters(self.arrays), {}


def mean_accuracy(results):
    return {"accuracy": sum(n * metrics["accuracy"] for n, metrics in results) / sum(n for n, _ in results)}


def server_fn(context):
    strategy = Scaffold(
        get_weights(make_net()),
        min_fit_clients=context.run_config["num_clients"],
        min_available_clients=context.run_config["num_clients"],
        evaluate_metrics_aggregation_fn=mean_accuracy,
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(context.run_config["num_rounds"]))


app = ServerApp(server_fn=server_fn)
