"""Breast-cancer records at four clinics, which see tumours of different sizes."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

X, Y = load_breast_cancer(return_X_y=True)
X = StandardScaler().fit_transform(X)
REFERRAL = X[:, 0] + np.random.default_rng(0).normal(0, 1.2, len(X))
CLINICS = np.split(np.argsort(REFERRAL), [230, 380, 500])


def record(context, phase, server_round, x, y, batch_size=None, epochs=None, steps=None, lr=None):
    """Append what this turn was really given to the run's log."""
    line = {
        "phase": phase,
        "partition": context.node_config["partition-id"],
        "round": server_round,
        "samples": len(y),
        "labels": dict(sorted(Counter(int(label) for label in y).items())),
        "batch_size": batch_size,
        "epochs": epochs,
        "steps": steps,
        "lr": lr,
        "input_mean": float(np.mean(x, dtype=np.float64)),
    }
    with Path(context.run_config.get("log", "log.jsonl")).open("a") as file:
        file.write(json.dumps(line) + "\n")


class Clinic(NumPyClient):
    def __init__(self, run):
        self.run = run
        rows = CLINICS[run.node_config["partition-id"]]
        self.x_train, self.x_test, self.y_train, self.y_test = train_test_split(
            X[rows], Y[rows], test_size=run.run_config["test-size"], random_state=42, stratify=Y[rows]
        )

    def fit(self, parameters, config):
        model = SGDClassifier(loss="log_loss", learning_rate="constant", eta0=self.run.run_config["eta0"])
        model.coef_, model.intercept_ = (array.copy() for array in parameters)
        passes = 0
        while passes < self.run.run_config["passes"]:
            model.partial_fit(self.x_train, self.y_train, classes=[0, 1])
            passes += 1
        updates = int(model.t_) - 1  # One for each sample of each pass.
        record(
            self.run,
            "train",
            config["server_round"],
            self.x_train,
            self.y_train,
            epochs=passes,
            steps=updates,
            lr=model.eta0,
        )
        return [model.coef_, model.intercept_], len(self.x_train), {}

    def evaluate(self, parameters, config):
        coef, intercept = parameters
        score = self.x_test @ coef[0] + intercept[0]
        loss = np.mean(np.logaddexp(0, score) - self.y_test * score)
        accuracy = np.sum((score > 0) == self.y_test) / len(self.y_test)
        record(self.run, "evaluate", None, self.x_test, self.y_test)
        return float(loss), len(self.x_test), {"accuracy": float(accuracy)}


def client_fn(context):
    return Clinic(context).to_client()


def mean_accuracy(results):
    return {"accuracy": sum(n * metrics["accuracy"] for n, metrics in results) / sum(n for n, _ in results)}


def server_fn(context):
    strategy = FedAvg(
        min_fit_clients=len(CLINICS),
        min_available_clients=len(CLINICS),
        initial_parameters=ndarrays_to_parameters([np.zeros((1, X.shape[1])), np.zeros(1)]),
        on_fit_config_fn=lambda server_round: {"server_round": server_round},
        evaluate_metrics_aggregation_fn=mean_accuracy,
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(context.run_config["rounds"]))


client = ClientApp(client_fn=client_fn)
server = ServerApp(server_fn=server_fn)
