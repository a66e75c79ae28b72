"""What recording costs: as a share of a round of the thesis's workload, over 10,000 rounds, and in memory.

The difference of two real rounds would drown in their noise, so each half is measured by itself. The server half is
timed directly, disk included. The client half is the difference that it makes to a loop with the real one's batches and
steps but next to no arithmetic.
"""

import json
import logging
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from tracekit_flower import record
from tracekit_flower.compat import server_identity, stamp
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.recorder.server.guard import Guard
from tracekit_flower.recorder.server.recorder import Recorder
from tracekit_flower.recorder.sink import Sink

CLIENTS, SAMPLES, EPOCHS, BATCH = 20, 2500, 4, 32
CNN = [(6, 3, 5, 5), (6,), (16, 6, 5, 5), (16,), (120, 400), (120,), (84, 120), (84,), (10, 84), (10,)]


def model(shapes):
    return ArrayRecord([np.ones(shape, np.float32) for shape in shapes])


class Echo(GridWrapper):
    """Nodes that answer at once with a full report, so that the time measured is the recorder's own."""

    def __init__(self, nodes, arrays, decay=0.0):
        self.nodes, self.arrays, self.decay, self.rate = list(range(2, nodes + 2)), arrays, decay, 0.1
        self.inner = SimpleNamespace(pull_messages=None)

    def get_node_ids(self):
        return self.nodes

    def send_and_receive(self, messages, *, timeout=None):
        self.rate *= 1 - self.decay
        return [self.reply(message) for message in messages]

    def reply(self, message):
        stamp(message)
        counts = {str(label): SAMPLES // 10 for label in range(10)}
        profile = {"batch_size": BATCH, "epochs": EPOCHS, "volume": SAMPLES, "label_counts": counts}
        report = {"id": f"c{message.metadata.dst_node_id}", "seconds": 0.0, "steps": 316, "update_norm": 1.0}
        text = json.dumps({**report, "profile": {**profile, "learning_rate": self.rate}})
        metrics = MetricRecord({"num-examples": SAMPLES, "loss": 1.0})
        content = {"arrays": self.arrays, "metrics": metrics, "tracekit": ConfigRecord({"report": text})}
        return Message(RecordDict(content), reply_to=message)


def server_seconds(nodes, shapes, rounds, decay=0.0):
    """The recorder's seconds in each round of FedAvg. All of its work goes through its guard."""
    spent, call, per_round = [0.0], Guard.__call__, []

    def timed(*arguments, **keywords):
        began = time.perf_counter()
        try:
            return call(*arguments, **keywords)
        finally:
            spent[0] += time.perf_counter() - began

    def central(number, arrays):
        per_round.append(spent[0])
        return MetricRecord({"accuracy": 0.5})

    Guard.__call__ = timed
    try:
        with tempfile.TemporaryDirectory() as folder, Recorder(sink := Sink(Path(folder, "trace.h5"))) as recorder:
            grid = Echo(nodes, model(shapes), decay)
            FedAvg(fraction_evaluate=0).start(recorder.grid(grid), grid.arrays, rounds + 1, evaluate_fn=central)
    finally:
        Guard.__call__ = call
    assert len(sink.trace.rounds) == rounds + 2 and sink.trace.clients[0].volume == SAMPLES
    return np.diff(per_round)[1:]


def client_seconds():
    """One client's round in plain PyTorch on one thread, with augmentation and without, and what recording adds."""
    import torch
    from PIL import Image
    from torch import nn
    from torch.utils.data import DataLoader, Dataset, TensorDataset
    from torchvision import transforms

    torch.set_num_threads(1)
    labels = torch.arange(SAMPLES) % 10
    convolutions = [nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    dense = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    cnn, tiny = nn.Sequential(*convolutions, nn.Flatten(), *dense), nn.Linear(1, 10, bias=False)

    augment = transforms.Compose(
        [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    )

    class FakePictures(Dataset):
        """Read as torchvision reads CIFAR-10."""

        def __init__(self, pixels):
            self.pixels = pixels

        def __len__(self):
            return SAMPLES

        def __getitem__(self, index):
            return augment(Image.fromarray(self.pixels[index])), index % 10

    class Ready(Dataset):
        inputs = torch.ones(BATCH, 1)

        def __len__(self):
            return SAMPLES

        def __getitems__(self, indices):
            return self.inputs[: len(indices)], labels[indices[0] : indices[-1] + 1]

    def app(net, loader):
        def train(message, context):
            optimizer = torch.optim.SGD(net.parameters(), lr=0.001, momentum=0.9)
            for _ in range(EPOCHS):
                for inputs, targets in loader:
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(net(inputs), targets).backward()
                    optimizer.step()
            return Message(RecordDict({"arrays": model(CNN)}), reply_to=message)

        client = ClientApp()
        client.train()(train)
        return client

    context = Context(run_id=1, node_id=2, node_config={"partition-id": 0}, state=RecordDict(), run_config={})

    def timed(client):
        message, began = Message(RecordDict({"arrays": model(CNN)}), 2, "train"), time.process_time()
        reply = client(message, context)
        return time.process_time() - began, reply

    pictures = FakePictures(torch.randint(256, (SAMPLES, 32, 32, 3), dtype=torch.uint8).numpy())
    real = app(cnn, DataLoader(pictures, BATCH, shuffle=True))
    bare = app(cnn, DataLoader(TensorDataset(torch.rand(SAMPLES, 3, 32, 32), labels), BATCH, shuffle=True))
    hollow = app(tiny, DataLoader(Ready(), BATCH, collate_fn=lambda batch: batch))
    recorded = record(hollow)
    assert json.loads(timed(recorded)[1].content["tracekit"]["report"])["profile"]["label_counts"]["3"] == SAMPLES // 10
    added = statistics.median(timed(recorded)[0] - timed(hollow)[0] for _ in range(40))
    return *(min(timed(client)[0] for _ in range(2)) for client in (real, bare)), added


def extra_bytes(nodes, arrays):
    """The peak of memory in a recorded round, less that of the same round unrecorded."""

    def peak(grid):
        tracemalloc.start()
        grid.send_and_receive([Message(RecordDict({"arrays": arrays}), node, "train") for node in grid.get_node_ids()])
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    with Recorder(Sink()) as recorder:
        return peak(recorder.grid(Echo(nodes, arrays))) - peak(Echo(nodes, arrays))


def main(rounds=10_000):
    logging.getLogger("flwr").setLevel(logging.ERROR)
    training, bare, client = client_seconds()
    server = server_seconds(CLIENTS, CNN, 100).mean()
    print(f"The thesis's workload: {CLIENTS} clients, {SAMPLES} samples each, {EPOCHS} epochs, batches of {BATCH}")
    print(f"  one client's training         {training * 1e3:8.1f} ms")
    print(f"  client half, for each client  {client * 1e3:8.1f} ms")
    print(f"  server half, for a round      {server * 1e3:8.1f} ms")
    print(
        f"  share of a round's work       {(CLIENTS * client + server) / (CLIENTS * training):8.2%}  (aim: under 0.5%)"
    )
    print(f"  share, with no augmentation   {(CLIENTS * client + server) / (CLIENTS * bare):8.2%}")
    print(f"  share, a core for each client {(client + server) / training:8.2%}")
    print(f"  1,000 clients, tiny model     {server_seconds(1000, [(10,)], 8).mean() * 1e3:8.1f} ms a round")

    costs = server_seconds(2, [(10,)], rounds, decay=1e-4) * 1e3
    print("A long run whose clients change every round, server half: median and mean ms a round")
    for name, part in (("the first 500", costs[:500]), (f"the 500 to {rounds:,}", costs[-500:]), ("all", costs)):
        print(f"  {name:29} {np.median(part):8.2f} {part.mean():8.2f}")
    print(f"  late against early            {np.median(costs[-500:]) / np.median(costs[:500]):8.2f}  (aim: 1)")
    print(f"  dearest round                 {costs.max():8.0f}")

    arrays = model([(250, 1000)] * 4)
    print("Extra memory with a model of 4 MB")
    for nodes in (10, 100, 400):
        print(f"  {nodes:4} clients                  {extra_bytes(nodes, arrays) / 1e6:8.1f} MB")


if __name__ == "__main__":
    with server_identity():
        main(*map(int, sys.argv[1:]))
