"""Small apps as people write them. Each sample's first feature is its serial number, and each app logs what it saw."""

import json
from collections import Counter
from textwrap import dedent

import numpy as np

from tests.fleets import fleet

CLIENTS = [
    {"id": "0", "batch_size": 8, "epochs": 1, "volume": 60, "label_counts": {"0": 50, "1": 10}},
    {"id": "1", "batch_size": 16, "epochs": 3, "volume": 41, "label_counts": {"1": 1, "2": 40}},
    {"id": "2", "batch_size": 5, "epochs": 2, "volume": 19, "label_counts": {"0": 4, "1": 9, "2": 6}},
]
EVERYONE = ["0", "1", "2"]
FLEET = fleet(EVERYONE, EVERYONE, clients=CLIENTS)
CONFIG = {"num-server-rounds": 2, "local-epochs": 7, "batch-size": 99, "data-path": "data/points.npz"}

LOOPS = """
import json
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import *

def Net():
    return nn.Linear(4, 3)

def run(model, loader, context, phase, round, epochs=1, extra_loss=lambda model: 0):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    passes, sizes, labels = [], [], []
    for _ in range(epochs):
        passes.append([])
        labels = []
        for batch in loader:
            x, y = (batch["x"], batch["label"]) if isinstance(batch, dict) else batch
            passes[-1] += x[:, 0].long().tolist()
            labels += y.tolist()
            sizes.append(len(y))
            loss = nn.functional.cross_entropy(model(x[:, 1:]), y) + extra_loss(model)
            if phase == "train":
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    entry = dict(phase=phase, round=round, passes=passes, labels=labels, batch_size=max(sizes), last=x[0, -1].item())
    with open("log.jsonl", "a") as file:
        file.write(json.dumps({**entry, **context.node_config}) + "\\n")
    return loss.item()

def read(path):
    data = np.load(path)
    return torch.from_numpy(data["x"]), torch.from_numpy(data["y"])
"""

PLAIN_DATA = """
def load_data(context):
    whole = TensorDataset(*read(context.node_config.get("data-path", context.run_config["data-path"])))
    part = Subset(whole, range(context.node_config["partition-id"], len(whole), context.node_config["num-partitions"]))
    train_set, validation_set = random_split(part, [0.8, 0.2])
    return DataLoader(train_set, context.run_config["batch-size"], shuffle=True), DataLoader(validation_set, 32)
"""

CLIENT = """
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from .task import *

app = ClientApp()

@app.train()
def train(message, context):
    model = Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    loader, _ = load_data(context)
    config = message.content["config"]
    loss = run(model, loader, context, "train", config["server-round"], context.run_config["local-epochs"])
    metrics = MetricRecord({"loss": loss, "num-examples": len(loader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)

@app.evaluate()
def evaluate(message, context):
    _, loader = load_data(context)
    model = Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    with torch.no_grad():
        loss = run(model, loader, context, "evaluate", message.content["config"]["server-round"])
    metrics = MetricRecord({"loss": loss, "num-examples": len(loader.dataset)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
"""

SERVER = """
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from .task import *

app = ServerApp()

@app.main()
def main(grid, context):
    model = Net()
    torch.save(model.state_dict(), "first_model.pt")
    strategy = FedAvg(min_available_nodes=10)
    result = strategy.start(grid, ArrayRecord(model.state_dict()), context.run_config["num-server-rounds"])
    print("Saving the model")
    torch.save(result.arrays.to_torch_state_dict(), "final_model.pt")
"""

LEGACY_CLIENT = """
from flwr.client import ClientApp, NumPyClient

from .task import *

class Client(NumPyClient):
    def __init__(self, context):
        self.node, self.model = context, Net()
        self.train_loader, self.validation_loader = load_data(context)

    def get_parameters(self, config):
        return [value.numpy() for value in self.model.state_dict().values()]

    def take(self, parameters):
        self.model.load_state_dict(dict(zip(self.model.state_dict(), map(torch.tensor, parameters))))

    def fit(self, parameters, config):
        self.take(parameters)
        run(self.model, self.train_loader, self.node, "train", config["round"], int(config["local_epochs"]))
        return self.get_parameters({}), len(self.train_loader.dataset), {}

    def evaluate(self, parameters, config):
        self.take(parameters)
        with torch.no_grad():
            loss = run(self.model, self.validation_loader, self.node, "evaluate", config["round"])
        return loss, len(self.validation_loader.dataset), {}

def client_fn(context):
    return Client(context).to_client()

app = ClientApp(client_fn)
"""

LEGACY_SERVER = """
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

def config(round):
    return {"round": round, "local_epochs": "9"}

def evaluate(round, parameters, config):
    return float(sum(abs(array).sum() for array in parameters)), {}

def server_fn(context):
    strategy = FedAvg(on_fit_config_fn=config, on_evaluate_config_fn=config, evaluate_fn=evaluate, min_fit_clients=10)
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=50))

app = ServerApp(server_fn=server_fn)
"""


def points(size=900, first=0):
    generator = np.random.default_rng(size + first)
    y = generator.integers(3, size=size)
    features = generator.normal(size=(size, 4)) + np.eye(4)[y]
    return np.column_stack([first + np.arange(size), features]).astype(np.float32), y


def build(folder, *, data=PLAIN_DATA, client=CLIENT, server=SERVER, loops=LOOPS, config=CONFIG, root="."):
    package = folder / root / "my_app"
    package.mkdir(parents=True)
    for name, text in {
        "__init__": "",
        "task": loops + dedent(data),
        "client_app": client,
        "server_app": server,
    }.items():
        (package / f"{name}.py").write_text(dedent(text))
    (folder / "pyproject.toml").write_text(
        '[project]\nname = "my-app"\n[tool.flwr.app.components]\n'
        'serverapp = "my_app.server_app:app"\nclientapp = "my_app.client_app:app"\n[tool.flwr.app.config]\n'
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items())
    )
    (folder / "data").mkdir()
    x, y = points()
    np.savez(folder / "data/points.npz", x=x, y=y)
    return folder


def edited(text, old, new):
    assert old in text
    return text.replace(old, new)


def replay_app(tmp_path, trace=FLEET, *, name="run", app=None, **settings):
    """The replay's trace, and the folder of what the app wrote."""
    from tracekit_flower import replay

    result = replay(trace, tmp_path / f"{name}.h5", app=app or tmp_path / "app", **{"workers": 1, **settings})
    return result, tmp_path / f"{name}-files"


def logged(files, phase):
    entries = map(json.loads, (files / "log.jsonl").read_text().splitlines())
    return sorted((e for e in entries if e["phase"] == phase), key=lambda e: (e["round"], e["tracekit-id"]))


def counts(entry):
    return {str(label): count for label, count in Counter(entry["labels"]).items()}


def assert_exact(result, files, clients=CLIENTS, rounds=2):
    """By the app's own log: the trace's values, samples of one's own, and evaluation on samples nobody trains on."""
    training, evaluation = logged(files, "train"), logged(files, "evaluate")
    assert [(e["tracekit-id"], e["batch_size"], len(e["passes"]), counts(e)) for e in training] == rounds * [
        (client["id"], client["batch_size"], client["epochs"], client["label_counts"]) for client in clients
    ]
    assert len(evaluation) == len(training)
    first = [sample for entry in training + evaluation if entry["round"] == 1 for sample in entry["passes"][0]]
    assert len(first) == len(set(first))
    for trained, evaluated in zip(training, evaluation, strict=True):
        assert counts(evaluated).keys() <= counts(trained).keys()
    weights = {(row.id, row.phase): row.weight for row in result.rounds[-1].clients}
    assert weights == {(e["tracekit-id"], e["phase"]): len(e["labels"]) for e in training + evaluation}
    assert {"batch-size", "epochs", "volume", "labels"} <= set(result.run.factors)


def snapshot(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
