"""FedAvg over the coefficients, from zero."""

from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from sklearn_logreg.task import get_params, make_model

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = FedAvg(min_train_nodes=4, min_available_nodes=4)
    arrays = ArrayRecord(get_params(make_model(context.run_config)))
    strategy.start(grid=grid, initial_arrays=arrays, num_rounds=context.run_config["num-server-rounds"])
