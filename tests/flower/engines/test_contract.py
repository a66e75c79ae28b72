"""What every engine promises, checked on one run of each."""

import logging
from functools import partial
from logging.handlers import BufferingHandler

import numpy as np
import pytest

import tracekit_flower
from tests.fleets import fleet
from tests.flower.engines import apps
from tracekit_flower import engines
from tracekit_flower.replays.preparation import prepare
from tracekit_flower.replays.run import execute
from tracekit_flower.replays.settings import Settings

ENGINES = {
    "inline": ("local", 1),
    "workers": ("local", 2),
    "grpc": ("grpc", None),
    "flower": ("flower", 2),
    "cluster": ("flower", None),
    "superlink": ("superlink", None),
}


@pytest.fixture(scope="module", params=[*list(ENGINES)[:-1], pytest.param("superlink", marks=pytest.mark.slow)])
def run(request, tmp_path_factory):
    name, workers = ENGINES[request.param]
    if name == "flower":
        pytest.importorskip("ray")
    folder = tmp_path_factory.mktemp("my app")
    (folder / "data").mkdir()
    (folder / "data" / "table.csv").write_text("1,2")
    (folder / ".gitignore").write_text("data")
    address = request.getfixturevalue("ray_cluster") if request.param == "cluster" else None
    log, handler = logging.getLogger("tracekit"), BufferingHandler(1000)
    log.addHandler(handler)
    try:
        server = partial(apps.tour, folder=folder)
        run = engines.run(name, server, apps.client, apps.NODES, workers=workers, ray_address=address, ship=[folder])
    finally:
        log.removeHandler(handler)
    run.engine, run.folder, run.notes = request.param, folder, handler.buffer
    return run


def test_nodes_have_the_same_ids_and_partitions_on_every_engine(run):
    assert run.ids == [2, 3, 4]
    told = [(one["node"], one["addressee"], one["partition-id"], one["num-partitions"]) for one in run.first]
    assert told == [(4, 4, 2, 3), (3, 3, 1, 3), (2, 2, 0, 3)]


def test_replies_come_in_the_order_of_their_messages(run):
    assert run.answered == run.sent
    assert len({key for key, _ in run.sent}) == 3
    assert run.sums == [[4, 5, 6], [3, 4, 5], [2, 3, 4]]
    assert [error and error[0] for error in run.errors] == [None, 2, 5, None]


def test_neither_end_sees_a_record_of_the_engine(run):
    assert [one["records"] for one in run.first] == [["arrays", "orders"]] * 3
    assert run.reply_records == [["arrays", "seen"]] * 3


def test_what_a_client_does_to_its_message_reaches_nobody_else(run):
    assert [one["marks"] for one in run.first] == [[0]] * 3
    assert run.shared == (["arrays", "orders"], [0], [0, 1, 2])


def test_a_pushed_message_is_delivered_as_it_was_and_pulled_once(run):
    assert run.last[0]["marks"] == [0]
    assert run.pulled == [True]


def test_each_node_keeps_its_own_state_except_from_a_call_that_failed(run):
    assert [one["calls"] for one in run.first] == [1, 1, 1]
    assert [one["calls"] for one in run.last] == [3, 2, 3]


def test_an_exception_comes_back_with_its_traceback(run):
    reason = run.errors[1][1]
    assert "in obey" in reason
    assert "ValueError: no data" in reason


def test_a_reply_is_dated_after_the_work(run):
    assert run.slow_seconds >= 0.5


def test_a_client_has_one_thread(run):
    assert [one["threads"] for one in run.first] == [1, 1, 1]


def test_the_app_is_made_once_a_process(run):
    everything = run.first + run.last
    assert len({one["made"] for one in everything}) == len({one["process"] for one in everything})


def test_notes_reach_the_callers_logger(run):
    texts = [record.getMessage() for record in run.notes]
    assert texts.count("every client says this") == (3 if run.engine == "inline" else 1)
    assert (texts[-1], run.notes[-1].round) == ("the server says this", 7)


def test_only_a_cluster_works_from_copies_of_our_code_and_the_app(run):
    package, folder, data = run.whereabouts
    assert data == "1,2"
    assert (package != tracekit_flower.__file__) == (folder != str(run.folder)) == (run.engine == "cluster")


def test_both_engines_and_a_cluster_train_the_same_weights(ray_cluster):
    everyone = ["north", "south", "007"]
    trace = fleet(everyone, ["007", "north"], everyone)

    def weights(engine, address=None, seed=1):
        prepared = prepare(trace, Settings(model="mlp", data="synthetic", workers=2, seed=seed, model_seed=0))
        arrays = execute(prepared, engine, ray_address=address).result.to_numpy_ndarrays()
        return np.concatenate([array.ravel() for array in arrays])

    local = weights("local")
    assert abs(weights("flower") - local).max() < 1e-5
    assert abs(weights("flower", ray_cluster) - local).max() < 1e-5
    assert abs(weights("local", seed=2) - local).max() > 1e-4
