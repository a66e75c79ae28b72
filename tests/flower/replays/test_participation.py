"""Servers as people write them, each under the plan's participation."""

import random
from dataclasses import dataclass, replace

import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from tests.fleets import QUICK, fleet, participants
from tracekit.errors import ReplayError
from tracekit_flower.replays.builtin import BuiltinWorkload, to_record
from tracekit_flower.replays.preparation import prepare
from tracekit_flower.replays.run import execute
from tracekit_flower.replays.settings import Settings
from tracekit_torch import initial_weights

TRACE = fleet(["007"], {"north": "timeout", "south": "ok"}, ["north", "south", "007"])


@dataclass(frozen=True)
class OwnLoop(BuiltinWorkload):
    exchange: object = None

    def serve(self, grid, plan):
        arrays = to_record(initial_weights(self.setup, 0))
        for number in range(plan.rounds):
            self.exchange(grid, number, lambda **config: RecordDict({"arrays": arrays, "config": ConfigRecord(config)}))


def run(exchange, trace=TRACE):
    prepared = prepare(trace, Settings(**QUICK))
    return execute(replace(prepared, workload=OwnLoop(**vars(prepared.workload), exchange=exchange)), "local").trace


def two_nodes(grid):
    return random.sample(list(grid.get_node_ids()), 2)


def unnumbered(grid, number, content):
    grid.send_and_receive([Message(content(), node, "train") for node in two_nodes(grid)])


def counting_from_zero(grid, number, content):
    grid.send_and_receive([Message(content(), node, "train", group_id=str(number)) for node in two_nodes(grid)])


def polling(grid, number, content):
    messages = [Message(content(), node, "train", group_id=str(number + 1)) for node in two_nodes(grid)]
    waiting = set(grid.push_messages(messages))
    while waiting:
        waiting -= {reply.metadata.reply_to_message_id for reply in grid.pull_messages(waiting)}


@pytest.mark.parametrize("exchange", [unnumbered, counting_from_zero, polling])
def test_a_loop_that_picks_for_itself_is_overruled(exchange):
    assert participants(run(exchange)) == participants(TRACE)


@pytest.mark.parametrize("exchange", [unnumbered, counting_from_zero, polling])
def test_such_a_loop_gets_through_a_round_without_clients(exchange):
    trace = fleet(["007"], [], ["south"])
    assert {round.round: [entry.id for entry in round.clients] for round in run(exchange, trace).rounds} == {
        1: ["007"],
        2: [],
        3: ["south"],
    }


def test_messages_written_for_particular_clients_are_never_sent_to_others():
    def tailored(grid, number, content):
        grid.send_and_receive([Message(content(node=node), node, "train") for node in two_nodes(grid)])

    with pytest.raises(ReplayError, match="participation did not take effect"):
        run(tailored)


def test_a_loop_that_leaves_out_a_planned_round_is_stopped():
    def every_other(grid, number, content):
        if number != 1:
            polling(grid, number, content)

    with pytest.raises(ReplayError, match="in round 2, the plan has north, south train, but the server asked nobody"):
        run(every_other)
