"""The ServerApp."""

import numpy as np
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from sklearn_digits import task

app = ServerApp()


def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    _, _, images, labels = task.load_data()
    return MetricRecord({"accuracy": task.make_model(arrays.to_numpy_ndarrays()).score(images, labels)})


@app.main()
def main(grid: Grid, context: Context) -> None:
    rounds = context.run_config["num-server-rounds"]
    result = FedAvg().start(grid, ArrayRecord(task.initial_weights()), rounds, evaluate_fn=evaluate)
    np.savez("final_model.npz", *result.arrays.to_numpy_ndarrays())
