from flwr.serverapp import Grid

from tests.flower.engines import apps
from tracekit_flower import compat, engines
from tracekit_flower.grid_wrapper import GridWrapper


def test_a_wrapper_passes_on_every_call():
    def server(inner):
        grid = GridWrapper(inner)
        grid.set_run(run := compat.new_run())
        assert grid.run is inner.run is run
        assert list(grid.get_node_ids()) == list(grid.node_ids) == [2, 3]
        keys = grid.push_messages([grid.create_message(apps.content(), "query", 3, "1")])
        return [*map(apps.seen, grid.pull_messages(keys)), *apps.exchange(grid, apps.ask(2))]

    assert [one["node"] for one in engines.run("local", server, apps.client, 2, workers=1)] == [3, 2]
    assert {name for name in vars(Grid) if not name.startswith("_")} <= set(vars(GridWrapper))


def test_error_replies_match_messages_that_were_never_pushed():
    with compat.server_identity():
        messages = [apps.ask(5), apps.ask(5)]
    replies = [compat.error_reply(message, compat.EXPIRED, "late") for message in messages]
    keys = [message.metadata.message_id for message in messages]
    assert [reply.metadata.reply_to_message_id for reply in replies] == keys
    assert len(set(keys)) == 2
    assert (replies[0].metadata.src_node_id, replies[0].error.code, replies[0].error.reason) == (5, 3, "late")


def test_an_unpacked_message_is_the_same_to_flower():
    with compat.server_identity():
        message = apps.ask(5, text="é", blob=b"\0", flags=[True], empty=[])
    copy = compat.unpack(compat.pack(message))
    assert copy.object_id == message.object_id
    assert compat.to_bytes(copy) == compat.to_bytes(message)
