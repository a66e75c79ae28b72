"""Gets weights and the server's variate; sends back the change in each."""

from pathlib import Path

import torch
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from scaffold_files.task import get_weights, load_datasets, make_net, set_weights, test, train_scaffold


class ScaffoldClient(NumPyClient):
    def __init__(self, run, cid, trainloader, valloader):
        self.run, self.trainloader, self.valloader = run, trainloader, valloader
        self.net = make_net()
        self.file = Path(run.run_config["client_cv_dir"]) / str(run.run_id) / f"client_cv_{cid}.pt"
        self.file.parent.mkdir(parents=True, exist_ok=True)

    def fit(self, parameters, config):
        half = len(parameters) // 2
        start, server_cv = parameters[:half], [torch.tensor(array) for array in parameters[half:]]
        set_weights(self.net, start)
        client_cv = torch.load(self.file) if self.file.exists() else [torch.zeros_like(c) for c in server_cv]
        epochs, lr, decay = (self.run.run_config[key] for key in ("num_epochs", "learning_rate", "weight_decay"))
        train_scaffold(self.net, self.trainloader, epochs, lr, decay, server_cv, client_cv).write(self.run, "train")

        moved = [after - before for after, before in zip(get_weights(self.net), start, strict=True)]
        span = lr * epochs * len(self.trainloader)
        change = [-c - torch.tensor(move) / span for c, move in zip(server_cv, moved, strict=True)]
        torch.save([old + delta for old, delta in zip(client_cv, change, strict=True)], self.file)
        return moved + [delta.numpy() for delta in change], len(self.trainloader.dataset), {}

    def evaluate(self, parameters, config):
        set_weights(self.net, parameters[: len(parameters) // 2])
        loss, accuracy, tally = test(self.net, self.valloader)
        tally.write(self.run, "evaluate")
        return loss, len(self.valloader.dataset), {"accuracy": accuracy}


def client_fn(context):
    cid = int(context.node_config["partition-id"])
    trainloaders, valloaders = load_datasets(context.run_config, context.run_config["num_clients"])
    return ScaffoldClient(context, cid, trainloaders[cid], valloaders[cid]).to_client()


app = ClientApp(client_fn)
