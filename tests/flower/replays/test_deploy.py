"""Real deployments, with a process a client."""

import numpy as np
import pytest

import tracekit
from tests.fleets import QUICK, fleet, holdings, participants
from tracekit_flower import deploy, replay
from tracekit_flower.replays.builtin import from_record
from tracekit_flower.replays.preparation import prepare
from tracekit_flower.replays.run import execute
from tracekit_flower.replays.settings import Settings

TRACE = fleet(["north", "south"], ["south", "007"], ["north", "007"])


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_a_deployment_and_a_replay_of_the_same_samples_seeds_and_schedule_end_with_the_same_weights(model):
    """The thesis found an inherent difference between the two. There is none."""
    deployed = execute(prepare(fleet(), Settings(**{**QUICK, "model": model}, rounds=4, fraction=0.7, seed=3)), "grpc")
    replayed = execute(prepare(deployed.trace, Settings(seed=3, workers=1)), "local")
    assert (deployed.trace.run.source, replayed.trace.run.source) == ("deployment", "replay")
    assert deployed.trace.rounds[-1].update_norm > 0
    for name, weights in from_record(deployed.result).items():
        np.testing.assert_allclose(from_record(replayed.result)[name], weights, rtol=0, atol=1e-7)


def test_a_deployment_is_recorded_with_real_times_and_replays_exactly(tmp_path):
    recorded = deploy(TRACE, tmp_path / "trace.h5", runtime="grpc", **QUICK)
    assert tracekit.load(tmp_path / "trace.h5") == recorded
    assert all(0 < entry.seconds < entry.round_trip_seconds for entry in recorded.rounds[1].clients)
    result = replay(recorded, workers=1)
    assert holdings(result) == holdings(recorded) == holdings(TRACE)
    assert participants(result) == participants(recorded) == participants(TRACE)
    assert "timing" in result.run.factors


def test_a_fleet_too_large_for_a_process_a_client_is_refused():
    with pytest.raises(tracekit.TracekitError, match="100"):
        deploy(fleet(), clients=101, **QUICK)
