"""Planning a large fleet: `python -m tests.benchmarks.planning`."""

import time

import numpy as np

from tracekit import Trace, plan, synth
from tracekit.format.columns import Lists, Numbers, Text
from tracekit.format.encoding import complete, shape_of
from tracekit.schema import ClientRound, Round

TARGET_SECONDS = 5
ROUNDS = 100
CASES = {
    "every factor": {},
    "blind": {"only": "none"},
    "labels alone": {"only": "labels"},
    "Algorithm 1": {"labels": "distinct"},
}


def recorded(clients, labels):
    """A fleet of 100 samples a client, of which a tenth trains in each round."""
    fleet, generator, size = synth(clients, 0.02, 100 * clients, labels), np.random.default_rng(0), clients // 10
    picks = np.concatenate([generator.choice(clients, size, replace=False) for _ in range(ROUNDS)])
    turns = {"id": Text(picks.astype(np.int32), fleet.ids), "seconds": Numbers(generator.exponential(size=len(picks)))}
    rounds = {
        "round": Numbers(np.arange(1, ROUNDS + 1)),
        "clients": Lists(np.arange(ROUNDS + 1) * size, complete(shape_of(ClientRound), len(picks), turns)),
    }
    return Trace(fleet.client_table, complete(shape_of(Round), ROUNDS, rounds))


def seconds(trace, **options):
    start = time.process_time()
    plan(trace, **options)
    return time.process_time() - start


def main():
    print(f"{'CPU seconds':<30}{'10,000':>9}{'100,000':>9}{'ratio':>7}{f'of {TARGET_SECONDS} s':>8}")
    for labels in (10, 1000):
        traces = [recorded(clients, labels) for clients in (10_000, 100_000)]
        for name, options in CASES.items():
            small, large = (seconds(trace, **options) for trace in traces)
            title = f"{name}, {labels:,} labels"
            print(f"{title:<30}{small:9.2f}{large:9.2f}{large / small:7.1f}{large / TARGET_SECONDS:8.0%}", flush=True)


if __name__ == "__main__":
    main()
