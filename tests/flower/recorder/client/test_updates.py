import math
import tracemalloc

import numpy as np
import pytest
from flwr.app import Array
from flwr.clientapp import ClientApp

from tests.flower.recorder.client.nodes import Node, answer
from tracekit_flower.recorder.client import record_client
from tracekit_flower.recorder.updates import update_norm


def model(**arrays):
    return {name: Array(np.asarray(array)).data for name, array in arrays.items()}


def norm(before, after):
    return update_norm({"sent": before}, {"returned": after})


def test_the_norm_spans_all_floating_point_arrays_and_skips_counters():
    grid = np.arange(6.0).reshape(2, 3)
    before = model(weight=grid, bias=np.float32(1), batches=np.float64(0))
    after = model(bias=np.float32(2), weight=np.asfortranarray(grid + 2), batches=np.int64(500))
    assert norm(before, after) == 5.0


def test_half_precision_does_not_overflow():
    assert norm(model(w=np.full(4, -60000, np.float16)), model(w=np.full(4, 60000, np.float16))) == 240000


def test_a_diverged_model_has_a_norm_of_nan():
    assert math.isnan(norm(model(w=[np.inf]), model(w=[np.inf])))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (model(w=[1.0]), model(v=[1.0])),
        (model(w=[1.0]), model(w=[1.0, 2.0])),
        (model(w=[1.0], v=[1.0]), model(w=[2.0])),
        (model(trees=np.zeros(4, np.uint8)), model(trees=np.ones(4, np.uint8))),
        ({"0": b'{"learner": 1}'}, {"0": b'{"learner": 2}'}),
        ({}, model(w=[1.0])),
    ],
    ids=["names", "shapes", "fewer arrays", "trees as bytes", "trees as text", "nothing sent"],
)
def test_models_that_do_not_correspond_have_no_norm(before, after):
    assert norm(before, after) is None


def layers(scale, seed):
    chance = np.random.default_rng(seed)
    return {name: scale * chance.normal(size=400) / 40 for name in "abcd"}


SENT, STEP = layers(6, 0), layers(0.015, 1)
TRAINED = {name: SENT[name] + STEP[name] for name in SENT}


def length(arrays):
    return np.linalg.norm(list(arrays.values()))


@pytest.mark.parametrize(
    "returned",
    [
        STEP,
        {name: -array for name, array in STEP.items()},
        layers(1.5, 1),
        layers(15, 1),
        TRAINED | {"a": TRAINED["b"], "b": TRAINED["a"]},
        TRAINED | {"a": STEP["a"]},
        TRAINED | {"a": np.zeros(400)},
        {name: array * (np.arange(400) % 5 > 0) for name, array in TRAINED.items()},
    ],
    ids=["difference", "negated", "gradient", "large gradient", "reordered", "one difference", "blank", "masked"],
)
def test_what_is_not_the_trained_model_has_no_norm(returned):
    assert norm(model(**SENT), model(**returned)) is None


@pytest.mark.parametrize("size", [0, 0.015, 1, 6, 20, 690])
def test_a_model_keeps_its_norm_however_far_it_has_moved(size):
    step = layers(size, 1)
    assert norm(model(**SENT), model(**{name: SENT[name] + step[name] for name in SENT})) == pytest.approx(length(step))


def test_a_model_keeps_its_norm_when_its_running_variances_fall():
    before, after = SENT | {"variance": np.ones(64)}, TRAINED | {"variance": np.full(64, 0.01)}
    assert norm(model(**before), model(**after)) == pytest.approx(math.hypot(length(STEP), 8 * 0.99))


@pytest.mark.parametrize("factor", [-114, -1, 3])
def test_a_model_that_was_scaled_keeps_its_norm(factor):
    scaled = {name: factor * array for name, array in SENT.items()}
    assert norm(model(**SENT), model(**scaled)) == pytest.approx(abs(factor - 1) * length(SENT))


def test_from_a_model_of_zeros_a_difference_has_its_own_norm_and_a_named_gradient_has_none():
    zeros = model(**layers(0, 0))
    assert norm(zeros, model(**STEP)) == pytest.approx(length(STEP))
    assert update_norm({"arrays": zeros}, {"gradients": model(**STEP)}) is None


def test_the_model_is_the_record_named_arrays_where_there_are_several():
    sent = {"control": model(w=[9.0]), "arrays": model(w=[1.0])}
    assert update_norm(sent, {"control": model(w=[0.0]), "arrays": model(w=[3.0])}) == 2


def test_a_large_model_is_not_copied():
    before, after = model(w=np.zeros(4_000_000, np.float32)), model(w=np.ones(4_000_000, np.float32))
    tracemalloc.start()
    result, (_, peak) = norm(before, after), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result == 2000 and peak < len(before["w"]) / 8


def test_an_app_may_consume_the_arrays_that_it_was_sent():
    app = ClientApp()

    @app.train()
    def train(message, context):
        message.content["arrays"].to_numpy_ndarrays(keep_input=False)
        return answer(message)

    assert Node(record_client(app)).report()["update_norm"] == 2
