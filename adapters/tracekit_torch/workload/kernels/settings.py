"""How numpy is set while the kernels run."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

_BUFFER_SIZE = 1024
_lock = threading.Lock()
_limit = ExitStack()
_users = 0


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def kernel_settings() -> Iterator[None]:
    """For the calling thread. A run that diverges shows it in its loss, and needs no warning at every step."""
    # With its default buffer, numpy copies the rows of a broadcast that it could work on in place.
    before = np.setbufsize(_BUFFER_SIZE)
    try:
        with _one_thread(), np.errstate(all="ignore"):
            yield
    finally:
        np.setbufsize(before)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Matrix products on one thread, so that results do not depend on the number of cores.

    The limit holds for the whole process, so the last of the threads that are inside this block lifts it.
    """
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_libraries().limit(limits=1))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()
