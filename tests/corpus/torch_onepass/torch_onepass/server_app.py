"""FedAvg that halves the learning rate after each round."""

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from torch_onepass.task import Net

app = ServerApp()


class DecayingFedAvg(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        if server_round > 1:
            config["lr"] *= 0.5
        return super().configure_train(server_round, arrays, config, grid)


@app.main()
def main(grid, context):
    config = context.run_config
    strategy = DecayingFedAvg(fraction_evaluate=config["fraction-evaluate"], min_train_nodes=4, min_available_nodes=4)
    strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(Net().state_dict()),
        train_config=ConfigRecord({"lr": config["learning-rate"]}),
        num_rounds=config["num-server-rounds"],
    )
