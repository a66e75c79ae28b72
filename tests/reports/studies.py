"""A study's folder with made-up curves."""

import json

from tests.comparison.examples import fleet
from tracekit import Trace, save


def write_study(folder, arms, *, runs=2, rounds=4, clients=4, labels=("cat", "dog"), **fields):
    """`arms` maps each arm's title to its panel and to how far its accuracy lies above the first arm's."""
    entries = {}
    for position, (title, (panel, lift)) in enumerate(arms.items()):
        paths = [f"runs/{position}-{run}.h5" for run in range(runs)]
        for run, path in enumerate(paths):
            save(Trace(**fleet(clients, labels, rounds, seed=100 * run + position, lift=lift)), folder / path)
        entries[f"arm-{position}" if position else "reference"] = {
            "title": title,
            "panel": panel,
            "runs": paths,
            "mse_of_means": lift**2,
            "mse_by_run": None,
            "mean_gap": lift,
            "best": {"central.accuracy": {"mean": 0.79 + lift, "std": 0.0125}},
        }
    lifts = [lift for _, lift in arms.values()]
    study = {
        "metric": "central.accuracy",
        "ranking": ["labels", "epochs"],
        "effects": {
            "epochs": {"mean": 1e-5, "low": -2e-5, "high": 4e-5, "pairs": 3, "within_noise": True},
            "labels": {"mean": 0.002, "low": 0.0012, "high": 0.0028, "pairs": 3, "within_noise": False},
        },
        "reference": {"kind": "trace", "reason": None},
        "arms": entries,
        "mse_matrix": {"arms": list(entries), "values": [[(a - b) ** 2 for a in lifts] for b in lifts]},
        "traces": entries["reference"]["runs"],
        "conclusions": ["Record the label counts."],
        "vary": None,
    }
    (folder / "study.json").write_text(json.dumps(study | fields))
    return folder
