"""The data sets that torchvision knows by name."""

import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from http.client import HTTPException

import numpy as np

from tracekit.errors import TracekitError
from tracekit_torch.workload.data.cache import cache_folder, cached
from tracekit_torch.workload.data.splits import Source

_DATA_SETS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion-mnist": "FashionMNIST", "mnist": "MNIST"}
_PATIENCE_SECONDS = 10


def download(name: str) -> Source:
    return cached(name, "", lambda: _fetch(name))


def _fetch(name: str) -> Source:
    from torchvision import datasets

    folder = cache_folder() / "downloads"
    logging.getLogger("tracekit").info("Fetching %s into %s. This happens once.", name, folder)
    try:
        with _socket_timeout(), redirect_stdout(sys.stderr):
            train, test = (getattr(datasets, _DATA_SETS[name])(folder, part, download=True) for part in (True, False))
    except (OSError, RuntimeError, HTTPException) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise TracekitError(
            f"Cannot download {name}: {cause}. Pass --data PATH for a copy on disk (./{name} for a folder of that "
            "name), or --data synthetic, which needs no network."
        ) from error
    # CIFAR's class names are in alphabetical order, which is also how string labels are numbered.
    labels = [np.array(part.classes)[part.targets] if "cifar" in name else part.targets for part in (train, test)]
    return Source(*map(np.asarray, (train.data, labels[0], test.data, labels[1])))


@contextmanager
def _socket_timeout() -> Iterator[None]:
    """torchvision sets none, and would wait for minutes behind a firewall that drops packets."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_PATIENCE_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)
