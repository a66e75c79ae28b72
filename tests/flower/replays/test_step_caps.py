"""The built-in workload, for a trace whose clients took a number of steps."""

import pytest

from tests.fleets import QUICK
from tests.planning.test_steps import CAPPED
from tracekit.errors import ReplayError
from tracekit_flower import replay
from tracekit_flower.replays import builtin
from tracekit_torch.workload import gpu
from tracekit_torch.workload.jobs import Sgd

SETTINGS = {**QUICK, "rounds": 3}


@pytest.fixture(params=["kernels", "batched"], autouse=True)
def _trainer(request, monkeypatch):
    if request.param == "batched":
        monkeypatch.setattr(builtin, "train", gpu.train_together)


def test_it_takes_the_recorded_steps_and_weighs_clients_by_their_volumes():
    result = replay(CAPPED, **SETTINGS)

    assert [[turn.steps for turn in round.clients] for round in result.rounds[1:]] == [[4, 2], [6, 2], [11, 2]]
    assert {turn.weight for round in result.rounds for turn in round.clients} == {80, 22}
    assert result.run.factors == ["batch-size", "epochs", "volume", "participation", "timing"]


def test_a_trainer_that_takes_other_steps_stops_the_replay(monkeypatch):
    monkeypatch.setattr(Sgd, "step", lambda sgd, gradient: None)

    with pytest.raises(ReplayError, match=r"epochs did not take effect.*took 0 optimizer steps, and the plan has 4"):
        replay(CAPPED, **SETTINGS)
