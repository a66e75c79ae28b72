"""A legacy strategy, made by a `server_fn`."""

from flwr.common import Context, ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from torch.utils.data import DataLoader

from legacy_digits.task import Digits, get_weights, make_model, score


def evaluate(server_round, weights, config):
    loss, accuracy = score(make_model(weights), DataLoader(Digits("test"), batch_size=128))
    return loss, {"accuracy": accuracy}


def weighted_accuracy(results):
    return {"accuracy": sum(size * metrics["accuracy"] for size, metrics in results) / sum(size for size, _ in results)}


def server_fn(context: Context):
    strategy = FedAvg(
        initial_parameters=ndarrays_to_parameters(get_weights(make_model())),
        evaluate_fn=evaluate,
        evaluate_metrics_aggregation_fn=weighted_accuracy,
    )
    config = ServerConfig(num_rounds=context.run_config["num-server-rounds"])
    return ServerAppComponents(strategy=strategy, config=config)


app = ServerApp(server_fn=server_fn)
