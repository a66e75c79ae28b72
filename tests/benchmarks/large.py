"""A large trace that looks recorded, built as columns in a second or two."""

import numpy as np

from tracekit.format.columns import Choice, Lists, Maps, Numbers, Text
from tracekit.format.encoding import complete, encode, offsets_of, shape_of
from tracekit.format.trace import Trace
from tracekit.schema import Client, ClientRound, Round, Run


def large_trace(clients=100_000, rounds=1000, per_round=1000, labels=1000, seed=0):
    """`rounds * per_round` client-rounds. A client has up to 19 of the labels, and 2% of its turns fail."""
    random, ids = np.random.default_rng(seed), [f"client-{number}" for number in range(clients)]
    fleet = _fleet(random, ids, labels)
    turns = _turns(random, ids, fleet.numbers("volume").values, rounds, min(per_round, clients))
    accuracy = 0.9 - 0.8 * np.exp(-np.arange(rounds) * 5 / rounds) + random.normal(0, 0.005, rounds)
    metrics = [{"central": {"accuracy": value, "loss": 2.3 * (1 - value)}} for value in accuracy.tolist()]
    seconds = random.uniform(20, 40, rounds)
    history = {
        "round": Numbers(np.arange(1, rounds + 1)),
        "start": Numbers(offsets_of(np.ceil(seconds))[:-1].astype(float)),
        "seconds": Numbers(seconds),
        "nodes_online": Numbers(np.full(rounds, clients)),
        "metrics": encode(shape_of(Round).members["metrics"], metrics),
        "clients": Lists(np.arange(rounds + 1) * min(per_round, clients), turns),
    }
    return Trace(fleet, complete(shape_of(Round), rounds, history), Run(source="synthetic", finished=True, seed=seed))


def _distinct(random, sizes, population):
    """For each size, that many different numbers below `population`, one draw after the other."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    gaps = offsets_of(random.integers(1, population // sizes[owners], endpoint=True))
    starts = random.integers(population, size=len(sizes)) - gaps[offsets_of(sizes)[:-1]]
    return ((starts[owners] + gaps[1:]) % population).astype(np.int32)


def _fleet(random, ids, labels):
    held = random.integers(1, min(labels, 19), len(ids), endpoint=True)
    offsets = offsets_of(held)
    counts = random.geometric(0.05, offsets[-1])
    keys = Text(_distinct(random, held, labels), [str(label) for label in range(labels)])
    columns = {
        "id": Text.of(ids),
        "batch_size": Numbers(random.choice([8, 16, 32, 64, 128], len(ids))),
        "epochs": Numbers(random.integers(1, 8, len(ids))),
        "volume": Numbers(np.diff(offsets_of(counts)[offsets])),
        "label_counts": Maps(offsets, keys, Numbers(counts)),
    }
    return complete(shape_of(Client), len(ids), columns)


def _turns(random, ids, volumes, rounds, per_round):
    picked = _distinct(random, np.full(rounds, per_round), len(ids))
    status = random.choice(4, len(picked), p=[0.98, 0.01, 0.005, 0.005]).astype(np.int32)
    ok, seconds = status == 0, random.lognormal(1, 0.5, len(picked))
    values = shape_of(ClientRound).members["metrics"].members["values"]
    losses = complete(values, int(ok.sum()), {"number": Numbers(random.uniform(0.2, 2.3, ok.sum()))})
    columns = {
        "id": Text(picked, ids),
        "status": Text(status, ["ok", "error", "timeout", "lost"]),
        "seconds": Numbers(seconds, known=ok),
        "round_trip_seconds": Numbers(seconds + random.uniform(0.1, 1, len(picked))),
        "bytes_down": Numbers(np.full(len(picked), 248_024)),
        "bytes_up": Numbers(np.full(len(picked), 248_096), known=ok),
        "steps": Numbers(volumes[picked] // 8 + 1, known=ok),
        "update_norm": Numbers(random.lognormal(0, 0.3, len(picked)), known=ok),
        "weight": Numbers(volumes[picked].astype(float), known=ok),
        "metrics": Maps(
            offsets_of(ok), Text(np.zeros(len(losses), np.int32), ["loss"]), Choice(len(losses), losses.columns)
        ),
    }
    return complete(shape_of(ClientRound), len(picked), columns)
