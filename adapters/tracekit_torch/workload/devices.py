"""Which device trains."""

import ctypes
import re
import sys

from tracekit.errors import TracekitError


def default_device() -> str:
    """`cuda` when PyTorch can use a GPU, else `cpu`."""
    return "cuda" if _gpus() else "cpu"


def check_device(device: str) -> None:
    """Refuse a device that is unknown, or that this machine lacks."""
    if device == "cpu":
        return
    named = re.fullmatch(r"cuda(?::([0-9]+))?", device)
    if not named:
        raise TracekitError(f"There is no device {device!r}. Use --device cpu, cuda or cuda:N.")
    if int(named[1] or 0) >= _gpus():
        raise TracekitError(f"Cannot use --device {device}: PyTorch finds {_gpus()} CUDA GPUs here. Use --device cpu.")


def _gpus() -> int:
    # Looking for the driver first spares a machine without one the seconds that importing torch takes.
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
