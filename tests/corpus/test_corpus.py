"""Each app is recorded by the real command and replayed into itself. Its own log is the judge."""

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from tracekit import load
from tracekit_flower import replay

CORPUS = Path(__file__).parent
APPS = sorted(path.parent.name for path in CORPUS.glob("*/pyproject.toml"))
FIELDS = ("samples", "labels", "batch_size", "epochs", "steps", "lr")
# What an app decides at random, or by the very samples that it has.
LEFT_TO_CHANCE = {
    "fedprox_stragglers": {"epochs", "steps"},
    "opacus_private": {"samples", "labels", "batch_size"},
    "moon_steps": {"labels"},
    "keras_digits": {"labels"},
    "numpy_softmax": {"labels"},  # Its recording has none.
    "sklearn_logreg": {"epochs"},
}


def record(name, folder):
    app = shutil.copytree(CORPUS / name, folder / "app")
    command = [sys.executable, "-m", "tracekit", "record", ".", "-o", folder / "trace.h5", "--labels", "exact"]
    command += ["--federation-config", "num-supernodes=4"]
    done = subprocess.run(command, cwd=app, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    (app / "log.jsonl").rename(folder / "recorded.jsonl")


def turns(log, fields):
    """By phase and partition, these fields of each turn."""
    found = defaultdict(list)
    for line in map(json.loads, log.read_text().splitlines()):
        found[line["phase"], line["partition"]].append({name: line[name] for name in fields})
    return dict(found)


@pytest.mark.slow
@pytest.mark.parametrize("name", APPS)
def test_an_app_replays_its_own_recording(name, tmp_path):
    record(name, tmp_path)

    replay(load(tmp_path / "trace.h5"), tmp_path / "replay.h5", app=tmp_path / "app")

    fields = [field for field in FIELDS if field not in LEFT_TO_CHANCE.get(name, ())]
    recorded = turns(tmp_path / "recorded.jsonl", fields)
    assert len(recorded) == 8
    assert turns(tmp_path / "replay-files" / "log.jsonl", fields) == recorded
