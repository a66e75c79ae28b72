"""`baselines grpc|simulation FOLDER`: the deprecated entry points, as published baselines call them."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import flwr
import numpy as np
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig
from flwr.server.strategy import FedAvg

from tests.flower.recorder import fleet
from tracekit_flower import record
from tracekit_flower.engines.processes import free_address


class OneOrder(FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        assert all(result.status.message == "Success" for _, result in results)
        return super().aggregate_fit(server_round, sorted(results, key=lambda pair: pair[1].num_examples), failures)


class Failing(fleet.Legacy):
    """In round 3, client 1 is slow and client 2 fails."""

    def __init__(self, client, fail):
        super().__init__(client)
        self.fail = fail

    def fit(self, parameters, config):
        if config["round"] == 3 and self.client:
            self.fail(self.client)
        return super().fit(parameters, config)


def strategy(model_file):
    def evaluate(number, arrays, config):
        if number == 2:
            np.save(model_file, arrays[0])
        return 1.0, {"mean": arrays[0].mean()}

    return OneOrder(
        min_available_clients=3,
        min_fit_clients=3,
        initial_parameters=ndarrays_to_parameters(fleet.initial()),
        evaluate_fn=evaluate,
        on_fit_config_fn=lambda number: {"round": number},
    )


def grpc(folder):
    with free_address() as address:
        pass
    children = []
    for number in range(3):
        if not (child := os.fork()):
            try:
                client = Failing(number, lambda client: time.sleep(600) if client == 1 else os._exit(1))
                client = record(client, client_id=number).to_client()
                while True:
                    with suppress(Exception):  # The server may not be listening yet.
                        flwr.client.start_client(server_address=address, client=client, max_retries=0)
                    time.sleep(0.2)
            finally:
                os._exit(0)
        children.append(child)
    try:
        recorded = record(strategy(folder / "model"), folder / "trace.h5")
        configure = recorded.configure_evaluate
        recorded.configure_evaluate = lambda server_round, **given: (
            configure(server_round, **given) if server_round < 3 else []
        )
        flwr.server.start_server(server_address=address, config=ServerConfig(3, round_timeout=6), strategy=recorded)
    finally:
        for child in children:
            os.kill(child, 9)


def simulation(folder):
    def client_fn(context):
        return Failing(int(context.node_config["partition-id"]), lambda client: 1 / (client - 2)).to_client()

    flwr.simulation.start_simulation(
        client_fn=record(client_fn),
        num_clients=3,
        config=ServerConfig(3),
        strategy=record(strategy(folder / "model"), folder / "trace.h5"),
        ray_init_args={"num_cpus": 1, "include_dashboard": False},
    )


if __name__ == "__main__":
    {"grpc": grpc, "simulation": simulation}[sys.argv[1]](Path(sys.argv[2]))
