"""What the server leaves out of a trace: what differential privacy protects, and norms that are not an update's."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedAvgM

from tests.flower.recorder import fleet
from tracekit import load
from tracekit_flower import record


def norms(trace):
    rounds = [each for each in trace.rounds if each.clients]
    return [each.update_norm for each in rounds] + [entry.update_norm for each in rounds for entry in each.clients]


def is_withheld(trace):
    profiles = [profile for client in trace.clients for profile in (client, *client.changes)]
    labelled = any(each.label_counts or each.eval_label_counts for each in profiles)
    return len(trace.clients) == 3 and not labelled and set(norms(trace)) == {None}


class Noising(FedAvg):
    def __init__(self):
        super().__init__()
        self.noise_multiplier = 1.0


def spent_late(number, arrays):
    return MetricRecord({"epsilon": 2.0} if number == 2 else {"accuracy": 0.5})


def with_setting(grid):
    FedAvg().start(grid, ArrayRecord(fleet.initial()), 2, evaluate_config=ConfigRecord({"sigma": 1.0}))


SIGNS = {
    "dp.sigma": (fleet.fedavg, {"dp.sigma": 1.0}),
    "noise_multiplier": (lambda grid: Noising().start(grid, ArrayRecord(fleet.initial()), 2), {}),
    "metrics.epsilon": (lambda grid: fleet.fedavg(grid, 2, spent_late), {}),
    "config.sigma": (with_setting, {}),
}


@pytest.mark.parametrize("key", SIGNS)
def test_a_setting_that_clients_see_late_or_never_keeps_labels_and_norms_out_of_the_trace(key, path, notes):
    main, config = SIGNS[key]
    fleet.run(record(fleet.server(lambda grid, _: main(grid)), path), record(fleet.message_client()), **config)
    assert is_withheld(load(path))
    assert any(f"{key}', so by default" in note and "--labels exact" in note for note in notes)


def test_the_server_keeps_what_it_is_told_to(path):
    server = record(fleet.server(lambda grid, _: fleet.fedavg(grid)), path, keep_labels=True, keep_update_norms=True)
    fleet.run(server, record(fleet.message_client()), epsilon=1.0)
    fleet.assert_true_clients(load(path))
    assert load(path).rounds[1].update_norm > 0


def test_the_server_keeps_what_a_client_sends_in_full_knowledge(path):
    def main(grid, context):
        FedAvg().start(grid, ArrayRecord(fleet.initial()), 1, train_config=ConfigRecord({"sigma": 1.0}))

    fleet.run(record(fleet.server(main), path), record(fleet.message_client(), labels="exact", update_norms=True))
    fleet.assert_true_clients(load(path))
    assert load(path).rounds[0].update_norm > 0


def test_a_replays_recorder_withholds_nothing():
    fleet.assert_true_clients(fleet.recorded(with_setting, record(fleet.message_client(), labels="exact")).trace)


def step_of(client):
    """Much the same in each round, as real updates are."""
    return (np.random.default_rng(0).normal(size=100) + np.random.default_rng(client + 1).normal(size=100) / 3) / 100


def client_that_returns(what):
    app = ClientApp()

    @app.train()
    def train(message, context):
        (sent,), client = message.content["arrays"].to_numpy_ndarrays(), context.node_config["partition-id"]
        arrays = ArrayRecord([what(sent, step_of(client), client)])
        return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}), reply_to=message)

    return app


def own_strategy(apply, initial):
    class Own(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            (self.model,) = arrays.to_numpy_ndarrays()
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            mean, metrics = super().aggregate_train(server_round, replies)
            return ArrayRecord([apply(self.model, *mean.to_numpy_ndarrays())]), metrics

    return lambda grid: Own(fraction_evaluate=0).start(grid, ArrayRecord([initial]), 2)


def own_loop(apply, initial):
    def main(grid):
        model = initial
        for number in "123":
            replies = grid.send_and_receive(fleet.train_messages(grid.get_node_ids(), [model], group=number))
            model = apply(model, np.mean([each.content["arrays"].to_numpy_ndarrays()[0] for each in replies], axis=0))

    return main


STARTS = {"zeros": np.zeros(100), "random": np.random.default_rng(9).normal(size=100)}
NO_MODELS = {
    "difference": (lambda sent, step, _: step, lambda model, mean: model + mean),
    "negated": (lambda sent, step, _: -step, lambda model, mean: model - mean),
    "gradient": (lambda sent, step, _: -1000 * step, lambda model, mean: model - mean / 1000),
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("server", [own_strategy, own_loop])
@pytest.mark.parametrize("kind", NO_MODELS)
def test_replies_that_are_no_models_leave_no_norm(kind, server, start):
    returned, apply = NO_MODELS[kind]
    trace = fleet.recorded(server(apply, STARTS[start]), record(client_that_returns(returned))).trace
    assert set(norms(trace)) == {None}


def with_momentum(_, initial):
    return lambda grid: FedAvgM(fraction_evaluate=0, server_momentum=0.9).start(grid, ArrayRecord([initial]), 3)


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("rate", [1, 0.5])
@pytest.mark.parametrize("server", [own_strategy, own_loop, with_momentum])
def test_models_keep_their_norms(server, rate, start):
    main = server(lambda model, mean: model + rate * (mean - model), STARTS[start])
    trace = fleet.recorded(main, record(client_that_returns(lambda sent, step, _: sent + step))).trace
    steps = [step_of(client) for client in range(3)]
    for each in trace.rounds:
        assert each.update_norm == pytest.approx(np.linalg.norm(np.mean(steps, axis=0)))
        assert [entry.update_norm for entry in each.clients] == pytest.approx(np.linalg.norm(steps, axis=1))


@pytest.mark.parametrize("attach", [record, lambda app: app], ids=["both halves", "the server half"])
def test_one_difference_among_models_makes_the_rounds_norm_unknown(attach):
    client = client_that_returns(lambda sent, step, client: step + sent * (client > 0))
    main = own_strategy(lambda model, mean: mean, STARTS["random"])
    assert fleet.recorded(main, attach(client)).trace.rounds[0].update_norm is None
