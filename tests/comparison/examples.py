"""Small traces, as dicts that a test can edit."""

import numpy as np

from tracekit.format.trace import Trace


def curve_trace(values, name="accuracy", first=1, **run):
    rounds = [{"round": first + i, "metrics": {"central": {name: value}}} for i, value in enumerate(values)]
    return Trace([], rounds, run)


def fleet(clients=6, labels=("cat", "dog", "owl"), rounds=5, seed=0, lift=0.0, **run):
    """A recorded run with every kind of field, as the keywords of `Trace`. `lift` is added to its accuracy."""
    rng = np.random.default_rng(seed)
    members = []
    for i in range(clients):
        counts = rng.multinomial(rng.integers(50, 3000), rng.dirichlet([min(0.5, 10 / len(labels))] * len(labels)))
        members.append(
            {
                "id": f"site-{i}",
                "batch_size": int(rng.choice([16, 32, 64, 128])),
                "epochs": int(rng.choice([1, 3, 5, 7])),
                "volume": int(counts.sum()),
                "label_counts": {labels[label]: int(counts[label]) for label in np.flatnonzero(counts)},
                "origins": {"volume": "inferred", "label_counts": "inferred"},
            }
        )
    history, now = [{"round": 0, "metrics": {"central": {"accuracy": 0.1, "loss": 2.3}}}], 0.0
    for number in range(1, rounds + 1):
        rows = []
        for i in sorted(rng.choice(clients, min(max(clients // 2, 2), clients, 200), replace=False)):
            seconds = members[i]["volume"] * members[i]["epochs"] / 5000 * rng.lognormal(0, 0.2)
            row = {"id": members[i]["id"], "seconds": seconds, "round_trip_seconds": seconds + 0.1, "bytes_down": 5000}
            done = {
                "weight": members[i]["volume"],
                "update_norm": 1.0,
                "bytes_up": 5000,
                "metrics": {"loss": 1 / number},
            }
            failed = number > 1 and rng.random() < 0.08
            rows.append(row | ({"status": str(rng.choice(["error", "timeout", "lost"]))} if failed else done))
        accuracy = 0.8 - 0.7 * np.exp(-4 * number / rounds) + lift + rng.normal(0, 0.01)
        length = max(row["round_trip_seconds"] for row in rows)
        history.append(
            {
                "round": number,
                "start": now,
                "seconds": length,
                "update_norm": 0.8,
                "metrics": {"central": {"accuracy": float(accuracy), "loss": float(2.5 * (1 - accuracy))}},
                "clients": rows,
            }
        )
        now += length
    about = {"source": "deployment", "finished": True, "workload": "mlp", "dataset": "pets", "seed": seed}
    return {"clients": members, "rounds": history, "run": about | run}
