"""How large a trace may be. Readers refuse what is larger before they read it, and writers do not write it."""

from tracekit.format.findings import broken

CLIENTS = 5_000_000
ROUNDS = 1_000_000
CLIENT_ROUNDS = 50_000_000
ENTRIES = 200_000_000
MEMORY_BYTES = 8 << 30
TEXT_BYTES = 4096
OBJECTS = 2000
DEPTH = 24
CHUNK_BYTES = 128 << 20
CHUNKS = 500_000
LATER_FIELDS = 64
JSON_BYTES = 4 << 30
LINE_BYTES = 1 << 30

TABLE_ROWS = {"/clients": CLIENTS, "/rounds": ROUNDS, "/rounds/clients/items": CLIENT_ROUNDS}


def require(place: str, amount: int, limit: int, unit: str) -> None:
    """Refuse an `amount` that is past its `limit`."""
    if amount > limit:
        raise broken("limits", place, f"has {amount:,} {unit}, and the limit is {limit:,}")
