"""`start_server`, `start_client` and `start_simulation`, run for real."""

import subprocess
import sys

import numpy as np
import pytest

from tests.flower.recorder import fleet
from tests.flower.recorder.test_app_styles import legacy_client, with_server_fn
from tracekit import load


@pytest.mark.parametrize(
    ("entry", "source", "failures"),
    [("grpc", "deployment", {"1": "timeout", "2": "lost"}), ("simulation", "simulation", {"1": "ok", "2": "error"})],
)
def test_the_deprecated_entry_points_are_recorded(entry, source, failures, environment, tmp_path):
    command = [sys.executable, "-m", "tests.flower.recorder.baselines", entry, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr

    trace, unrecorded = load(tmp_path / "trace.h5"), []
    fleet.assert_true_clients(trace)
    assert (trace.run.source, trace.run.finished, trace.run.strategy) == (source, True, "OneOrder")
    assert fleet.statuses(trace) == {
        1: dict.fromkeys("012", "ok"),
        2: dict.fromkeys("012", "ok"),
        3: {"0": "ok", **failures},
    }
    assert list(trace.curves["central.mean"].rounds) == [0, 1, 2, 3]
    assert [(entry.weight, entry.metrics) for entry in trace.rounds[1].clients[:2]] == [
        (8, {"loss": 0}),
        (16, {"loss": 0.25}),
    ]
    assert trace.rounds[1].nodes_online == 3 and trace.rounds[1].update_norm > 0
    fleet.run(with_server_fn(unrecorded), legacy_client())
    assert np.load(tmp_path / "model.npy").tobytes() == unrecorded[0][0].tobytes()
