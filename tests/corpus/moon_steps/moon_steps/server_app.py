"""MOON needs only FedAvg on the server."""

from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from moon_steps.task import Net

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = FedAvg(min_train_nodes=4, min_available_nodes=4)
    arrays = ArrayRecord(Net(context.run_config["model-output-dim"]).state_dict())
    strategy.start(grid=grid, initial_arrays=arrays, num_rounds=context.run_config["num-server-rounds"])
