"""Decoded data sets on disk, since every worker and every message to a SuperNode loads the data again."""

import hashlib
import io
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from tracekit.errors import TracekitError
from tracekit.files import write_atomically
from tracekit_torch.workload.data.npz import read_npz
from tracekit_torch.workload.data.splits import Source


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tracekit"


def cached(name: str, version: str, decode: Callable[[], Source]) -> Source:
    """What `decode` gives, from the cache if it has this `version` of `name`. Only the latest version is kept."""
    stem, tag = (hashlib.blake2b(os.fsencode(text), digest_size=8).hexdigest() for text in (name, version))
    path = cache_folder() / "decoded" / f"{stem}-{tag}.npz"
    with suppress(TracekitError):
        return read_npz(path)
    source = decode()
    content = io.BytesIO()
    np.savez(content, **source._asdict())
    with suppress(OSError):  # Without a cache that can be written, loading is only slower.
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # These are copies of what may be private pictures.
        for stale in path.parent.glob(f"{stem}-*.npz"):
            stale.unlink()
        write_atomically(path, content.getbuffer())
    return source
