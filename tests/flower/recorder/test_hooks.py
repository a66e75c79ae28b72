"""What a subscriber is told of a server's run."""

from flwr.serverapp.strategy import FedAvg

from tests.flower.recorder import fleet
from tests.flower.recorder.test_app_styles import CallsSuper, legacy_client, with_server_fn, with_strategy
from tracekit_flower.hooks import Subscriber, subscribed


class Listener(Subscriber):
    def __init__(self):
        self.loops, self.steps = [], []

    def loop(self, loop, proceed):
        self.loops.append((type(loop.strategy).__name__, loop.overridden))
        loop.arguments["num_rounds"] = 1
        return proceed()

    def step(self, step, proceed):
        self.steps.append((step.name, step.round, step.phase))
        return proceed()


def heard(server, client):
    with subscribed(listener := Listener()):
        fleet.run(server, client)
    return listener


def test_each_step_comes_with_its_round_and_phase():
    listener = heard(with_strategy(FedAvg, []), fleet.message_client())
    assert listener.loops == [("FedAvg", False)]
    assert listener.steps == [
        ("evaluate_fn", 0, None),
        *((f"{verb}_{phase}", 1, phase) for phase in ("train", "evaluate") for verb in ("configure", "aggregate")),
        ("evaluate_fn", 1, None),
    ]


def test_a_legacy_server_is_followed_too():
    listener = heard(with_server_fn([]), legacy_client())
    assert listener.loops == [("OneOrder", False)]
    assert [step for step in listener.steps if step[2] == "train"] == [
        ("configure_fit", 1, "train"),
        ("aggregate_fit", 1, "train"),
    ]


def test_a_loop_of_the_apps_own_that_calls_flowers_is_two_loops():
    assert heard(with_strategy(CallsSuper, []), fleet.message_client()).loops == [
        ("CallsSuper", True),
        ("CallsSuper", False),
    ]
