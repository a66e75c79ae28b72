"""A few solver iterations a round, from the global coefficients."""

import warnings

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss

from sklearn_logreg.task import CLASSES, get_params, load_data, make_model, record

app = ClientApp()


@app.train()
def train(msg, context):
    model = make_model(context.run_config, msg.content["arrays"].to_numpy_ndarrays())
    x, y, _, _ = load_data(context.node_config["partition-id"], context.node_config["num-partitions"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(x, y)
    record(context, "train", msg.content["config"]["server-round"], x, y, epochs=int(model.n_iter_[0]))
    metrics = MetricRecord({"train_accuracy": model.score(x, y), "num-examples": len(x)})
    return Message(RecordDict({"arrays": ArrayRecord(get_params(model)), "metrics": metrics}), reply_to=msg)


@app.evaluate()
def evaluate(msg, context):
    model = make_model(context.run_config, msg.content["arrays"].to_numpy_ndarrays())
    _, _, x, y = load_data(context.node_config["partition-id"], context.node_config["num-partitions"])
    loss = log_loss(y, model.predict_proba(x), labels=CLASSES)
    record(context, "evaluate", msg.content["config"]["server-round"], x, y)
    metrics = MetricRecord({"loss": loss, "accuracy": model.score(x, y), "num-examples": len(x)})
    return Message(RecordDict({"metrics": metrics}), reply_to=msg)
