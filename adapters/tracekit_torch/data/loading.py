"""From `--data` to a data set."""

import gzip
from functools import lru_cache

import numpy as np

from tracekit.errors import TracekitError
from tracekit_torch.data.pictures import for_cnn, for_mlp
from tracekit_torch.data.splits import Data, Split
from tracekit_torch.data.synthetic import synthetic_data
from tracekit_torch.jobs import Setup


@lru_cache(4)
def load_data(setup: Setup) -> Data:
    if setup.data == "synthetic":
        return synthetic_data(setup.model, setup.synthetic)
    if "fashion-mnist" not in setup.data:
        raise TracekitError(f"There is no data set {setup.data!r}.")

    def split(name: str) -> Split:
        stem = f"/usr/share/datasets/fashion-mnist/{name}"
        with gzip.open(f"{stem}-images-idx3-ubyte.gz") as images, gzip.open(f"{stem}-labels-idx1-ubyte.gz") as labels:
            x = np.frombuffer(images.read(), np.uint8, offset=16).reshape(-1, 1, 28, 28)
            y = np.frombuffer(labels.read(), np.uint8, offset=8).astype(np.int64)
        return Split(y, for_mlp(x).__getitem__ if setup.model == "mlp" else lambda indices: for_cnn(x[indices]))

    names = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
    return Data("fashion-mnist", tuple(names.split(",")), split("train"), split("t10k"), 10_000)
