"""FedAvg over a list of arrays."""

from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from numpy_softmax.task import init_params

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = FedAvg(min_train_nodes=4, min_available_nodes=4)
    arrays = ArrayRecord(init_params())
    strategy.start(grid=grid, initial_arrays=arrays, num_rounds=context.run_config["num-server-rounds"])
