"""Bagging, from a model with no trees."""

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedXgbBagging

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = FedXgbBagging(min_train_nodes=4, min_available_nodes=4)
    arrays = ArrayRecord([np.empty(0, dtype=np.uint8)])
    strategy.start(grid=grid, initial_arrays=arrays, num_rounds=context.run_config["num-server-rounds"])
