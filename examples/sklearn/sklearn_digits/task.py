"""The model and the data."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier

CLASSES = np.arange(10)


def load_data():
    """Training images and labels, then test images and labels."""
    images, labels = load_digits(return_X_y=True)
    return images[:1400] / 16, labels[:1400], images[1400:] / 16, labels[1400:]


def share(labels, partition_id, num_partitions):
    """A client's rows: a slice of the data in order of label, so clients differ."""
    return np.array_split(np.argsort(labels, kind="stable"), num_partitions)[partition_id]


def initial_weights():
    return [np.zeros((len(CLASSES), 64)), np.zeros(len(CLASSES))]


def make_model(weights):
    model = SGDClassifier(loss="log_loss", learning_rate="constant", eta0=0.02, random_state=0)
    model.coef_, model.intercept_ = weights
    model.classes_ = CLASSES
    return model
