"""An unmodified PyTorch app through `replay --app`, against Flower's own runtime: `python -m tests.benchmarks.own_app`.

The app is examples/pytorch. The trace holds the label counts of the app's own partitions, so both sides train and
evaluate on as many samples, which is checked. Each runs in a new process with one client a core, imports included.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.benchmarks.race import QUIET, ROOT
from tracekit import Trace, load, save
from tracekit_flower.project import read_project

APP = ROOT / "examples" / "pytorch"
CLIENTS, ROUNDS, BATCH_SIZE = 10, 10, 16
EPOCHS = {"little training": 1, "more training": 25}


def own_fleet(epochs):
    from pytorch_digits.task import load_data

    def counts(loader):
        return Counter(str(int(label)) for _, label in loader.dataset)

    loaders = [load_data(number, CLIENTS, BATCH_SIZE) for number in range(CLIENTS)]
    same = {"batch_size": BATCH_SIZE, "epochs": epochs}
    return Trace(
        [
            {"id": str(number), "label_counts": counts(train), "eval_label_counts": counts(validation), **same}
            for number, (train, validation) in enumerate(loaders)
        ]
    )


def on_flowers_runtime(epochs):
    """`run_simulation` gives an app no run config, so the two wrappers hand it over and add up the samples."""
    from flwr.app import Context
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.simulation import run_simulation

    from tracekit_flower.grid_wrapper import GridWrapper

    changes = {"num-server-rounds": ROUNDS, "local-epochs": epochs, "batch-size": BATCH_SIZE}
    config, weights = read_project(APP).config | changes, []
    server, client = ServerApp(), ClientApp()

    def configured(context):
        return Context(context.run_id, context.node_id, context.node_config, context.state, config)

    class Counting(GridWrapper):
        def send_and_receive(self, messages, *, timeout=None):
            replies = list(self.inner.send_and_receive(messages, timeout=timeout))
            weights.extend(reply.content["metrics"]["num-examples"] for reply in replies)
            return replies

    @server.main()
    def serve(grid, context):
        from pytorch_digits.server_app import app

        while len(list(grid.get_node_ids())) < CLIENTS:
            time.sleep(0.01)
        app(Counting(grid), configured(context))

    @client.train()
    @client.evaluate()
    def work(message, context):
        from pytorch_digits.client_app import app

        return app(message, configured(context))

    run_simulation(server, client, CLIENTS, backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}})
    Path("samples.json").write_text(json.dumps(sum(weights)))


def seconds(folder, *arguments):
    paths = os.pathsep.join([str(ROOT), str(APP)])
    variables = {**os.environ, **QUIET, "HOME": str(folder), "PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "1"}
    started = time.perf_counter()
    ended = subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=folder, env=variables, capture_output=True)
    if ended.returncode:
        raise SystemExit(ended.stderr.decode())
    return time.perf_counter() - started


def main():
    sys.dont_write_bytecode = True
    sys.path.append(str(APP))
    print(f"{CLIENTS} clients, {ROUNDS} rounds\n{'':16}{'epochs':>7}{'Flower, s':>11}{'replay, s':>11}{'ratio':>7}")
    for name, epochs in EPOCHS.items():
        with TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Ray then asks no cloud for its metadata.
            save(own_fleet(epochs), folder / "fleet.h5")
            options = ("--app", APP, "--rounds", ROUNDS, "--fraction", 1, "-o", "out.h5")
            ours = seconds(folder, "tracekit", "replay", "fleet.h5", *options)
            theirs = seconds(folder, "tests.benchmarks.own_app", epochs)
            samples = sum(row.weight for round in load(folder / "out.h5").rounds for row in round.clients)
            if samples != (flowers := json.loads((folder / "samples.json").read_text())):
                raise SystemExit(f"The two did different work: {samples} samples in the replay, {flowers} on Flower.")
        print(f"{name:16}{epochs:7}{theirs:11.1f}{ours:11.1f}{theirs / ours:7.1f}")


if __name__ == "__main__":
    on_flowers_runtime(int(sys.argv[1])) if sys.argv[1:] else main()
