import numpy as np
import pytest

from tests.planning.fleets import fleet, holding, noted, picked
from tracekit import Trace, TracekitError, plan

RATES = {"fast": 0.001, "medium": 0.004, "slow": 0.02, "far": 0.002}
LINKS = {"fast": 0.1, "medium": 0.1, "slow": 0.2, "far": 1.5}


def deployment(epochs, picks, *, seed=0, jitter=0.0, warm_up=0.0):
    """A trace of clients whose time is a known function of their work."""
    generator, rounds, seen = np.random.default_rng(seed), [], set()
    for number, names in enumerate(picks, 1):
        turns = []
        for name in names:
            seconds = RATES[name] * epochs * 100 * (1 + jitter * generator.normal()) + warm_up * (name not in seen)
            turns.append({"id": name, "seconds": seconds, "round_trip_seconds": seconds + LINKS[name]})
            seen.add(name)
        slowest = max(turn["round_trip_seconds"] for turn in turns)
        rounds.append({"round": number, "clients": turns, "seconds": slowest + 0.5})
    return fleet(rounds, **{name: holding({"x": 100}, epochs=epochs, batch_size=10) for name in RATES})


EVERYONE = deployment(2, [list(RATES)] * 3)


def clock(made):
    return [made.simulated_seconds(round) for round in range(1, made.rounds + 1)]


def test_the_same_work_takes_the_recorded_time_of_that_very_round():
    trace = deployment(2, [["fast", "slow"], ["slow", "far"], ["medium"]], jitter=0.2, warm_up=3)
    made = plan(trace)
    assert clock(made) == pytest.approx([round.seconds for round in trace.rounds])
    assert made.turns(2, "train")[0].simulated_seconds == pytest.approx(trace.rounds[1].clients[0].round_trip_seconds)


@pytest.mark.parametrize(("options", "work"), [({"epochs": 6}, 3), ({"scale": 0.5}, 0.5), ({"rounds": 5}, 1)])
def test_compute_time_scales_with_the_work_and_overheads_do_not(options, work):
    made = plan(EVERYONE, **options)
    assert clock(made) == pytest.approx([4 * work + 0.2 + 0.5] * made.rounds)


def test_smaller_batches_take_longer():
    assert clock(plan(EVERYONE, batch_size=2))[0] > clock(plan(EVERYONE))[0] > clock(plan(EVERYONE, batch_size=50))[0]


def test_one_deployment_predicts_another_with_other_epochs_and_participants():
    # "medium" trains once, so its only time has warm-up in it.
    picks = [["fast", "slow"], ["slow", "far"], ["fast", "far"], ["slow", "medium"], ["fast", "slow", "far"]]
    first = deployment(1, picks, jitter=0.03, warm_up=2)
    picks = [["medium", "fast"], ["medium"], ["far"], ["fast", "far"], ["slow"], ["slow", "medium"], ["fast"]]
    second = deployment(5, picks, seed=1, jitter=0.02, warm_up=2)
    assert clock(plan(second, timing_from=first)) == pytest.approx([round.seconds for round in second.rounds], rel=0.1)
    faster = deployment(5, picks)
    assert clock(plan(second, timing_from=faster))[0] == pytest.approx(2.6)


def test_a_deadline_drops_stragglers_and_caps_the_round():
    made = plan(EVERYONE, deadline=1.0)
    assert picked(made, 1) == [("fast", "ok"), ("medium", "ok"), ("slow", "timeout"), ("far", "timeout")]
    assert clock(made) == pytest.approx([1.5] * 3)
    assert clock(plan(EVERYONE, deadline=4.2)) == pytest.approx([4.7] * 3)
    assert {status for _, status in picked(plan(EVERYONE, deadline=4.2, rounds=4), 4)} == {"ok"}


def test_the_wait_for_a_lost_client_belongs_to_its_round_alone():
    waited = {"round": 4, "seconds": 60, "clients": [{"id": "fast", "seconds": 0.2}, {"id": "slow", "status": "lost"}]}
    trace = Trace(EVERYONE.client_table, [*EVERYONE.rounds, waited])
    assert clock(plan(trace))[3] == pytest.approx(60)
    assert clock(plan(trace, deadline=10))[3] == pytest.approx(10.5)
    assert clock(plan(trace, fraction=1))[3] == pytest.approx(4.7)


def test_evaluation_takes_its_time_whether_or_not_its_turns_are_replayed():
    turns = [{"id": "a", "round_trip_seconds": 2}, {"id": "a", "phase": "evaluate", "round_trip_seconds": 1}]
    trace = fleet([{"round": 1, "seconds": 3.5, "clients": turns}], a={"epochs": 1})
    assert clock(plan(trace, epochs=2)) == clock(plan(trace, epochs=2, fraction=1)) == pytest.approx([5.5])
    assert plan(trace).turns(1, "evaluate")[0].simulated_seconds == 1


def test_a_client_that_was_never_timed_gets_the_median_speed():
    made = plan(deployment(1, [["fast", "medium", "slow"]]), fraction=1)
    assert made.turns(1, "train")[3].simulated_seconds == pytest.approx(0.5)
    assert noted(made, "unknown speeds (1 of 4)")


def test_copies_keep_their_sources_speed():
    made = plan(EVERYONE, clients=8)
    times = {made.ids[turn.client]: turn.simulated_seconds for turn in made.turns(2, "train")}
    assert times["slow#2"] == times["slow"] == pytest.approx(4.2)


def test_a_replays_trace_is_timed_by_its_simulated_clock():
    assert clock(plan(plan(EVERYONE).to_trace())) == pytest.approx([4.7] * 3)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (fleet(fast={}), "no clients' training times"),
        (fleet([{"round": 1, "clients": [{"id": "x", "seconds": 1}]}], x={}), "none of this trace's client ids"),
    ],
)
def test_timing_from_a_trace_that_cannot_give_it_is_refused(other, message):
    with pytest.raises(TracekitError, match=message):
        plan(EVERYONE, timing_from=other)
