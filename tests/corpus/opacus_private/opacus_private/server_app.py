"""Plain FedAvg: the privacy is all on the clients."""

from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp

from opacus_private.task import get_weights, make_net


def mean_accuracy(results):
    return {"accuracy": sum(n * metrics["accuracy"] for n, metrics in results) / sum(n for n, _ in results)}


def server_fn(context):
    strategy = FedAvg(
        min_fit_clients=context.run_config["num-clients"],
        min_available_clients=context.run_config["num-clients"],
        initial_parameters=ndarrays_to_parameters(get_weights(make_net())),
        evaluate_metrics_aggregation_fn=mean_accuracy,
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(context.run_config["num-server-rounds"]))


app = ServerApp(server_fn=server_fn)
