"""Leaves the loops to Keras."""

from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from keras_digits.task import load_data, load_model, record


class KerasClient(NumPyClient):
    def __init__(self, run, data, epochs, batch_size, verbose):
        self.run, self.epochs, self.batch_size, self.verbose = run, epochs, batch_size, verbose
        self.x_train, self.y_train, self.x_test, self.y_test = data
        self.model = load_model(run.run_config["learning-rate"])

    def fit(self, parameters, config):
        self.model.set_weights(parameters)
        x, y, optimizer = self.x_train, self.y_train, self.model.optimizer
        history = self.model.fit(x, y, epochs=self.epochs, batch_size=self.batch_size, verbose=self.verbose)
        steps, lr = int(optimizer.iterations.numpy()), optimizer.get_config()["learning_rate"]
        record(self.run, "train", None, x, y, self.batch_size, len(history.epoch), steps, lr)
        return self.model.get_weights(), len(x), {"train_loss": history.history["loss"][-1]}

    def evaluate(self, parameters, config):
        self.model.set_weights(parameters)
        loss, accuracy = self.model.evaluate(self.x_test, self.y_test, verbose=0)
        record(self.run, "evaluate", None, self.x_test, self.y_test)
        return loss, len(self.x_test), {"accuracy": accuracy}


def client_fn(context):
    config = context.run_config
    data = load_data(context.node_config["partition-id"], context.node_config["num-partitions"])
    return KerasClient(context, data, config["local-epochs"], config["batch-size"], config.get("verbose")).to_client()


app = ClientApp(client_fn=client_fn)
