"""The global random generators on which other people's code draws."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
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
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    new_generator = np.random.default_rng

    def default_rng(seed: Any = None) -> np.random.Generator:
        return new_generator(np.random.randint(2**31, size=4) if seed is None else seed)

    reseed(seed)
    try:
        with patch.object(np.random, "default_rng", default_rng):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


def _has_accelerator(torch: Any) -> bool:
    return bool(torch.cuda.is_available() or torch.backends.mps.is_available())
