"""Inferring a client's values from its PyTorch loop. Nothing here imports torch."""

from tracekit_flower.recorder.client.pytorch.hooks import watching
from tracekit_flower.recorder.client.pytorch.inference import infer
from tracekit_flower.recorder.client.pytorch.loops import Loop

__all__ = ["Loop", "infer", "watching"]
