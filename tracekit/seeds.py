"""Seeds that depend on names and not on the order in which work is done."""

import hashlib
import json


def derive_seed(seed: int, *parts: str | int) -> int:
    """A 63-bit seed for one purpose, such as `derive_seed(seed, "train", client_id, round)`."""
    digest = hashlib.blake2b(json.dumps([seed, *parts]).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
