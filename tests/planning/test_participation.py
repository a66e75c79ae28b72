from collections import Counter

import pytest

from tests.planning.fleets import counts, fleet, holding, noted, picked, schedule
from tracekit import Trace, plan, synth

CLIENTS = {name: holding({name: 10 * size}, epochs=size) for size, name in enumerate("abcd", 1)}
ROUNDS = schedule(["b", "a", ("c", "error")], [], ["a"], [("a", "lost"), "b", "c", ("d", "timeout")])
TRACE = fleet([{"round": 0}, *ROUNDS, {"round": 5}], **CLIENTS)


def test_recorded_turns_are_replayed_with_failures_and_empty_rounds():
    made = plan(TRACE)
    assert made.rounds == 4
    assert [picked(made, round) for round in range(4)] == [
        [],
        [("a", "ok"), ("b", "ok"), ("c", "error")],
        [],
        [("a", "ok")],
    ]
    assert made.turns(1, "evaluate") is None


def test_the_schedule_starts_over_past_its_end():
    made = plan(TRACE, rounds=9)
    assert [picked(made, round) for round in (5, 8, 9)] == [picked(made, round) for round in (1, 4, 1)]
    assert noted(made, "from round 5 it starts over")
    assert not noted(plan(TRACE, rounds=4), "starts over")


def test_rounds_that_the_trace_leaves_out_are_sampled():
    made = plan(fleet([ROUNDS[0], ROUNDS[2]], **CLIENTS))
    assert len(picked(made, 2)) == 2
    assert noted(made, "leaves out 1 of the rounds")


def test_evaluation_turns_are_replayed_only_with_participation():
    rounds = [{"round": 1, "clients": [{"id": "a"}, {"id": "c", "phase": "evaluate", "status": "error"}]}, ROUNDS[2]]
    trace = fleet(rounds, **CLIENTS)
    assert [picked(plan(trace), round, "evaluate") for round in (1, 3)] == [[("c", "error")], []]
    assert plan(trace, exclude="participation").turns(1, "evaluate") is None


def test_sampling_is_seeded_and_fair():
    made = plan(TRACE, exclude="participation")
    draws = [tuple(picked(made, round)) for round in range(1, 401)]
    assert {len(draw) for draw in draws} == {2}
    assert all(160 < times < 240 for times in Counter(turn for draw in draws for turn in draw).values())
    for seed, same in ((made.seed, True), (99, False)):
        other = plan(TRACE, only="none", seed=seed)
        assert ([tuple(picked(other, round)) for round in range(1, 21)] == draws[:20]) == same


@pytest.mark.parametrize(
    ("clients", "fraction", "size"), [(20, None, 10), (1, None, 1), (100, 0.29, 29), (5, 0.01, 1), (5, 1, 5)]
)
def test_a_fraction_is_sampled_and_it_is_half_for_a_trace_with_no_rounds(clients, fraction, size):
    assert len(picked(plan(synth(clients), fraction=fraction), 1)) == size


def test_a_trace_with_metrics_alone_gives_its_number_of_rounds():
    assert plan(fleet([{"round": 7, "metrics": {"central": {"loss": 1.0}}}], **CLIENTS)).rounds == 7


def test_a_runs_seed_gives_its_samples_again_though_some_clients_never_trained():
    first = plan(synth(), rounds=2, fraction=0.2)
    dry = first.to_trace()
    seen = {turn.id for round in dry.rounds for turn in round.clients}
    recorded = Trace([client if client.id in seen else {"id": client.id} for client in dry.clients], dry.round_table)
    second = plan(recorded, seed=first.seed)
    for round in (1, 2):
        assert second.turns(round) == first.turns(round)
        for turn in first.turns(round):
            assert second.assignment(turn.client, round).train == first.assignment(turn.client, round).train


def test_a_larger_fleet_copies_whole_clients_with_their_turns():
    made = plan(TRACE, clients=10)
    assert len(set(made.ids)) == 10
    assert sorted(Counter(name[0] for name in made.ids).values()) == [2, 2, 3, 3]
    for k, name in enumerate(made.ids):
        source = CLIENTS[name[0]]
        assert (counts(made)[name], made.assignment(k, 1).epochs) == (source["label_counts"], source["epochs"])
    statuses = {"a": "ok", "b": "ok", "c": "error"}
    assert picked(made, 1) == [(name, statuses[name[0]]) for name in made.ids if name[0] in statuses]
    assert len(picked(plan(TRACE, clients=10, only="none"), 1)) == 5


def test_a_smaller_fleet_is_a_seeded_subset():
    fleets = {tuple(plan(TRACE, clients=2, seed=seed).ids) for seed in range(8)}
    assert len(fleets) > 1
    assert all(len(set(ids)) == 2 and set(ids) <= set("abcd") for ids in fleets)


def test_copies_never_take_an_id_that_is_in_use():
    assert len(set(plan(Trace([{"id": "a"}, {"id": "a#2"}, {"id": "a#"}]), clients=9).ids)) == 9


def test_training_in_round_0_is_not_dropped_in_silence():
    trace = Trace([{"id": "a"}], [{"round": number, "clients": [{"id": "a"}]} for number in (0, 1)])
    assert any("1 training turn in it cannot be replayed" in note for note in plan(trace).notes)
