"""One client is one history, whatever happens to its node."""

import pytest
from flwr.app import Error, Message

from tests.flower.recorder import fleet
from tracekit import load
from tracekit_flower import record
from tracekit_flower.grid_wrapper import GridWrapper


def named(*names):
    return fleet.scripted(lambda client, _: ({"id": names[client], "profile": {"epochs": 1}}, {}))


def play(path, client, schedule, nodes=3):
    """Each round is (the nodes online, the nodes picked, those of them that are dead)."""
    now = {}

    class Changing(GridWrapper):
        def get_node_ids(self):
            return now["online"]

        def send_and_receive(self, messages, *, timeout=None):
            dead = [message for message in messages if message.metadata.dst_node_id in now["dead"]]
            replies = super().send_and_receive([message for message in messages if message not in dead])
            return [*replies, *(Message(Error(5, "gone"), reply_to=message) for message in dead)]

    def main(grid):
        for number, (online, picked, dead) in enumerate(schedule, 1):
            now.update(online=online, dead=dead)
            grid.send_and_receive(fleet.train_messages(picked, group=str(number)))
            load(path)

    sink = fleet.recorded(main, client, nodes, Changing, path=path)
    assert load(path) == sink.trace
    return sink.trace


def test_a_client_that_fails_and_returns_and_one_that_joins_late(path):
    schedule = [([2, 3], [2, 3], []), ([2, 3], [2, 3], [3]), ([2], [2], []), ([2, 3, 4], [2, 3, 4], [])]
    trace = play(path, named("a", "b", "c"), schedule)
    assert trace.ids == ["a", "b", "c"]
    assert [each.get("b") for each in fleet.statuses(trace).values()] == ["ok", "lost", None, "ok"]
    assert [each.nodes_online for each in trace.rounds] == [2, 2, 1, 3]


def test_failures_before_a_clients_first_answer_get_its_id_afterwards(path):
    trace = play(path, named("a", "b"), [([2, 3], [2, 3], [3])] * 2 + [([2, 3], [3], [])])
    assert trace.ids == ["a", "b"]
    assert fleet.statuses(trace) == {1: {"a": "ok", "b": "lost"}, 2: {"a": "ok", "b": "lost"}, 3: {"b": "ok"}}


def test_an_id_that_is_another_nodes_number_belongs_to_the_client_that_gave_it(path):
    trace = play(path, named("3", "2"), [([2, 3], [2, 3], [2, 3]), ([2, 3], [2], []), ([2, 3], [3], [])])
    assert fleet.statuses(trace) == {1: {"3": "lost", "2": "lost"}, 2: {"3": "ok"}, 3: {"2": "ok"}}


def test_a_client_that_raises_from_the_start_has_its_id_and_no_exception_text(path):
    def fail(client, message, context):
        if client == 1:
            raise OSError("cannot read /data/patients.csv")

    trace = fleet.recorded(lambda grid: fleet.fedavg(grid, 1), record(fleet.message_client(fail))).trace
    assert fleet.statuses(trace) == {1: {"0": "ok", "1": "error", "2": "ok"}}
    assert "patients" not in str(trace.to_dict())


def test_a_client_that_reconnects_under_a_new_node_id_is_one_client(path):
    trace = play(path, named("a", "b", "b"), [([2, 3], [2, 3], []), ([2, 4], [2, 4], [])])
    assert trace.ids == ["a", "b"]
    assert fleet.statuses(trace)[2] == {"a": "ok", "b": "ok"}


def test_a_dead_node_that_is_still_listed_beside_its_successor_is_the_same_client(path):
    schedule = [([2, 3], [2, 3], []), ([2, 3, 4], [2, 3, 4], [3]), ([2, 4], [2, 4], [])]
    trace = play(path, named("a", "b", "b"), schedule)
    assert trace.ids == ["a", "b"]
    assert fleet.statuses(trace) == {number: {"a": "ok", "b": "ok"} for number in (1, 2, 3)}


@pytest.mark.parametrize("second_round", [[2, 3], [3]])
def test_two_live_nodes_with_one_id_are_never_merged(second_round, path, notes):
    trace = play(path, named("a", "a"), [([2, 3], [2], []), ([2, 3], second_round, []), ([3], [3], [])])
    assert trace.ids == ["a", "a~2"]
    assert fleet.statuses(trace)[3] == {"a~2": "ok"}
    assert sum("Two live nodes" in note for note in notes) == 1


def test_a_node_that_is_never_picked_is_listed_unless_it_left(path):
    trace = play(path, named("a", "b", "c"), [([2, 3, 4], [2], []), ([2, 3], [2], [])])
    assert trace.ids == ["3", "a"]
    assert trace.clients[0].epochs is None


def test_a_roll_call_names_the_clients_that_are_never_picked(path):
    app = fleet.server(lambda grid, context: grid.send_and_receive(fleet.train_messages([2])))
    fleet.run(record(app, path, roll_call=True), record(fleet.message_client()))
    trace = load(path)
    assert trace.ids == ["0", "1", "2"]
    assert fleet.statuses(trace) == {1: {"0": "ok"}}


def test_a_client_that_is_always_late_is_named_from_the_reply_that_the_app_gave_up_on(path):
    class Impatient(GridWrapper):
        def send_and_receive(self, messages, *, timeout=None):
            return self.inner.pull_messages(self.inner.push_messages(messages)[:2])

    app = fleet.server(lambda grid, context: fleet.numbered_loop(2)(grid))
    fleet.run(record(app, path), record(fleet.message_client()), wrap=Impatient)
    trace = load(path)
    assert fleet.statuses(trace) == {number: {"0": "ok", "1": "ok", "2": "timeout"} for number in (1, 2)}
    assert trace.clients[2].label_counts == fleet.LABELS[2]


def test_a_node_that_is_silent_and_then_gone_was_lost_and_not_slow(path):
    online = [2, 3, 4]

    class Deaf(GridWrapper):
        def get_node_ids(self):
            return list(online)

        def send_and_receive(self, messages, *, timeout=None):
            return super().send_and_receive(messages[:1] if messages[0].metadata.group_id == "2" else messages)

    def main(grid):
        fleet.numbered_loop(2)(grid)
        online.remove(4)
        grid.send_and_receive(fleet.train_messages([2], group="3"))

    fleet.recorded(main, wrap=Deaf, path=path)
    assert fleet.statuses(load(path))[2] == {"0": "ok", "1": "timeout", "2": "lost"}
