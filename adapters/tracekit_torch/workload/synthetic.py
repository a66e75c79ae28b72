"""Generated pictures of any number of classes.

A picture is a few coloured motifs over noise. Each class favours some motifs of a common set, so classes overlap,
and a model that has seen only some of them mistakes the others. A picture is a function of its split, its class's
name and its number within the class. It is drawn when needed, so the data set takes next to no memory.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tracekit.seeds import derive_seed
from tracekit_torch.workload.samples import SIDE, Array, Data, Split, for_mlp

_TRAIN_SAMPLES = 60_000
_TEST_SAMPLES = 2_000
_MOTIFS = 64
_FAVOURITES = 4
_MOTIFS_A_PICTURE = 5
_FAVOURED_PERCENT = 70
_BACKGROUNDS = 1024


def synthetic_data(model: str, needs: Sequence[tuple[str, int, int]]) -> Data:
    """The data set. `needs` holds each class's name and its least numbers of training and test samples."""
    names, train, test = zip(*(needs or [(str(number), 0, 0) for number in range(10)]), strict=True)
    keys = np.array([derive_seed(0, "synthetic", name) for name in names], np.uint64)
    motifs = _motifs() if model == "cnn" else for_mlp(_motifs().max(axis=1, keepdims=True))
    backgrounds = np.random.default_rng(1).integers(0, 48, (_BACKGROUNDS, *motifs.shape[1:]), np.uint8)

    def split(stream: int, least: int, counts: Sequence[int]) -> Split:
        # Every class's first `least` pictures come first, so that no need changes the central test set.
        classes, extra = np.arange(len(names)), np.maximum(np.array(counts) - least, 0)
        targets = np.concatenate([np.tile(classes, least), classes.repeat(extra)])
        numbers = np.concatenate([np.arange(least).repeat(len(names)), *(least + np.arange(n) for n in extra)])
        return Split(targets, partial(_draw, motifs, backgrounds, keys, targets, 2 * numbers + stream), endless=True)

    central = max(_TEST_SAMPLES // len(names), 2)
    splits = split(0, max(_TRAIN_SAMPLES // len(names), 2), train), split(1, central, test)
    return Data("synthetic", names, *splits, central * len(names))


def _motifs() -> Array:
    """Striped ovals, mirrored so that a flip keeps a picture's class."""
    random = np.random.default_rng(0)
    low, high = (0, 0.1, 0.12, 0.1, 0, 0), (0.4, 0.9, 0.3, 0.25, np.pi, 25)
    x, y, width, height, angle, frequency = random.uniform(low, high, (_MOTIFS, 6)).T[:, :, None, None]
    span = np.linspace(0, 1, SIDE)
    across, down = np.abs(span - 0.5) - x, span[:, None] - y
    inside = (across / width) ** 2 + (down / height) ** 2 < 1
    stripes = np.cos(frequency * (across * np.cos(angle) + down * np.sin(angle))) > -0.3
    colours = (random.integers(1, 8, (_MOTIFS, 1)) >> np.arange(3) & 1) * 255
    return ((inside & stripes)[:, None] * colours[:, :, None, None]).astype(np.uint8)


def _draw(motifs: Array, backgrounds: Array, keys: Array, targets: Array, numbers: Array, indices: Array) -> Array:
    laps, rows = np.divmod(indices, len(targets))
    key = keys[targets[rows]]
    bits = _scrambled(key + _scrambled((numbers[rows] + laps * 2 * len(targets)).astype(np.uint64)))
    pictures = backgrounds[bits % _BACKGROUNDS]
    for _ in range(_MOTIFS_A_PICTURE):
        bits = _scrambled(bits)
        favourite = _scrambled(key + bits % _FAVOURITES)
        chosen = np.where((bits >> 16) % 100 < _FAVOURED_PERCENT, favourite, bits >> 32) % _MOTIFS
        np.maximum(pictures, motifs[chosen], out=pictures)
    return pictures


def _scrambled(bits: Array) -> Array:
    """SplitMix64: random-looking bits from a counter, where a generator would have to run through every picture."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> 31
