from collections import Counter

import numpy as np
import pytest

from tests.planning.fleets import counts, data_set, fleet, holding, noted, volumes
from tracekit import Trace, TracekitError, plan, synth
from tracekit.statistics import label_skew

ANIMALS = ["Cat", "dog", "émeu"]
DIGITS = [str(digit) for digit in range(10)]


def mapped(labels, classes, label_map=None):
    return plan(fleet(a=holding(dict.fromkeys(labels, 1))), classes=data_set(classes), label_map=label_map)


def totals(made):
    return sum(map(Counter, counts(made).values()), Counter())


@pytest.mark.parametrize(
    ("labels", "classes", "given", "expected"),
    [
        (["DOG", "cat ", "e\u0301meu"], ANIMALS, None, ["dog", "Cat", "émeu"]),
        (["2.0", "class0", "label_1"], ANIMALS, None, ["émeu", "Cat", "dog"]),
        (["2.0", "10"], ["1", "10", "2"], None, ["2", "10"]),
        (["0", "1"], ["1", "2"], None, ["1", "2"]),
        (["a", "A"], ["A", "a"], None, ["a", "A"]),
        (["10", "9", "z"], ANIMALS, "order", ["dog", "Cat", "émeu"]),
        (["wolf", "lion", "émeu"], ANIMALS, "wolf=Dog, Lion=0", ["dog", "Cat", "émeu"]),
        (["a,b"], ANIMALS, {"a,b": "dog"}, ["dog"]),
    ],
)
def test_labels_map_by_name_else_by_number_and_the_mapping_is_shown(labels, classes, given, expected):
    made = mapped(labels, classes, given)
    assert made.label_map == dict(zip(labels, expected, strict=True))
    assert noted(made, f"{labels[0]} → {expected[0]}")
    assert set(counts(made)["a"]) == set(expected)
    assert set(made.to_trace().clients[0].label_counts) == set(labels)


@pytest.mark.parametrize(
    ("labels", "given", "message"),
    [
        (["cat", "wolf"], None, "by name or by number: wolf.*--label-map"),
        (["1", "2", "3"], None, "by name or by number: 3"),
        (DIGITS, None, "10 labels, but the data set has only 3"),
        (DIGITS, "order", "10 labels, but the data set has only 3"),
        (["1", "1.0"], None, "would all become the class 'dog'"),
        (["wolf", "dog"], "wolf=dog", "would all become the class 'dog'"),
        (["wolf"], "wolf", "takes pairs"),
        (["wolf"], "fox=dog", "the trace has no label 'fox'"),
        (["wolf"], "wolf=fox", "the data set has no class 'fox'"),
        (["wolf"], "wolf=dog,wolf=cat", "two classes"),
    ],
)
def test_labels_that_do_not_map_say_why(labels, given, message):
    with pytest.raises(TracekitError, match=message):
        mapped(labels, ANIMALS, given)


def test_a_class_with_no_samples_is_refused():
    with pytest.raises(TracekitError, match="'y', which has no training samples"):
        plan(fleet(a=holding({"x": 1, "y": 1})), classes=({"x": 5, "y": 0}, {}))


@pytest.mark.parametrize("clients", [7, 20, 500])
@pytest.mark.parametrize("only", ["none", "volume"])
def test_the_pooled_mix_keeps_class_totals_so_a_data_set_that_was_enough_still_is(clients, only):
    for seed in range(4):
        made = plan(synth(clients, samples=5000, seed=seed), only=only, seed=seed, classes=data_set(DIGITS, 500))
        assert totals(made) == dict.fromkeys(DIGITS, 500)
        assert not noted(made, "used again")


def test_the_pooled_mix_does_not_starve_rare_labels():
    rare = [holding({"common": 2, f"rare{k % 50}": 1}, id=str(k)) for k in range(200)]
    assert totals(plan(Trace(rare), only="none")) == {"common": 400} | {f"rare{k}": 4 for k in range(50)}


def test_ties_in_rounding_do_not_favour_one_label():
    even = Trace([holding({"x": 10, "y": 10}, id=str(k)) for k in range(100)])
    assert abs(totals(plan(even, scale=0.05))["x"] - 50) <= 3


def test_own_mixes_round_by_largest_remainder():
    assert counts(plan(fleet(a=holding({"x": 56, "y": 27, "z": 17})), scale=0.1)) == {"a": {"x": 5, "y": 3, "z": 2}}


@pytest.mark.parametrize("origin", ["noised", "partial"])
def test_inexact_counts_give_the_mix_and_the_volume_gives_the_size(origin):
    origins = {"label_counts": origin}
    trace = fleet(a={"volume": 100, "label_counts": {"x": 3, "y": 1}, "origins": origins}, b=holding({"y": 100}))
    assert counts(plan(trace))["a"] == {"x": 75, "y": 25}
    assert counts(plan(trace, only="none", scale=2))["a"] == {"x": 75, "y": 125}
    assert noted(plan(trace), "fitted to the volume")


def test_suppressed_samples_go_to_the_labels_that_are_not_listed():
    hidden = {"volume": 56, "label_counts": {"x": 50}, "min_count": 5, "origins": {"label_counts": "suppressed"}}
    assert counts(plan(fleet(a=hidden, b=holding({"y": 9, "z": 9}))))["a"] == {"x": 50, "y": 3, "z": 3}


def test_a_trace_with_only_distinct_label_numbers_gets_algorithm_1():
    trace = fleet(a={"volume": 100, "distinct_labels": 3}, b={"volume": 10, "distinct_labels": 1})
    made = plan(trace)
    assert [sorted(held.values()) for held in counts(made).values()] == [[33, 33, 34], [10]]
    assert noted(made, "Algorithm 1")
    assert counts(made) == counts(plan(trace)) != counts(plan(trace, seed=5))
    with pytest.raises(TracekitError, match="only numbers of distinct labels"):
        plan(trace, labels="exact")


def test_algorithm_1_tops_up_from_what_nobody_took():
    made = plan(fleet(a={"volume": 25, "distinct_labels": 1}), classes=data_set(ANIMALS, 10))
    assert volumes(made) == {"a": 25}
    assert max(counts(made)["a"].values()) == 10


def test_algorithm_1_loses_most_of_the_skew_and_uses_no_sample_twice():
    trace = synth()
    made = plan(trace, labels="distinct", classes=data_set(DIGITS, 5000))
    assert totals(made) == dict.fromkeys(DIGITS, 5000)
    assert label_skew(made.to_trace()) < label_skew(trace) / 2


def test_each_client_gets_the_best_that_is_known_of_it():
    trace = fleet(a=holding({"x": 30, "y": 10}), b={"volume": 8, "distinct_labels": 1}, c={"volume": 8})
    held = counts(plan(trace))
    assert (held["a"], list(held["b"].values()), held["c"]) == ({"x": 30, "y": 10}, [8], {"x": 6, "y": 2})


def test_recorded_evaluation_data_follows_the_same_factors():
    trace = fleet(
        a=holding({"x": 100}, eval_volume=6, eval_label_counts={"y": 6}),
        b=holding({"y": 100}, eval_volume=2, eval_label_counts={"x": 2}),
    )
    assert counts(plan(trace), split="evaluate") == {"a": {"y": 6}, "b": {"x": 2}}
    assert counts(plan(trace, only="none"), split="evaluate") == {name: {"x": 1, "y": 3} for name in "ab"}
    assert plan(trace).to_trace().clients[0].eval_label_counts == {"y": 6}


def test_clients_otherwise_evaluate_on_their_own_mix_within_the_split():
    trace = fleet(a=holding({"x": 800, "y": 200}), b=holding({"x": 200}))
    assert counts(plan(trace), split="evaluate") == {"a": {"x": 200, "y": 50}, "b": {"x": 50}}
    made = plan(trace, classes=data_set("xy", 1000, 100))
    assert [made.assignment(k, 1).evaluate for k in (0, 1)] in (
        [{"x": (0, 80), "y": (0, 20)}, {"x": (80, 20)}],
        [{"x": (20, 80), "y": (0, 20)}, {"x": (0, 20)}],
    )
    assert made.class_totals() == ({"x": 1000, "y": 200}, {"x": 100, "y": 20})


@pytest.mark.parametrize(("split", "expected"), [({"y": 50}, {"y"}), ({}, set())])
def test_nobody_evaluates_on_a_class_that_the_split_lacks(split, expected):
    trace = fleet(a=holding({"x": 80, "y": 20}), b=holding({"x": 20}))
    held = counts(plan(trace, classes=({"x": 100, "y": 100}, split)), split="evaluate")
    assert set(held["a"]) == set(held["b"]) == expected


def test_many_labels_and_small_clients_stay_sparse():
    made = plan(synth(3000, samples=30_000, classes=1000), only="volume")
    assert made.train.counts.nnz <= 30_000
    assert np.abs(made.train.totals - 30).sum() <= 30_000 / 100
