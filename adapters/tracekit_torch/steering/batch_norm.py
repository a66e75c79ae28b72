"""Noticing batch normalization, which cannot train on a batch of one sample."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

from tracekit.patches import patched


def noting_batch_norm(note: Callable[[], None]) -> AbstractContextManager[None]:
    """Inside the block, call `note` whenever such a layer is made."""
    initialize = _BatchNorm.__init__

    @wraps(initialize)
    def noted(*args: Any, **kwargs: Any) -> None:
        note()
        initialize(*args, **kwargs)

    return patched(_BatchNorm, "__init__", noted)
