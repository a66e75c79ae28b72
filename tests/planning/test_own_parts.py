import numpy as np
import pytest

from tests.planning.test_learning_rates import OWN, SOME, multiples, recorded
from tracekit.planning import available_factors


@pytest.mark.parametrize(
    "schedule",
    [lambda round, turn: 1 / round, lambda round, turn: 1 / turn, lambda round, turn: 0.5 if round > 3 else 1],
    ids=["by round", "by turn", "one late drop"],
)
def test_a_schedule_is_taken_out_when_only_some_clients_train(schedule):
    trace = recorded(lambda name, round, turn: OWN[name] * schedule(round, turn), SOME)
    assert multiples(trace, 1) == multiples(trace, 4) == pytest.approx([0.5, 1, 4])


def test_a_late_drop_that_few_clients_live_to_see_is_no_factor():
    trace = recorded(lambda name, round, _: 0.05 if round > 3 else 0.1, ["abc", "cde", "abde", "ab"])
    assert "learning-rate" not in available_factors(trace)


def test_the_parts_of_a_large_fleet_are_found_through_the_rounds_that_its_clients_share():
    generator = np.random.default_rng(0)
    own = dict(zip((f"{number:03}" for number in range(101)), generator.uniform(0.01, 0.1, 101), strict=True))
    picks = [sorted(generator.choice(list(own), 10, replace=False).tolist()) for _ in range(100)]

    found = multiples(recorded(lambda name, round, _: float(own[name] * 0.97**round), picks))

    assert found == pytest.approx(np.array(list(own.values())) / np.median(list(own.values())))
