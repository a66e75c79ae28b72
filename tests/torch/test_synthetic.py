import tracemalloc

import numpy as np
import pytest

from tracekit_torch import MODELS, Job, Setup, evaluate, initial_weights, load_data, train


def of_class(split, number):
    return split.take(np.flatnonzero(split.targets == number))


def test_a_classs_pictures_do_not_depend_on_what_else_is_asked_for():
    few = load_data(Setup("synthetic", "mlp", synthetic=(("cat", 5, 1), ("dog", 5, 1))))
    many = load_data(Setup("synthetic", "mlp", synthetic=(("dog", 40_000, 3_000), ("ant", 1, 1), ("cat", 0, 0))))
    assert many.classes == ("dog", "ant", "cat")
    for small, large, needed in ((few.train, many.train, 40_000), (few.test, many.test, 3_000)):
        dogs, more_dogs = of_class(small, 1), of_class(large, 0)
        assert len(more_dogs) == needed
        assert (dogs == more_dogs[: len(dogs)]).all()


def test_the_central_test_set_is_balanced_whatever_clients_need():
    setups = [Setup("synthetic", "mlp", synthetic=(("a", 0, need), ("b", 0, 0))) for need in (0, 9_000)]
    first, second = (evaluate(setup, initial_weights(setup, 0)) for setup in setups)
    assert first[:2] == second[:2]
    assert second.class_counts.tolist() == [1000, 1000]


def test_test_pictures_are_not_training_pictures():
    data = load_data(Setup("synthetic", "mlp"))
    pictures = np.concatenate([data.train.take(np.arange(2000)), data.test.take(np.arange(2000))])
    assert len({picture.tobytes() for picture in pictures}) > 0.995 * len(pictures)


@pytest.mark.parametrize("classes", [1, 1000])
@pytest.mark.parametrize("model", MODELS)
def test_any_number_of_classes_trains(model, classes):
    setup = Setup("synthetic", model, synthetic=tuple((f"c{number}", 1, 1) for number in range(classes)))
    (outcome,) = train(setup, [Job(initial_weights(setup, 0), np.arange(8), 4, 1, 0)])
    assert outcome.loss == pytest.approx(np.log(classes), abs=0.3)


def test_a_third_of_a_million_pictures_take_little_memory():
    tracemalloc.start()
    try:
        data = load_data(Setup("synthetic", "cnn", synthetic=tuple((f"c{n}", 34_000, 0) for n in range(10))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(data.train_targets) == 340_000
    assert peak < 50e6


def federated_accuracy(setup, clients):
    weights = initial_weights(setup, 0)
    for number in range(15):
        outcomes = train(setup, [Job(weights, indices, 32, 4, number) for indices in clients])
        weights = {name: np.mean([outcome.weights[name] for outcome in outcomes], axis=0) for name in weights}
    return evaluate(setup, weights).accuracy


def test_the_mlp_learns_in_fifteen_rounds_and_label_skew_holds_it_back():
    setup = Setup("synthetic", "mlp")
    mixed = np.arange(2500)
    by_class = np.argsort(load_data(setup).train_targets[mixed], kind="stable")
    even, skewed = (federated_accuracy(setup, np.split(indices, 5)) for indices in (mixed, by_class))
    assert 0.5 < even < 0.95
    assert 0.2 < skewed < even - 0.04


def test_the_cnn_learns_in_fifteen_rounds():
    assert federated_accuracy(Setup("synthetic", "cnn"), [np.arange(400)]) > 0.25
