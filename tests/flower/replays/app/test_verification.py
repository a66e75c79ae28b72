"""Apps whose training is not the plan's, whatever they say of it."""

import pytest

from tests.flower.replays.app import test_assignment as assigned
from tests.flower.replays.app.building import CLIENTS, LOOPS, build, edited, replay_app
from tracekit import Trace, save
from tracekit.errors import ReplayError

NUMPY_CLIENT = """
import numpy as np
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.train()
def train(message, context):
    y = np.load("data/points.npz")["y"][:400]
    metrics = MetricRecord({"num-examples": len(y)})
    return Message(RecordDict({"arrays": message.content["arrays"], "metrics": metrics}), reply_to=message)
"""
OWN_LOOP = """
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    for number in range(1, context.run_config["num-server-rounds"] + 1):
        content = RecordDict({"arrays": ArrayRecord([np.zeros(3)]), "config": ConfigRecord({"server-round": number})})
        grid.send_and_receive([Message(content, node, "train") for node in grid.get_node_ids()])
"""
SKLEARN_STEP = (
    "model.partial_fit(x[start : start + work.batch_size, 1:], y[start : start + work.batch_size], [0, 1, 2])"
)


def trace_of(**values):
    return Trace([{"id": "0", **values}], [{"round": 1, "clients": [{"id": "0", "seconds": 2}]}])


def build_numpy(tmp_path, client=NUMPY_CLIENT):
    return build(tmp_path / "app", loops="", data="", client=client, server=OWN_LOOP)


def test_data_that_cannot_be_steered_stops_the_command_with_advice(tmp_path, cli):
    save(trace_of(label_counts={"0": 100}), tmp_path / "trace.h5")

    outcome = cli("replay", tmp_path / "trace.h5", "--app", build_numpy(tmp_path), "-o", tmp_path / "out.h5")

    said = " ".join(outcome.err.split())
    assert outcome.code == 1
    assert "client 0 reported 400 samples, and the plan has 100" in said
    assert "assignment(context, labels=y)" in said
    assert "--except volume,labels" in said


def test_it_stops_too_when_the_app_gives_no_count(tmp_path):
    build_numpy(tmp_path, edited(NUMPY_CLIENT, '"num-examples": len(y)', '"loss": 1.0'))

    with pytest.raises(ReplayError, match=r"(?s)volume did not take effect.*did not say how many.*cannot be steered"):
        replay_app(tmp_path, trace_of(volume=100))


def test_the_planned_count_lets_such_an_app_go_on_but_shows_nothing_of_its_labels(tmp_path):
    build_numpy(tmp_path)

    own, _ = replay_app(tmp_path, trace_of(volume=400))

    assert (own.run.factors, own.run.unverified_factors) == (["participation"], ["volume", "timing"])
    with pytest.raises(ReplayError, match="factor labels did not take effect"):
        replay_app(tmp_path, trace_of(label_counts={"0": 400}), name="labels")


def test_factors_that_need_no_data_still_run_and_a_scale_does_not(tmp_path):
    build_numpy(tmp_path)

    result, _ = replay_app(tmp_path, trace_of(volume=100), only="participation")

    assert (result.run.factors, result.run.finished) == (["participation"], True)
    with pytest.raises(ReplayError, match="reported 400 samples, and the plan has 50"):
        replay_app(tmp_path, trace_of(volume=100), name="half", only="participation", scale=0.5)


@pytest.mark.slow
def test_an_app_that_ignores_its_indices_and_declares_nothing_is_caught_by_its_count(tmp_path):
    client = edited(assigned.CLIENT, "declare(batch_size=work.batch_size, epochs=work.epochs, labels=y)", "")
    client = edited(client, "model.partial_fit(", "model.coef_, _ = np.ones((3, 4)), (")
    assigned.build_sklearn(tmp_path, data=assigned.DATA.replace("[work.indices]", ""), client=client)

    with pytest.raises(ReplayError, match="reported 675 samples, and the plan has 60"):
        replay_app(tmp_path, Trace(CLIENTS[:1]), rounds=1)


def build_declaring(tmp_path, size):
    """It declares the plan's values, and steps a torch optimizer once for every `size` samples."""
    client = edited(assigned.CLIENT, "len(y), work.batch_size)", f"len(y), {size})")
    client = edited(client, SKLEARN_STEP, "optimizer.step()")
    client = edited(client, "model = SGDClassifier()", "import torch\n    optimizer = torch.optim.SGD([torch.ones(1)])")
    assigned.build_sklearn(tmp_path, client=edited(client, "model.coef_", "np.zeros((3, 4))"))


def test_declared_values_that_the_optimizers_steps_belie_stop_the_replay(tmp_path):
    build_declaring(tmp_path, "len(y)")

    with pytest.raises(ReplayError, match=r"(?s)took 3 optimizer steps, .* would take 30.*accumulation"):
        replay_app(tmp_path, trace_of(batch_size=8, epochs=3, label_counts={"0": 80}))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "verified"), [("work.batch_size", True), ("2", False)])
def test_declared_values_are_verified_only_with_no_more_steps_than_batches(tmp_path, size, verified):
    build_declaring(tmp_path, size)

    result, _ = replay_app(tmp_path, trace_of(batch_size=8, epochs=3, label_counts={"0": 80}))

    assert ("batch-size" in result.run.factors, "timing" in result.run.factors) == (verified, verified)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "verified"),
    [("len(sizes) <= 3 and optimizer.step()", False), ("optimizer.step(), optimizer.step()", True)],
)
def test_batches_that_are_loaded_count_only_if_they_are_trained_on(tmp_path, step, verified):
    build(tmp_path / "app", loops=edited(LOOPS, "optimizer.step()", step))

    result, _ = replay_app(tmp_path, trace_of(batch_size=8, epochs=1, label_counts={"0": 40, "1": 40}))

    assert ("volume" in result.run.factors) == verified
