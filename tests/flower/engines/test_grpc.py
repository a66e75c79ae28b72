import os
import time

import pytest

from tests.flower.engines import apps
from tracekit.errors import ReplayError
from tracekit_flower import engines


def test_grpc_has_a_process_a_client_and_times_each_reply_as_it_arrives(tmp_path):
    def server(grid):
        # The first node waits for a sign that is given only once the second one's reply is in.
        [key] = grid.push_messages([apps.ask(2, evaluate=f"meet('{tmp_path}', 2)")])
        [quick] = grid.send_and_receive([apps.ask(3)])
        between = time.time()
        (tmp_path / "sign").touch()
        late = []
        apps.wait_for(lambda: late.extend(grid.pull_messages([key])) or late)
        assert quick.metadata.created_at < between < late[0].metadata.created_at
        return apps.exchange(grid, *map(apps.ask, grid.get_node_ids()))

    assert len({one["process"] for one in engines.run("grpc", server, apps.client, 20)}) == 20


def test_a_grpc_client_that_dies_is_lost_and_the_others_go_on():
    def server(grid):
        return grid.send_and_receive([apps.ask(2, evaluate="os._exit(1)"), apps.ask(3)]), grid.get_node_ids()

    (lost, fine), online = engines.run("grpc", server, apps.client, 2)
    assert (lost.error.code, apps.seen(fine)["node"], online) == (5, 3, [3])


def test_a_grpc_client_that_dies_at_the_start_is_reported():
    with pytest.raises(ReplayError, match="died while it was starting"):
        engines.run("grpc", print, lambda: os._exit(1), 2)
