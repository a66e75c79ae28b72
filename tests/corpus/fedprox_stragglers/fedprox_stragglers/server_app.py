"""FedProx, with a central test on digits that no client holds."""

from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedProx
from flwr.serverapp import ServerApp
from torch.utils.data import DataLoader, Subset

from fedprox_stragglers.task import all_digits, get_weights, make_net, set_weights, test


class ImpatientFedProx(FedProx):
    def aggregate_fit(self, server_round, results, failures):
        punctual = [(proxy, result) for proxy, result in results if not result.metrics["is_straggler"]]
        return super().aggregate_fit(server_round, punctual, failures)


def central_test(server_round, arrays, config):
    net = make_net()
    set_weights(net, arrays)
    loss, accuracy, _ = test(net, DataLoader(Subset(all_digits(), range(1400, 1797)), batch_size=128))
    return loss, {"accuracy": accuracy}


def mean_accuracy(results):
    return {"accuracy": sum(n * metrics["accuracy"] for n, metrics in results) / sum(n for n, _ in results)}


def server_fn(context):
    config = context.run_config
    kind = ImpatientFedProx if config["fit.drop-stragglers"] else FedProx
    strategy = kind(
        proximal_mu=config["algorithm.mu"],
        min_available_clients=config["fit.min-available-clients"],
        min_fit_clients=config["fit.min-available-clients"],
        initial_parameters=ndarrays_to_parameters(get_weights(make_net())),
        on_fit_config_fn=lambda server_round: {"current_round": server_round},
        evaluate_fn=central_test,
        evaluate_metrics_aggregation_fn=mean_accuracy,
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(config["algorithm.num-server-rounds"]))


app = ServerApp(server_fn=server_fn)
