"""What an engine itself costs: FedAvg rounds over clients that do nothing, here and on Flower's `run_simulation`.

Both sides run the same server and client, each in a new process, with one client a core. A round's time is the median
and includes FedAvg's own work. The first round is timed from the start of the process, so it includes all imports.
"""

import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from tracekit_flower import engines
from tracekit_flower.engines.processes import ProcessGroup, environment

CNN = [(6, 3, 5, 5), (6,), (16, 6, 5, 5), (16,), (120, 400), (120,), (84, 120), (84,), (10, 84), (10,)]
MODELS = {"tiny": ([(10,)], 20), "62,006 parameters": (CNN, 5)}  # The shapes, and the speed-up that we aim for.
ROUNDS = {10: 15, 100: 5, 1000: 2}
LIMIT_SECONDS = 90


def client():
    app = ClientApp()

    @app.train()
    def train(message, context):
        # Real clients return new bytes. The same ones would cross to the server only once a batch.
        copies = {
            name: Array(array.dtype, array.shape, array.stype, bytes(memoryview(array.data)))
            for name, array in message.content["arrays"].items()
        }
        content = RecordDict({"arrays": ArrayRecord(copies), "metrics": MetricRecord({"num-examples": 1})})
        return Message(content, reply_to=message)

    return app


class Timed(FedAvg):
    def __init__(self, clients, results, model):
        super().__init__(fraction_evaluate=0, min_train_nodes=clients, min_available_nodes=clients)
        self.results, self.model = results, model

    def mark(self, *_):
        with self.results.open("a") as file:
            print(json.dumps([self.model, time.time()]), file=file)

    def aggregate_train(self, server_round, replies):
        assert sum(reply.has_content() for reply in replies) == self.min_train_nodes
        return super().aggregate_train(server_round, replies)


def server(clients, results, grid, context=None):
    for model, (shapes, _) in MODELS.items():
        strategy = Timed(clients, results, model)
        arrays = ArrayRecord([np.ones(shape, np.float32) for shape in shapes])
        rounds = ROUNDS[clients] + (model == "tiny")  # The very first round is timed apart.
        strategy.start(grid, arrays, rounds, evaluate_fn=strategy.mark)


def play(side, clients, results):
    serve = partial(server, int(clients), Path(results))
    if side == "local":
        engines.run("local", serve, client, int(clients))
        return
    from flwr.simulation import run_simulation

    logging.getLogger("flwr").setLevel(logging.ERROR)
    app = ServerApp()
    app.main()(serve)
    ray = {"address": "local", "num_cpus": engines.usable_cores()}
    settings = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": ray}
    run_simulation(app, client(), int(clients), backend_config=settings)


def measure(side, clients):
    """Seconds to the end of the first round, and seconds a round by model; None where time ran out."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Keeps Ray away from cloud metadata addresses.
        results = Path(home, "results")
        results.touch()
        variables = {**environment(), "HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        command = [sys.executable, "-m", "tests.benchmarks.engine", side, str(clients), str(results)]
        group, started = ProcessGroup(), time.time()
        try:
            with suppress(subprocess.TimeoutExpired), Path(home, "log").open("w") as log:
                if group.start(command, env=variables, stdout=log, stderr=log).wait(LIMIT_SECONDS):
                    sys.exit(Path(home, "log").read_text())
        finally:
            group.close(patience=2)
        marks = [json.loads(line) for line in results.read_text().splitlines()]
    times = {"first round": marks[1][1] - started if len(marks) > 1 else None}
    for model in MODELS:
        rounds = [b - a for a, b in pairwise(moment for name, moment in marks[1:] if name == model)]
        times[model] = statistics.median(rounds) if rounds else None
    return times


def main():
    targets = {**{model: target for model, (_, target) in MODELS.items()}, "first round": 2}
    print(f"Milliseconds, on {engines.usable_cores()} cores at a load of {os.getloadavg()[0]:.1f}")
    print(f"{'clients':>7}  {'':<18}{'Flower':>10}{'local':>10}{'ratio':>8}{'target':>8}")
    for clients in ROUNDS:
        theirs, ours = measure("flower", clients), measure("local", clients)
        for name, target in targets.items():
            a, b = ("no result" if time is None else f"{time * 1000:,.1f}" for time in (theirs[name], ours[name]))
            ratio = f"{theirs[name] / ours[name]:.1f}x" if theirs[name] and ours[name] else "-"
            print(f"{clients:>7,}  {name:<18}{a:>10}{b:>10}{ratio:>8}{target:>7}x", flush=True)


if __name__ == "__main__":
    play(*sys.argv[1:]) if sys.argv[1:] else main()
