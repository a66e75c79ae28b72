import logging
import os
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from tests.flower.engines import apps
from tests.flower.engines.apps import Maker, ask, exchange, seen
from tests.flower.engines.survivors import running
from tracekit.errors import TracekitError
from tracekit_flower import engines
from tracekit_flower.engines import workers as pool


def run(server, client=apps.client, nodes=4, workers=2):
    return engines.run("local", server, client, nodes, workers=workers)


def both_workers(folder):
    """A server that returns the process ids of two workers, having proved that they ran at the same time."""
    folder.mkdir()
    orders = f"meet({str(folder)!r}, 2)"
    return lambda grid: {one["process"] for one in exchange(grid, ask(2, evaluate=orders), ask(3, evaluate=orders))}


def value(expression, client=apps.client, workers=2):
    return run(lambda grid: exchange(grid, ask(2, evaluate=expression))[0]["value"], client, workers=workers)


def test_one_worker_is_the_calling_process():
    assert value("os.getpid()", workers=1) == os.getpid()


def test_workers_are_used_again_and_dead_ones_replaced(tmp_path):
    first = run(both_workers(tmp_path / "first"))
    assert run(both_workers(tmp_path / "second")) == first
    os.kill(victim := first.pop(), signal.SIGKILL)
    apps.wait_for(lambda: not running(victim))
    third = run(both_workers(tmp_path / "third"))
    assert first < third
    pool.release()
    apps.wait_for(lambda: not any(map(running, third)))


def test_a_kept_worker_follows_the_callers_folder_path_and_environment(tmp_path, monkeypatch):
    run(both_workers(tmp_path / "before"))
    (tmp_path / "a_late_module.py").write_text("word = 'found'")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LATE", "set")
    told = value("' '.join([os.getcwd(), __import__('a_late_module').word, os.environ['LATE']])")
    assert told == f"{tmp_path} found set"


def test_an_isolated_client_leaves_nothing_behind_but_its_files(tmp_path):
    leak = f"setattr(sys, 'leak', open({str(tmp_path / 'open.txt')!r}, 'w')) or sys.leak.write('kept') and os.getpid()"
    process = value(leak, Maker(isolated=True), workers=1)
    assert process != os.getpid()
    assert (tmp_path / "open.txt").read_text() == "kept"
    apps.wait_for(lambda: not running(process))
    assert value("hasattr(sys, 'leak')", Maker(isolated=True), workers=1) is False


def test_new_workers_do_not_share_random_numbers():
    assert len({value("numpy.random.random()", Maker(isolated=True), workers=1) for _ in range(2)}) == 2


def test_calls_from_threads_run_in_parallel(tmp_path):
    def server(grid):
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(lambda node: exchange(grid, ask(node, evaluate=f"meet('{tmp_path}', 2)")), [2, 3]))

    assert len({replies[0]["process"] for replies in run(server)}) == 2


def test_a_node_handles_its_messages_one_at_a_time():
    replies = run(lambda grid: exchange(grid, *(ask(2) for _ in range(20))))
    assert [one["calls"] for one in replies] == list(range(1, 21))


def test_a_worker_that_dies_fails_only_the_message_that_killed_it():
    def server(grid):
        nodes = list(grid.get_node_ids())
        exchange(grid, *map(ask, nodes))  # The engine learns that these are cheap, and sends the next in batches.
        replies = grid.send_and_receive([ask(node, evaluate="os._exit(1)" if node == 7 else "0") for node in nodes])
        return replies, exchange(grid, ask(7))

    replies, after = run(server, nodes=40)
    dead = replies.pop(5)
    assert (dead.error.code, dead.metadata.src_node_id) == (8, 7)
    assert "process died" in dead.error.reason
    assert [seen(reply)["calls"] for reply in replies] == [2] * 39
    assert after[0]["calls"] == 2


def test_a_dead_workers_own_children_cause_no_hang_and_end_with_it(tmp_path):
    child = f"Path('{tmp_path}', str(os.getpid())).touch() or time.sleep(600)"
    orders = f"({child}) if os.fork() == 0 else wait_for(lambda: os.listdir('{tmp_path}')) or os._exit(1)"
    [reply] = run(lambda grid: grid.send_and_receive([ask(2, evaluate=orders)]))
    assert reply.error.code == 8
    [orphan] = tmp_path.iterdir()
    apps.wait_for(lambda: not running(int(orphan.name)))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_torch_client_has_one_thread_and_may_start_loader_processes(workers):
    import torch

    def app(message, context):
        loader = torch.utils.data.DataLoader(range(4), num_workers=workers - 1)
        told = MetricRecord({"sum": int(sum(loader)), "threads": torch.get_num_threads()})
        return Message(RecordDict({"seen": told}), reply_to=message)

    threads = torch.get_num_threads()
    assert run(lambda grid: exchange(grid, ask(2)), lambda: app, workers=workers) == [{"sum": 6, "threads": 1}]
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("client", "complaint"),
    [
        (lambda: __import__("a_missing_module"), "No module named 'a_missing_module'"),
        (lambda: lambda message, context: None, "must return one Message"),
        (lambda: lambda message, context: exit(3), "SystemExit: 3"),
    ],
)
def test_a_broken_app_gives_error_replies(client, complaint, workers):
    [reply] = run(lambda grid: grid.send_and_receive([ask(2)]), client, workers=workers)
    assert reply.error.code == 2
    assert complaint in reply.error.reason


@pytest.mark.parametrize("workers", [1, 2])
def test_a_late_reply_is_missing_after_a_timeout_and_an_error_after_its_time_to_live(workers):
    def server(grid):
        return grid.send_and_receive([ask(2, sleep=0.2)], timeout=0.05), grid.send_and_receive(
            [ask(3, 0.05, sleep=0.2)]
        )

    timed_out, [expired] = run(server, workers=workers)
    assert timed_out == []
    assert expired.error.code == 3


@pytest.mark.parametrize("engine", ["local", "grpc"])
def test_the_servers_exception_reaches_the_caller_and_ends_busy_clients(engine, tmp_path):
    def server(grid):
        grid.push_messages([ask(2, evaluate=f"meet('{tmp_path}', 1)", sleep=600)])
        apps.wait_for(lambda: any(tmp_path.iterdir()))
        raise KeyError("mine")

    handlers, level = signal.getsignal(signal.SIGINT), logging.getLogger("flwr").level
    with pytest.raises(KeyError, match="mine"):
        engines.run(engine, server, apps.client, 2, workers=2)
    apps.wait_for(lambda: not running(int(next(tmp_path.iterdir()).name)))
    assert (signal.getsignal(signal.SIGINT), logging.getLogger("flwr").level) == (handlers, level)


def test_the_dearest_message_starts_first():
    def server(grid):
        return exchange(grid, *(ask(2 + n, cost=cost, evaluate="time.monotonic()") for n, cost in enumerate([1, 9, 5])))

    replies = run(server, Maker(cost=lambda message: message.content["orders"]["cost"]), workers=1)
    assert [one["node"] for one in sorted(replies, key=lambda one: one["value"])] == [3, 4, 2]


class Together(Maker):
    batched = True

    def __call__(self):
        return self

    def handle_all(self, messages, contexts):
        told = MetricRecord({"share": [context.node_id for context in contexts]})
        return [Message(RecordDict({"seen": told}), reply_to=message) for message in messages]

    def cost(self, message):
        return message.content["orders"]["cost"]


@pytest.mark.parametrize(("workers", "shares"), [(1, {(2, 3, 4, 5)}), (2, {(2,), (3, 4, 5)})])
def test_a_batched_client_gets_its_whole_share_in_one_call(workers, shares):
    def server(grid):
        return exchange(grid, *(ask(2 + n, cost=cost) for n, cost in enumerate([6, 3, 2, 1])))

    assert {tuple(one["share"]) for one in run(server, Together(), workers=workers)} == shares


def test_idle_nodes_take_no_memory():
    tracemalloc.start()
    try:
        [reply] = run(lambda grid: exchange(grid, ask(1_000_001)), nodes=1_000_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reply["partition-id"] == 999_999
    assert peak < 5_000_000


class Constant(NumPyClient):
    def __init__(self, number):
        self.number = number

    def fit(self, parameters, config):
        return [parameters[0] + self.number], 100, {}


@pytest.mark.parametrize("secure", [False, True])
def test_legacy_apps_and_secure_aggregation_run_unchanged(secure):
    def client():
        mods = [secaggplus_mod] if secure else []
        return ClientApp(lambda context: Constant(context.node_config["partition-id"]).to_client(), mods=mods)

    def server(grid):
        strategy = FedAvg(fraction_evaluate=0, initial_parameters=ndarrays_to_parameters([np.zeros(2)]))
        context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(2), strategy)
        DefaultWorkflow(SecAggPlusWorkflow(3, 2) if secure else None)(grid, context)
        [record] = context.state.array_records.values()
        return ArrayRecord.to_numpy_ndarrays(record)[0]

    assert run(server, client, nodes=3) == pytest.approx([2, 2], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "nodes", "options", "complaint"),
    [
        ("ray", 2, {}, "no engine called 'ray'. Choose from local, flower"),
        ("local", 0, {}, "at least one client"),
        ("local", 2, {"workers": 0}, "--workers must be at least 1"),
        ("local", 9999, {"workers": 9999}, "--workers can be at most"),
        ("local", 2, {"ray_address": "127.0.0.1:1"}, "Add --engine flower"),
        ("grpc", 3382, {}, "at most 200, and this fleet has 3,382"),
        ("superlink", 3382, {}, "at most 100, and this fleet has 3,382"),
    ],
)
def test_a_wrong_call_is_refused(name, nodes, options, complaint):
    with pytest.raises(TracekitError, match=complaint):
        engines.run(name, print, apps.client, nodes, **options)
