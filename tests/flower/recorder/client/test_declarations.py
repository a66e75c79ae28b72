from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from tests.flower.recorder.client.nodes import Node, app_of, legacy_instruction, node_of
from tracekit_flower.recorder.client import declare, record_client


def declared(**values):
    return node_of(lambda: declare(**values)).profile()


class Holder(NumPyClient):
    def __init__(self, volume=None):
        declare(volume=volume)

    def fit(self, parameters, config):
        return parameters, 1, {}


def profile_of(client):
    return Node(ClientApp(lambda context: client.to_client())).profile(legacy_instruction("train"))


@pytest.mark.parametrize(
    "labels",
    [
        [1, 0, 1],
        (1.0, 0, True),
        ["1", 0, 1.0],
        [b"1", b"0", b"1"],
        np.array([1.0, -0.0, 1.0]),
        np.array([[1], [0], [1]], np.uint8),
        np.array([True, False, True]),
        np.eye(2)[[1, 0, 1]],
        torch.tensor([[1.0], [0.0], [1.0]], requires_grad=True).bfloat16(),
        list(torch.tensor([1, 0, 1])),
        pd.Series([1, 0, 1], index=[7, 8, 9]),
        pd.Series(["1", "0", "1"], dtype="category"),
        pd.DataFrame({"y": [1, 0, 1]}),
        {1.0: 2, 0: 1, 5: 0},
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_labels_give_the_same_counts_however_they_are_held(labels):
    profile = declared(labels=labels)
    assert (list(profile["label_counts"].items()), profile["volume"]) == ([("0", 1), ("1", 2)], 3)


@pytest.mark.parametrize(
    "counts", [{0: 1, 2: np.int64(2)}, np.bincount([0, 2, 2]), pd.Series([2, 0, 2]).value_counts()]
)
def test_counts_may_be_declared_in_place_of_labels(counts):
    assert declared(label_counts=counts)["label_counts"] == {"0": 1, "2": 2}


def test_a_client_without_samples_has_a_volume_of_zero():
    assert declared(labels=[]) == {
        "label_counts": {},
        "volume": 0,
        "origins": {"label_counts": "declared", "volume": "declared"},
    }


@pytest.mark.parametrize(
    ("keyword", "value", "cause"),
    [
        ("labels", [0.5, 1.25], "regression"),
        ("labels", [1, float("nan")], "missing"),
        ("labels", [1, None], "missing"),
        ("labels", np.ones((3, 4), int), "one label a sample"),
        ("labels", "none", "one label a sample"),
        ("labels", range(20_000), "more than 10,000"),
        ("label_counts", {"a": -1}, "whole number"),
        ("batch_size", 0, "1 or more"),
        ("epochs", 1.5, "whole number"),
        ("learning_rate", float("inf"), "finite"),
        ("weights", np.ones(3), "a bool or a string"),
        ("distinct_labels", 3, "labels='distinct'"),
    ],
)
def test_a_wrong_value_is_named_and_left_out(keyword, value, cause, caplog):
    assert declared(**{keyword: value}, eval_volume=2) == {"eval_volume": 2, "origins": {"eval_volume": "declared"}}
    assert f"declare({keyword}=...)" in caplog.text and cause in caplog.text


def test_values_of_other_libraries_become_plain_ones():
    optimizer = torch.optim.Adam
    profile = declared(
        batch_size=np.int64(8), epochs=2.0, optimizer=optimizer, learning_rate=torch.tensor(0.5), mu=np.float32(0.25)
    )
    profile.pop("origins")
    assert profile == {"batch_size": 8, "epochs": 2, "optimizer": "Adam", "learning_rate": 0.5, "custom": {"mu": 0.25}}


def test_counts_and_volume_never_contradict_each_other(caplog):
    assert declared(labels=[0, 1], volume=5)["origins"] == {"label_counts": "partial", "volume": "declared"}
    assert declared(labels=[0, 1], volume=1)["volume"] == 2
    assert "declare(volume=...)" in caplog.text


def test_a_declaration_holds_until_the_next_one():
    rounds = iter([{"epochs": 1, "labels": [0]}, {}, {"labels": [1, 1]}])
    node = node_of(lambda: declare(**next(rounds)))
    assert [(one["epochs"], one["volume"]) for one in (node.profile() for _ in range(3))] == [(1, 1), (1, 1), (1, 2)]


def test_one_clients_declaration_does_not_reach_another_client_of_the_same_app():
    rounds = iter([{"epochs": 1}, {}])
    app = record_client(app_of(lambda: declare(**next(rounds))))
    assert [Node(app).profile().get("epochs") for _ in range(2)] == [1, None]


def test_declarations_at_module_level_hold_for_this_run_only():
    declare(batch_size=4, epochs=1)
    app = record_client(app_of(lambda: declare(epochs=2)))
    declare(optimizer="lbfgs")
    for _ in range(2):
        profile = Node(app).profile()
        assert (profile["batch_size"], profile["epochs"], profile["optimizer"]) == (4, 2, "lbfgs")
    assert declared() == {"origins": {}}


def test_declarations_in_an_app_that_is_not_recorded_go_nowhere():
    Node(app_of(lambda: declare(labels=[1]))).send()
    assert declared() == {"origins": {}}


def test_clients_keep_what_their_constructors_declared():
    clients = [Holder(1), Holder(2).to_client()]
    assert [profile_of(client)["volume"] for client in map(record_client, clients)] == [1, 2]


def test_clients_keep_what_was_declared_just_before_each_was_recorded():
    def make(volume):
        declare(volume=volume)
        return record_client(Holder())

    declare(epochs=3)
    with ThreadPoolExecutor(2) as pool:
        clients = [*pool.map(make, [1, 2]), make(3), make(4)]
    assert [(one["volume"], one["epochs"]) for one in map(profile_of, clients)] == [(1, 3), (2, 3), (3, 3), (4, 3)]


@pytest.mark.parametrize("recorded", ["app", "client_fn", "client"])
def test_declarations_in_client_fn_reach_its_client(recorded):
    def maybe(kind, thing):
        return record_client(thing) if kind == recorded else thing

    def client_fn(context):
        declare(epochs=context.node_config["partition-id"])
        return maybe("client", Holder(7)).to_client()

    declare(batch_size=4)
    app = maybe("app", ClientApp(maybe("client_fn", client_fn)))
    profiles = [Node(app, {"partition-id": number}).profile(legacy_instruction("train")) for number in (1, 2)]
    declared()  # Ends the run.
    assert [(one["epochs"], one["volume"], one["batch_size"]) for one in profiles] == [(1, 7, 4), (2, 7, 4)]


def test_a_recorded_client_fn_that_the_app_calls_itself_gives_separate_clients():
    make = record_client(lambda cid: Holder(int(cid)))
    assert [profile_of(client)["volume"] for client in [make("1"), make("2")]] == [1, 2]
