"""Generated pictures of any number of classes.

A picture is a function of its split, its class's name and its number within the class. It is drawn when it is
needed, so the data set takes no memory and no time to load.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tracekit.seeds import derive_seed
from tracekit_torch.data.pictures import SMALL_SIDE, for_cnn
from tracekit_torch.data.splits import Data, Split
from tracekit_torch.jobs import Array

_TRAIN_SAMPLES = 60_000
_TEST_SAMPLES = 2_000


def synthetic_data(model: str, needs: Sequence[tuple[str, int, int]]) -> Data:
    needs = needs or [(str(number), 0, 0) for number in range(10)]
    classes = tuple(name for name, _, _ in needs)
    keys = np.array([derive_seed(0, "synthetic", name) for name in classes], np.uint64)
    shapes = np.stack([np.random.default_rng(key).integers(0, 2, SMALL_SIDE**2) * 128 for key in keys]).astype(np.uint8)
    noise = np.random.default_rng(0).integers(0, 64, (4096, SMALL_SIDE**2), np.uint8)

    def split(salt: int, least: int, counts: Sequence[int]) -> Split:
        extra = np.maximum(np.array(counts) - least, 0)
        targets = np.concatenate([np.tile(np.arange(len(classes)), least), np.arange(len(classes)).repeat(extra)])
        numbers = np.concatenate([np.arange(least).repeat(len(classes)), *(least + np.arange(n) for n in extra)])
        return Split(targets, partial(draw, targets, 2 * numbers + salt))

    def draw(targets: Array, numbers: Array, indices: Array) -> Array:
        bits = (keys[targets[indices]] + numbers[indices].astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        flat = shapes[targets[indices]] + noise[bits >> 52] + noise[(bits >> 40) & 4095]
        return flat if model == "mlp" else for_cnn(flat.reshape(-1, 1, SMALL_SIDE, SMALL_SIDE))

    central = max(_TEST_SAMPLES // len(classes), 2)
    train = split(0, max(_TRAIN_SAMPLES // len(classes), 2), [count for _, count, _ in needs])
    test = split(1, central, [count for _, _, count in needs])
    return Data("synthetic", classes, train, test, central * len(classes))
