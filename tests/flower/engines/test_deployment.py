import logging
import os
import time

import pytest

from tests.flower.engines import apps
from tracekit.errors import ReplayError, TracekitError
from tracekit_flower import engines
from tracekit_flower.engines.superlink import local_superlink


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


@pytest.mark.slow
def test_a_superlink_that_dies_at_the_start_is_reported_with_its_log(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif '--insecure' in sys.orig_argv:\n    print('out of cheese', flush=True)\n    os._exit(1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ReplayError, match=r"The SuperLink stopped. Its log ends:\nout of cheese"), local_superlink([]):
        pass


@pytest.mark.slow
def test_the_servers_exception_and_notes_come_back_from_a_superlink(caplog):
    def server(grid):
        logging.getLogger("tracekit").warning("from process %d", os.getpid())
        raise TracekitError("mine")

    with pytest.raises(TracekitError, match=r"^mine$") as caught:
        engines.run("superlink", server, apps.client, 1)
    assert "in server" in str(caught.value.__cause__)
    [note] = [text for text in caplog.messages if text.startswith("from process")]
    assert note != f"from process {os.getpid()}"
