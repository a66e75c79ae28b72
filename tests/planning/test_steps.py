import pytest

from tracekit import Trace, plan


def recording(volumes, steps, epochs=1, origin="partial", config=None):
    """`steps` has a list for each round. The batch size is 8, and every turn takes 10 seconds."""
    clients = [
        {"id": str(number), "batch_size": 8, "epochs": epochs, "volume": volume, "origins": {"epochs": origin}}
        for number, volume in enumerate(volumes)
    ]
    rounds = [
        {"round": round, "clients": [{"id": str(n), "steps": count, "seconds": 10} for n, count in enumerate(counts)]}
        for round, counts in enumerate(steps, 1)
    ]
    return Trace(clients, rounds, {"config": config or {}})


def caps(made, round=1):
    return [made.assignment(client, round).steps for client in range(len(made.ids))]


CAPPED = recording([80, 22], [[4, 2], [6, 2], [11, 2]])


def test_each_turn_has_its_recorded_cap_and_any_other_the_clients_median():
    made = plan(CAPPED, rounds=4)
    assert [caps(made, round) for round in (1, 2, 3, 4)] == [[4, 2], [6, 2], [11, 2], [6, 2]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"scale": 3}, [4, 2]),
        ({"batch_size": 2}, [4, 2]),
        ({"clients": 4}, [4, 4, 2, 2]),
        ({"exclude": "epochs"}, [5, 5]),
        ({"epochs": 1}, [None, None]),
        ({"leave": "epochs", "app_values": {}}, [None, None]),
    ],
)
def test_a_cap_belongs_to_the_factor_epochs(settings, expected):
    assert caps(plan(CAPPED, **settings)) == expected


def test_a_dropped_last_batch_is_no_cap():
    assert caps(plan(recording([22], [[4]], epochs=2, origin="inferred"))) == [None]


def test_caps_are_in_the_digest_and_in_a_dry_run():
    assert plan(CAPPED, only="epochs,volume").digest() != plan(CAPPED, only="volume", epochs=1).digest()
    for settings in ({}, {"scale": 0.2}, {"exclude": "epochs"}):
        made = plan(CAPPED, **settings)
        again = plan(made.to_trace())
        assert [caps(again, round) for round in (1, 2, 3)] == [caps(made, round) for round in (1, 2, 3)]


def test_the_clock_counts_the_steps():
    trace = recording([80], [[5]])
    seconds = [plan(trace, **settings).simulated_seconds(1) for settings in ({}, {"scale": 4}, {"epochs": 1})]
    assert seconds == pytest.approx([10, 10, 20])


@pytest.mark.parametrize(
    ("volumes", "steps", "config", "epochs"),
    [
        ([44, 30], [12, 8], {}, 2),
        ([44, 30], [10, 6], {}, 2),
        ([12, 14], [4, 4], {"local-epochs": 2}, 2),
        ([12, 14], [4, 4], {}, 4),
        ([44, 30], [24, 16], {"head-epochs": 2}, 4),
        ([48, 32], [12, 8], {"local-epochs": 4}, 4),
    ],
    ids=["two models", "with drop_last", "told by the config", "only drop_last", "one model", "every other batch"],
)
def test_epochs_that_count_several_models_become_those_of_one(volumes, steps, config, epochs):
    made = plan(recording(volumes, [steps], 4, "inferred", config))
    assert [made.assignment(client, 1).epochs for client in (0, 1)] == [epochs] * 2
    assert caps(made) == [None, None]
