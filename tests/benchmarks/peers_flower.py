"""Flower's run in the race: its simulation runtime, one client a core, with DataLoaders as in its tutorials."""

from functools import cache

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import sample_nodes
from flwr.simulation import run_simulation
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from tests.benchmarks.peers import LEARNING_RATE, MOMENTUM, Result, read_course
from tracekit_torch import build_module, load_data

course = cache(read_course)
AUGMENT = [transforms.RandomCrop(32, padding=4, padding_mode="reflect"), transforms.RandomHorizontalFlip()]


class Samples(Dataset):
    def __init__(self, split, indices, augment=()):
        self.pictures = np.ascontiguousarray(split.take(indices).transpose(0, 2, 3, 1))
        self.targets = split.targets[indices]
        self.transform = transforms.Compose([*augment, transforms.ToTensor()])

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pictures[index])), self.targets[index]


def module_of(arrays):
    return build_module(course().setup, {name: array.numpy() for name, array in arrays.items()})


def train(message, context):
    setup, client = course().setup, course().clients[message.content["config"]["client"]]
    module, steps = module_of(message.content["arrays"]), 0
    optimizer = torch.optim.SGD(module.parameters(), lr=LEARNING_RATE, momentum=MOMENTUM)
    loader = DataLoader(Samples(load_data(setup).train, client.indices, AUGMENT), client.batch_size, shuffle=True)
    for _ in range(client.epochs):
        for pictures, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(pictures.to(setup.device)), targets.to(setup.device)).backward()
            optimizer.step()
            steps += 1
    metrics = MetricRecord({"num-examples": len(client.indices), "steps": steps})
    return Message(RecordDict({"arrays": ArrayRecord(module.state_dict()), "metrics": metrics}), reply_to=message)


class Scheduled(FedAvg):
    """FedAvg with the race's participants in place of its own draw."""

    def configure_train(self, server_round, arrays, config, grid):
        picked = course().schedule[server_round - 1]
        nodes, _ = sample_nodes(grid, len(course().clients), len(picked))
        contents = [RecordDict({"arrays": arrays, "config": ConfigRecord({"client": client})}) for client in picked]
        return [Message(content, node, "train") for content, node in zip(contents, nodes, strict=True)]

    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        self.steps = sum(reply.content["metrics"]["steps"] for reply in replies)
        return super().aggregate_train(server_round, replies)


def serve(grid, context):
    setup, strategy, result = course().setup, Scheduled(fraction_evaluate=0), Result()
    data = load_data(setup)
    test = Samples(data.test, np.arange(data.central))

    @torch.no_grad()
    def evaluate(number, arrays):
        module = module_of(arrays)
        right = sum((module(x.to(setup.device)).argmax(1).cpu() == y).sum() for x, y in DataLoader(test, 128))
        if number:
            result.finish_round(strategy.steps, right / len(test))

    first = ArrayRecord(build_module(setup, course().weights).state_dict())
    strategy.start(grid, first, len(course().schedule), evaluate_fn=evaluate)


def main():
    server, client = ServerApp(), ClientApp()
    server.main()(serve)
    client.train()(train)
    gpus = 0 if course().setup.device == "cpu" else 1 / len(course().schedule[0])
    # Without an address, Ray would join whichever cluster was last started on this machine.
    ray = {"address": "local", "include_dashboard": False}
    backend = {"client_resources": {"num_cpus": 1, "num_gpus": gpus}, "init_args": ray}
    run_simulation(server, client, len(course().clients), backend_config=backend)


if __name__ == "__main__":
    # Under its own name, so that Ray's workers import this module, and keep what it has loaded, between messages.
    pass

    main()
