"""Which round a message belongs to, and when a round is stored."""

import math
import time

import pytest
from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp.strategy import FedAvg

from tests.flower.recorder import fleet
from tracekit import load
from tracekit.schema import Round
from tracekit_flower import record
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.recorder.server.messages import phase_of, read_report, round_of
from tracekit_flower.recorder.server.recorder import Recorder
from tracekit_flower.recorder.sink import Sink


def picked(trace):
    return {number: "".join(clients) for number, clients in fleet.statuses(trace).items()}


def test_a_round_is_on_disk_with_its_central_metrics_before_the_next_begins(path):
    seen = []

    class Looking(FedAvg):
        def configure_train(self, server_round, *arguments):
            seen.append([(each.round, bool(each.metrics.central)) for each in load(path).rounds])
            return super().configure_train(server_round, *arguments)

    def main(grid):
        Looking().start(grid, fleet.ArrayRecord(fleet.initial()), 2, evaluate_fn=fleet.central)
        seen.append((load(path).run.finished, len(load(path).rounds)))

    fleet.recorded(main, path=path)
    assert seen == [[(0, True)], [(0, True), (1, True)], (False, 3)]


def test_a_loop_of_the_apps_own_is_stored_without_waiting_for_its_next_round(path):
    def main(grid):
        for number in (1, 2):
            grid.send_and_receive(fleet.train_messages([2, 3]))
            assert len(load(path).rounds) == number

    assert picked(fleet.recorded(main, path=path).trace) == {1: "01", 2: "01"}


def test_rounds_with_no_clients_are_kept():
    trace = fleet.recorded(lambda grid: fleet.fedavg(grid, 2, None, fraction_train=0, fraction_evaluate=0)).trace
    assert [(each.round, each.clients, each.nodes_online) for each in trace.rounds] == [(1, [], 3), (2, [], 3)]


def test_unnumbered_rounds_are_told_apart_by_their_model_and_their_clients():
    def main(grid):
        grid.send_and_receive(fleet.train_messages([2], kind="evaluate"))
        for step, nodes in [(0, [2]), (1, [3]), (1, [4]), (1, [2, 3])]:
            grid.send_and_receive(fleet.train_messages(nodes, [array + step for array in fleet.initial()]))

    assert picked(fleet.recorded(main).trace) == {0: "", 1: "0", 2: "12", 3: "01"}


def test_numbers_that_start_at_zero_or_start_again_lose_no_round():
    def main(grid):
        for number in (0, 1, 0):
            grid.send_and_receive(fleet.train_messages([2], group=str(number)))
        for _ in range(2):
            fleet.fedavg(grid, 1)

    trace = fleet.recorded(main).trace
    assert picked(trace) == {1: "0", 2: "0", 3: "0", 4: "012", 5: "012"}
    assert list(trace.curves["central.mean"].rounds) == [3, 4, 5]


def test_a_reply_that_is_pulled_rounds_later_goes_into_its_own_round(path):
    def main(grid):
        late = grid.push_messages(fleet.train_messages([2], group="1"))
        for number in "123":
            grid.send_and_receive(fleet.train_messages([3], group=number))
        assert fleet.statuses(load(path))[1] == {"1": "ok", "2": "timeout"}
        grid.pull_messages(late)

    sink = fleet.recorded(main, nodes=2, path=path)
    assert fleet.statuses(sink.trace)[1] == {"0": "ok", "1": "ok"}
    assert load(path) == sink.trace


def test_each_reply_has_its_own_round_trip():
    def slow(client, message, context):
        time.sleep(0.05 * (client == 1))

    trace = fleet.recorded(fleet.numbered_loop(1), record(fleet.message_client(slow))).trace
    quick, delayed, _ = trace.rounds[0].clients
    assert delayed.round_trip_seconds - quick.round_trip_seconds >= 0.049


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_clients_wrong_clock_gives_way_to_the_servers(skew):
    class Skewed(GridWrapper):
        def send_and_receive(self, messages, *, timeout=None):
            replies = super().send_and_receive(messages, timeout=timeout)
            for reply in replies:
                reply.metadata.created_at += skew
            return replies

    (only,) = fleet.recorded(fleet.numbered_loop(1), wrap=Skewed).trace.rounds
    assert all(entry.seconds <= entry.round_trip_seconds <= only.seconds for entry in only.clients)


def test_nan_and_lists_are_stored_as_given(path):
    metrics = {"loss": math.nan, "by_class": [0.5, math.inf]}
    fleet.recorded(fleet.numbered_loop(1), fleet.scripted(lambda *_: ({}, metrics)), path=path)
    stored = load(path).rounds[0].clients[0].metrics
    assert math.isnan(stored["loss"]) and stored["by_class"] == [0.5, math.inf]


def test_a_replays_names_amendments_and_callbacks(path):
    told = []
    sink = fleet.recorded(
        lambda grid: grid.send_and_receive(fleet.train_messages([2, 3])),
        path=path,
        client_ids={4: "z", 3: "y", 2: "x"},
        label_names={"a": "cat"},
        amend=lambda stored: {**stored, "simulated_seconds": 7.0},
        on_round=lambda stored: told.append(Round(**stored)),
    )
    assert sink.trace.ids == ["z", "y", "x"]
    assert sink.trace.clients[2].label_counts == {"cat": 6, "b": 2}
    assert told == list(load(path).rounds)
    assert (told[0].simulated_seconds, [entry.id for entry in told[0].clients]) == (7.0, ["y", "x"])


@pytest.mark.parametrize("stop", [KeyboardInterrupt, ValueError])
def test_a_run_that_is_stopped_keeps_its_finished_rounds(stop, path):
    def on_round(stored):
        if stored["round"] == 2:
            raise stop

    with pytest.raises(stop):
        fleet.recorded(lambda grid: fleet.fedavg(grid, 5), path=path, on_round=on_round)
    trace = load(path)
    assert (trace.run.finished, [each.round for each in trace.rounds]) == (False, [0, 1, 2])
    assert list(path.parent.iterdir()) == [path]


def test_a_caller_can_say_which_round_it_is():
    def main(grid, context):
        grid = recorder.grid(grid)
        for number in (1, 3):
            recorder.begin_round(number)
            grid.send_and_receive(fleet.train_messages([2], group="9"))
            assert sink.trace.rounds[-1].round == number

    sink = Sink()
    with Recorder(sink) as recorder:
        fleet.run(main, fleet.message_client())
        recorder.update_run(factors=["labels"])
    assert list(fleet.statuses(sink.trace)) == [1, 3]
    assert sink.trace.run.factors == ["labels"]


def test_messages_and_replies_can_be_read_without_being_changed():
    def main(grid, context):
        (message,) = fleet.train_messages([3], group="7", kind="train")
        assert (round_of(message), phase_of(message)) == (7, "train")
        message.content["config"] = ConfigRecord({"server-round": 4})
        assert round_of(message) == 4
        assert phase_of(fleet.train_messages([3], kind="query.size")[0]) is None
        (reply,) = grid.send_and_receive([message])
        assert read_report(reply) == read_report(reply)
        assert (read_report(reply).id, read_report(reply).profile["label_counts"]) == ("1", fleet.LABELS[1])
        assert isinstance(reply.content["metrics"], MetricRecord) and "tracekit" in reply.content

    fleet.run(main, record(fleet.message_client()))
