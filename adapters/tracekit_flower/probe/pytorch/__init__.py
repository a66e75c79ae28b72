"""Inferring a client's values from its PyTorch loop. Nothing here imports torch."""

from .hooks import watching
from .inference import infer
from .loops import Loop

__all__ = ["Loop", "infer", "watching"]
