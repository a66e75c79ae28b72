"""A short name for a trace's content."""

import hashlib
from typing import Any

import numpy as np

from tracekit.format.packing import pack
from tracekit.format.trace import Trace


def fingerprint(trace: Trace) -> str:
    """16 hex digits that are the same for equal traces, however each was stored."""
    digest = hashlib.sha256(trace.format_version.encode())
    _feed(digest, "", pack(trace, sort=True))
    return digest.hexdigest()[:16]


def _feed(digest: Any, path: str, node: Any) -> None:
    if isinstance(node, dict):
        for name in sorted(node):
            _feed(digest, f"{path}/{name}", node[name])
        return
    if node.dtype.kind == "f":
        node = np.where(np.isnan(node), np.nan, node)  # NaN has many bit patterns.
    node = np.ascontiguousarray(node, node.dtype.newbyteorder("<"))
    digest.update(f"\0{path} {node.dtype.str} {len(node)}\0".encode())
    digest.update(node)
