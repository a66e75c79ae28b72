"""The ClientApp."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from sklearn_digits import task

app = ClientApp()


def rows_of(labels, context: Context):
    return task.share(labels, context.node_config["partition-id"], context.node_config["num-partitions"])


@app.train()
def train(message: Message, context: Context):
    images, labels, _, _ = task.load_data()
    rows = rows_of(labels, context)
    batch_size, epochs = context.run_config["batch-size"], context.run_config["local-epochs"]

    model = task.make_model(message.content["arrays"].to_numpy_ndarrays())
    random = np.random.default_rng(message.content["config"]["server-round"])
    for _ in range(epochs):
        for batch in np.split(random.permutation(rows), range(batch_size, len(rows), batch_size)):
            model.partial_fit(images[batch], labels[batch])
    arrays, metrics = ArrayRecord([model.coef_, model.intercept_]), MetricRecord({"num-examples": len(rows)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context):
    _, _, images, labels = task.load_data()
    rows = rows_of(labels, context)

    accuracy = task.make_model(message.content["arrays"].to_numpy_ndarrays()).score(images[rows], labels[rows])
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": len(rows)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
