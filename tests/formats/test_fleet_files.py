"""Other projects' JSON, and several files at once."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from tracekit import TracekitError
from tracekit_formats import import_trace

PFLLIB = "Size of samples for labels in clients"
THESIS = {"0": {"cid": 0, "idxs": [0, 1, 3], "batch_size": 16, "local_epoch": 7, "data_volume": 3, "data_labels": 2}}


@pytest.fixture
def read(tmp_path):
    def run(content, **options):
        (tmp_path / "file.json").write_text(json.dumps(content))
        return import_trace(tmp_path / "file.json", **options)

    return run


def leaf(*targets):
    return {"users": ["u"], "num_samples": [len(targets)], "user_data": {"u": {"x": [], "y": list(targets)}}}


def test_leaf_labels_written_as_floats_are_classes(read):
    assert read(leaf(1.0, 1, 3.0)).clients[0].label_counts == {"1": 2, "3": 1}


def test_leaf_regression_targets_give_only_a_volume(read):
    (client,) = read(leaf(1.0, 0.25)).clients
    assert (client.volume, client.label_counts) == (2, None)


def test_leaf_prices_are_not_classes(read):
    assert read(leaf(250_000, 310_000)).clients[0].label_counts is None
    assert read(leaf(250, 310), keep_columns=["y"]).clients[0].label_counts == {"250": 1, "310": 1}


@pytest.mark.parametrize(("one", "other"), [("0", "1"), ("cat", "dog")])
def test_counts_by_client_and_label(read, one, other):
    trace = read({"client1": {one: 40, other: 5.0}, "users": {other: 30}, "idle": {}})
    assert [client.label_counts for client in trace.clients] == [{one: 40, other: 5}, {other: 30}, {}]


def test_a_total_among_counts_by_client_is_no_label(read):
    trace = read({"a": {"cat": 4, "dog": 5, "total": 9}, "b": {"cat": 1, "total": 1}})
    assert [client.label_counts for client in trace.clients] == [{"cat": 4, "dog": 5}, {"cat": 1}]


def test_pfllib_config(read):
    trace = read({"num_clients": 2, PFLLIB: [[[0, 40], [1, 5]], [[1, 30]]], "batch_size": 10})
    assert {client.id: client.label_counts for client in trace.clients} == {"0": {"0": 40, "1": 5}, "1": {"1": 30}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"0": {"computation": 120, "communication": 3400}}, "hardly a label"),
        ({"P001": {"age": 61, "stage": 2}}, "could name clients or samples"),
        ({"a": {"0": 0.25, "1": 0.75}}, "not a count"),
        ({"a": {"0": float("nan")}}, "not a count"),
        ({"a": {"0": 4, "1": None}}, "has None of the label '1'"),
        ({"a": {"0": "4"}}, "has '4' of the label '0'"),
        ({"a": [3, 17, 4]}, "neither the key"),
        ({"num_clients": 3, PFLLIB: [[[0, 4]]]}, "`num_clients` is 3"),
        ({PFLLIB: [[0, 4]]}, "label, count"),
        ({PFLLIB: [[[0, 4], [0, 1]]]}, "more than one count"),
    ],
)
def test_json_that_holds_no_counts_is_refused(read, content, cause):
    with pytest.raises(TracekitError, match=cause):
        read(content)


def test_the_thesis_file_gives_exact_counts_only_from_its_own_data_set(read, tmp_path):
    (client,) = read(THESIS).clients
    assert (client.batch_size, client.epochs, client.volume, client.distinct_labels) == (16, 7, 3, 2)
    for name, labels in {"right": [2, 0, 1, 2], "wrong": [2, 0, 1, 1]}.items():
        np.savez(tmp_path / name, x_train=np.ones((4, 3)), y_train=labels, x_test=np.ones((4, 3)), y_test=labels)
    assert read(THESIS, data=tmp_path / "right.npz").clients[0].label_counts == {"0": 1, "2": 2}
    with pytest.raises(TracekitError, match="another data set"):
        read(THESIS, data=tmp_path / "wrong.npz")


def test_an_option_that_does_not_apply_is_refused(read):
    with pytest.raises(TracekitError, match="--where is only for tables"):
        read(THESIS, where="a=b")


def test_several_files_make_one_trace_if_they_agree(tmp_path):
    files = {"a.csv": "client,cat\nx,5\n", "b.csv": "client,epochs\nx,2\n", "c.csv": "round,loss\n1,0.5\n"}
    for name, text in {**files, "d.csv": "client,epochs\nx,3\n"}.items():
        (tmp_path / name).write_text(text)
    trace = import_trace(*(tmp_path / name for name in files))
    assert [(client.id, client.epochs, client.label_counts) for client in trace.clients] == [("x", 2, {"cat": 5})]
    assert trace.rounds[0].metrics.central == {"loss": 0.5}
    with pytest.raises(TracekitError, match="'x': epochs is 2 in one and 3 in another"):
        import_trace(tmp_path / "b.csv", tmp_path / "d.csv")


KEYS = st.sampled_from(["users", "user_data", "num_samples", "y", "u", "data_volume", "data_labels", "local_epoch"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["u", ""])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=8)


@settings(max_examples=200)
@given(st.sampled_from([leaf(1), THESIS]), st.dictionaries(KEYS, VALUES, max_size=2) | VALUES.map(lambda y: leaf(y)))
def test_any_json_gives_a_valid_trace_or_a_message(tmp_path_factory, start, changes):
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    path.write_text(json.dumps(start | changes))
    try:
        assert tracekit.validate(import_trace(path)) == []
    except TracekitError as error:
        assert str(error).startswith(f"Cannot import {path}: ")
