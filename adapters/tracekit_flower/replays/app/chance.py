"""The global random generators on which other people's code draws."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import _bootstrap
from typing import Any
from unittest.mock import patch

import numpy as np


def reseed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        # torch.manual_seed formats a stack trace for each kind of accelerator, which costs milliseconds.
        (torch.manual_seed if _has_accelerator(torch) else torch.default_generator.manual_seed)(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python, NumPy (its unseeded new generators too) and torch, and put their states back afterwards."""
    torch = sys.modules.get("torch")
    new_generator, load = np.random.default_rng, vars(_bootstrap)["_find_and_load"]

    def default_rng(seed: Any = None) -> np.random.Generator:
        return new_generator(np.random.randint(2**31, size=4) if seed is None else seed)

    def load_unnoticed(*args: Any) -> Any:
        # Libraries draw numbers as they are first imported, which would make a process's first call unlike its others.
        with _rewound(torch):
            return load(*args)

    with (
        _rewound(torch),
        patch.object(np.random, "default_rng", default_rng),
        patch.object(_bootstrap, "_find_and_load", load_unnoticed),
    ):
        reseed(seed)
        yield


@contextmanager
def _rewound(torch: Any) -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


def _has_accelerator(torch: Any) -> bool:
    return bool(torch.cuda.is_available() or torch.backends.mps.is_available())
