"""Small fleets, and the settings that replay them in a moment."""

from tracekit import Trace

QUICK = {"model": "mlp", "data": "synthetic", "workers": 1}
CLIENTS = [
    {"id": "north", "batch_size": 8, "epochs": 1, "volume": 60, "label_counts": {"cat": 50, "dog": 10}},
    {"id": "south", "batch_size": 16, "epochs": 3, "volume": 41, "label_counts": {"dog": 1, "eel": 40}},
    {"id": "007", "batch_size": 64, "epochs": 2, "volume": 19, "label_counts": {"cat": 4, "dog": 9, "eel": 6}},
]


def fleet(*rounds, clients=CLIENTS):
    """Each round is a list of ids, or a mapping from id to status."""
    rounds = [picks if isinstance(picks, dict) else dict.fromkeys(picks, "ok") for picks in rounds]
    entries = [[{"id": name, "status": status} for name, status in picks.items()] for picks in rounds]
    return Trace(clients, [{"round": number, "clients": rows} for number, rows in enumerate(entries, 1)])


def holdings(trace):
    return {c.id: (c.batch_size, c.epochs, c.volume, c.label_counts) for c in trace.clients}


def participants(trace, phase="train"):
    return [{c.id: c.status for c in round.clients if c.phase == phase} for round in trace.rounds if round.round]
