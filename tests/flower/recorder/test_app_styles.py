"""Each way of writing a Flower app gives the true values, and the same model as without the recorder."""

import gc
import random
from functools import partial

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.client import mod as legacy_mods
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import History, LegacyContext, Server, ServerAppComponents, ServerConfig, SimpleClientManager
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as strategies
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from tests.flower.recorder import fleet
from tracekit import load
from tracekit_flower import record
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.recorder.server.recorder import Recorder, record_metrics
from tracekit_flower.recorder.sink import Sink

MEAN_STEP = np.average([1 / 8, 2 / 8, 3 / 8], weights=fleet.VOLUMES)


def with_strategy(strategy, models):
    def main(grid, context):
        result = strategy().start(grid, ArrayRecord(fleet.initial()), 2, evaluate_fn=fleet.central)
        models.append(result.arrays.to_numpy_ndarrays())

    return fleet.server(main)


class OwnStart(FedAvg):
    def start(self, grid, initial_arrays, num_rounds, evaluate_fn):
        result = Result(initial_arrays)
        for number in range(1, num_rounds + 1):
            replies = grid.send_and_receive(self.configure_train(number, result.arrays, ConfigRecord(), grid))
            result.arrays, _ = self.aggregate_train(number, replies)
            result.evaluate_metrics_serverapp[number] = fleet.central(number, result.arrays)
        return result


class CallsSuper(FedAvg):
    def start(self, grid, initial_arrays, num_rounds, evaluate_fn):
        return super().start(grid, initial_arrays, num_rounds, evaluate_fn=fleet.central)


def own_loop(models, push):
    def main(grid, context):
        arrays = fleet.initial()
        for number in (1, 2):
            messages = fleet.train_messages(grid.get_node_ids(), arrays)
            if push:
                replies = [reply for id in grid.push_messages(messages) for reply in grid.pull_messages([id])]
            else:
                replies = [reply for message in messages for reply in grid.send_and_receive([message])]
            record, _ = FedAvg.aggregate_train(FedAvg(), number, replies)
            arrays = record.to_numpy_ndarrays()
            record_metrics(fleet.central(number, record))
        models.append(arrays)

    return fleet.server(main)


class OneOrder(legacy.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        assert all(result.metrics.keys() == {"loss", "host"} for _, result in results)
        return super().aggregate_fit(server_round, sorted(results, key=lambda pair: pair[1].num_examples), failures)


def legacy_strategy(models):
    def evaluate(number, arrays, config):
        if number == 2:
            models.append(arrays)
        return 1.0, {"mean": arrays[0].mean(), "where": "/home/someone"}

    return OneOrder(
        initial_parameters=ndarrays_to_parameters(fleet.initial()),
        evaluate_fn=evaluate,
        fit_metrics_aggregation_fn=lambda results: {"clients": len(results)},
    )


def with_server_fn(models, attach=lambda strategy: strategy):
    def server_fn(context):
        return ServerAppComponents(strategy=attach(legacy_strategy(models)), config=ServerConfig(2))

    return ServerApp(server_fn=server_fn)


def with_workflow(models, fit_workflow=None, attach=lambda strategy: strategy):
    def main(grid, context):
        DefaultWorkflow(fit_workflow)(grid, LegacyContext(context, ServerConfig(2), attach(legacy_strategy(models))))

    return fleet.server(main)


def legacy_client(mods=None):
    return ClientApp(client_fn=fleet.client_fn, mods=mods)


STYLES = {
    "FedAvg": (partial(with_strategy, FedAvg), fleet.message_client, True),
    "own start": (partial(with_strategy, OwnStart), fleet.message_client, False),
    "start through super": (partial(with_strategy, CallsSuper), fleet.message_client, True),
    "one client at a time": (partial(own_loop, push=False), fleet.message_client, False),
    "push and pull": (partial(own_loop, push=True), fleet.message_client, False),
    "server_fn": (with_server_fn, legacy_client, True),
    "workflow": (with_workflow, legacy_client, True),
}


def run_both_ways(server, client, path):
    models = []
    for attach in (lambda app, *_: app, record):
        random.seed(0)
        fleet.run(attach(server(models), path), attach(client()))
    plain, recorded = ([array.tobytes() for array in model] for model in models)
    assert plain == recorded
    return load(path)


@pytest.mark.parametrize("style", STYLES)
def test_the_trace_is_true_and_the_model_is_bit_identical(style, path, notes):
    server, client, evaluates = STYLES[style]
    trace = run_both_ways(server, client, path)

    fleet.assert_true_clients(trace, evaluates)
    assert trace.run.finished and trace.run.source == "simulation"
    assert fleet.statuses(trace) == {number: dict.fromkeys("012", "ok") for number in (1, 2)}
    assert trace.curves["central.mean"].values[-2:] == pytest.approx([MEAN_STEP, 2 * MEAN_STEP])
    last = trace.rounds[-1]
    assert last.nodes_online == 3
    assert last.update_norm == pytest.approx(3 * MEAN_STEP)
    for number, entry in enumerate(last.clients[:3]):
        assert (entry.weight, entry.metrics) == (fleet.VOLUMES[number], {"loss": number / 4})
        assert entry.update_norm == pytest.approx(3 * (number + 1) / 8)
        assert 0 < entry.seconds <= entry.round_trip_seconds <= last.seconds
        assert min(entry.bytes_down, entry.bytes_up) >= sum(len(a.data) for a in ArrayRecord(fleet.initial()).values())
    assert not [note for note in notes if "failed" in note]


@pytest.mark.parametrize("name", ["FedAdam", "FedMedian", "FedProx", "FedTrimmedAvg", "FedYogi", "FedAvgM"])
def test_built_in_strategies_train_the_same_model(name, path):
    trace = run_both_ways(partial(with_strategy, getattr(strategies, name)), fleet.message_client, path)
    assert trace.run.strategy == name
    assert trace.rounds[1].metrics.train == {"loss": pytest.approx(np.average([0, 0.25, 0.5], weights=fleet.VOLUMES))}


def test_legacy_metrics_are_kept_without_their_text(path):
    fleet.run(record(with_server_fn([]), path), ClientApp(client_fn=record(fleet.client_fn)))
    trace = load(path)
    fleet.assert_true_clients(trace)
    metrics = trace.rounds[1].metrics
    assert (metrics.train, metrics.evaluate) == ({"clients": 3}, {"loss": 0.5})
    assert metrics.central.keys() == {"loss", "mean"}
    assert trace.rounds[1].clients[4].metrics == {"loss": 0.5, "accuracy": 0.25}
    assert not any(secret in str(trace.to_dict()) for secret in ("hospital", "someone"))


def test_a_strategy_can_be_recorded_in_place_of_its_app(tmp_path):
    fleet.run(with_server_fn([], lambda strategy: record(strategy, tmp_path / "legacy.h5")), record(legacy_client()))
    fleet.run(with_strategy(lambda: record(CallsSuper(), tmp_path / "new.h5"), []), record(fleet.message_client()))
    fleet.run(with_workflow([], None, lambda strategy: record(strategy, tmp_path / "flow.h5")), record(legacy_client()))
    for name in ("legacy.h5", "new.h5", "flow.h5"):
        trace = load(tmp_path / name)
        fleet.assert_true_clients(trace)
        assert trace.run.finished and list(trace.curves["central.mean"].rounds) == [0, 1, 2]


def test_the_app_sees_the_replies_it_would_have_seen():
    def fail(client, message, context):
        if client == 1:
            raise ValueError("no data")

    def main(seen, grid):
        for reply in grid.send_and_receive(fleet.train_messages([4, 2, 3])):
            what = reply.error.reason.splitlines()[-1] if reply.has_error() else list(reply.content)
            seen.append((reply.metadata.src_node_id, what))

    plain, seen = [], []
    fleet.run(lambda grid, _: main(plain, grid), fleet.message_client(fail))
    fleet.recorded(partial(main, seen), record(fleet.message_client(fail)))
    assert seen == plain
    assert [node for node, _ in seen] == [4, 2, 3]


def test_secure_aggregation_works_and_is_one_entry_without_labels(path):
    models, sent = [], []

    class Counting(GridWrapper):
        def send_and_receive(self, messages, *, timeout=None):
            sent.extend(message.metadata.message_type for message in messages)
            return super().send_and_receive(messages, timeout=timeout)

    server = with_workflow(models, SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2, max_weight=32))
    fleet.run(record(server, path), record(legacy_client([legacy_mods.secaggplus_mod])), wrap=Counting)

    trace = load(path)
    assert models[0][0] == pytest.approx(np.full(fleet.SHAPES[0], 2 * MEAN_STEP), abs=1e-3)
    assert trace.rounds[1].update_norm == pytest.approx(3 * MEAN_STEP, abs=1e-3)
    assert sent.count("train") == 4 * 3 * 2
    assert fleet.statuses(trace) == {number: dict.fromkeys("012", "ok") for number in (1, 2)}
    assert [client.batch_size for client in trace.clients] == fleet.BATCH_SIZES
    assert all(client.label_counts is client.eval_label_counts is None for client in trace.clients)
    assert all(entry.update_norm is None for entry in trace.rounds[1].clients)
    assert [entry.weight for entry in trace.rounds[1].clients[:3]] == fleet.VOLUMES


@pytest.mark.parametrize(
    ("side", "mods", "options"),
    [("Client", [fixedclipping_mod], {}), ("Server", [], {}), ("Server", [], {"keep_labels": True})],
)
def test_differential_privacy_works_and_keeps_labels_only_when_asked(side, mods, options, path):
    models, wrapper = [], getattr(strategies, f"DifferentialPrivacy{side}SideFixedClipping")
    server = with_strategy(lambda: wrapper(FedAvg(), 0.0, clipping_norm=100.0, num_sampled_clients=3), models)
    fleet.run(record(server, path, **options), record(fleet.message_client(mods=mods)))

    trace = load(path)
    assert models[0][0].mean() == pytest.approx(2 * MEAN_STEP)
    assert trace.run.strategy == f"{wrapper.__name__}(FedAvg)"
    assert [client.label_counts for client in trace.clients] == (fleet.LABELS if options else [None] * 3)
    assert all(entry.update_norm is None for entry in trace.rounds[1].clients)


def test_a_server_with_its_own_fit_is_read_from_its_history(path):
    class Own(Server):
        def fit(self, num_rounds, timeout):
            history = History()
            for number in range(1, num_rounds + 1):
                self.fit_round(number, timeout)
                history.add_metrics_centralized(number, {"score": number / 2})
            return history, 0.0

    def server_fn(context):
        server = Own(client_manager=SimpleClientManager(), strategy=legacy_strategy([]))
        server.parameters = ndarrays_to_parameters(fleet.initial())
        return ServerAppComponents(server=server, config=ServerConfig(2))

    fleet.run(record(ServerApp(server_fn=server_fn), path), record(legacy_client()))
    assert list(load(path).curves["central.score"].values) == [0.5, 1.0]


@pytest.mark.parametrize(
    "client",
    [lambda: record(legacy_client()), lambda: ClientApp(client_fn=record(fleet.client_fn))],
    ids=["ClientApp", "client_fn"],
)
def test_a_server_that_is_not_recorded_gets_only_the_metrics_of_the_app(client):
    models = []
    fleet.run(with_server_fn(models), client())
    assert models[0][0] == pytest.approx(2 * MEAN_STEP)


def test_a_recorded_strategy_may_be_wrapped_afterwards(path):
    def wrapped():
        return strategies.DifferentialPrivacyServerSideFixedClipping(record(FedAvg(), path), 0.1, 1.0, 3)

    fleet.run(with_strategy(wrapped, []), record(fleet.message_client()))
    trace = load(path)
    assert (trace.run.strategy, trace.run.finished) == ("DifferentialPrivacyServerSideFixedClipping(FedAvg)", True)
    assert list(trace.curves["central.mean"].rounds) == [0, 1, 2]
    assert [(client.volume, client.label_counts) for client in trace.clients] == [(n, None) for n in fleet.VOLUMES]


@pytest.mark.parametrize("kind", [FedAvg, legacy.FedAvg])
def test_flower_is_patched_only_while_a_recorded_strategy_needs_it(kind, path):
    def state():
        gc.collect()
        return [dict(vars(each)) for each in (FedAvg, Server, DefaultWorkflow)]

    before = state()
    with Recorder(Sink()):
        unneeded = record(kind(), path)
    assert state() == before
    strategy = record(unneeded, path)
    assert state() != before
    del strategy, unneeded
    assert state() == before


def test_record_may_come_before_the_decorator(path):
    app = record(ServerApp(), path)
    app.main()(lambda grid, context: fleet.fedavg(grid, 1, lambda *_: MetricRecord({"x": [1, 2]})))
    fleet.run(app, record(fleet.message_client()))
    assert load(path).rounds[1].metrics.central == {"x": [1.0, 2.0]}


def test_flower_is_left_as_it_was_found():
    gc.collect()
    classes = (Strategy, legacy.Strategy, History, Server, DefaultWorkflow)
    before = [dict(vars(kind)) for kind in classes]
    with pytest.raises(ZeroDivisionError):
        fleet.recorded(lambda grid: fleet.fedavg(grid, 1, lambda *_: 1 / 0))
    assert [dict(vars(kind)) for kind in classes] == before
