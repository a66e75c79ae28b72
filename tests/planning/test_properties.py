import math
import pickle
from collections import Counter
from itertools import combinations
from statistics import harmonic_mean, mean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.planning.fleets import counts, data_set, noted, odd_fleets, picked, volumes
from tracekit import Trace, plan, validate
from tracekit.planning import FACTORS
from tracekit.planning.assignments import SamplePool

NAMES = [name for name in FACTORS if name != "learning-rate"]  # These fleets have no rates.
SUBSETS = [subset for size in range(len(NAMES) + 1) for subset in combinations(NAMES, size)]


def half_up(value):
    return math.floor(value + 0.5 + 1e-9)


@settings(max_examples=8)
@given(odd_fleets())
def test_every_subset_of_factors_follows_the_table(trace):
    clients = list(trace.clients)
    pooled = sum((Counter(client.label_counts) for client in clients), Counter())
    batch_size = half_up(harmonic_mean([client.batch_size for client in clients]))
    epochs = half_up(mean(client.epochs for client in clients))
    recorded = [sorted((turn.id, turn.status) for turn in round.clients) for round in trace.rounds]
    for on in SUBSETS:
        made = plan(trace, only=on)
        held, sizes = counts(made), volumes(made)
        assert made.factors == on
        assert sum(sizes.values()) == pooled.total()
        for k, client in enumerate(clients):
            work, size = made.assignment(k, 1), sizes[client.id]
            assert work.batch_size == (client.batch_size if "batch-size" in on else batch_size)
            assert work.epochs == (client.epochs if "epochs" in on else epochs)
            assert abs(size - (client.volume if "volume" in on else pooled.total() / len(clients))) < 1
            mix = Counter(client.label_counts) if "labels" in on and client.volume else pooled
            for label in {*pooled, *held[client.id]}:
                assert abs(held[client.id].get(label, 0) - size * mix[label] / mix.total()) < 1
        for number, turns in enumerate(recorded, 1):
            if "participation" in on:
                assert sorted(picked(made, number)) == turns
            else:
                assert len(set(picked(made, number))) == max(1, half_up(mean(map(len, recorded))))
                assert {status for _, status in picked(made, number)} == {"ok"}
            seconds = made.simulated_seconds(number)
            assert seconds >= 0 if "timing" in on else seconds is None


@given(odd_fleets(), st.sampled_from(SUBSETS), st.sampled_from([3, 60, 5000]))
def test_samples_are_disjoint_while_a_class_lasts_and_then_used_again_evenly(trace, on, supply):
    names = list(trace.clients[0].label_counts)
    made = plan(trace, only=on, classes=data_set(names, supply))
    assert counts(made) == counts(plan(trace, only=on))
    targets = np.repeat(np.arange(len(names)), supply)
    pool, uses = SamplePool(targets, names, made.seed), np.zeros(len(targets), int)
    for k, held in enumerate(counts(made).values()):
        own = np.bincount(pool.indices(made.assignment(k, 1).train), minlength=len(targets))
        assert own.reshape(-1, supply).max(axis=1).tolist() == [math.ceil(held.get(n, 0) / supply) for n in names]
        uses += own
    assert np.ptp(uses.reshape(-1, supply), axis=1).max() <= 1
    again = np.maximum(uses - 1, 0).sum()
    assert noted(made, f"{again:,} of the {uses.sum():,} training samples are used again") == (again > 0)


@given(odd_fleets(), st.sampled_from(SUBSETS), st.sampled_from([None, 3, 11]), st.booleans())
def test_the_order_of_the_traces_clients_does_not_matter(trace, on, clients, distinct):
    options = {"only": on, "clients": clients, "labels": "distinct" if distinct and "labels" in on else None}
    plans = [plan(each, **options) for each in (trace, Trace(list(trace.clients)[::-1], trace.round_table))]
    first, second = (
        (
            {name: (work.train, work.evaluate) for k, name in enumerate(p.ids) for work in [p.assignment(k, 1)]},
            [(sorted(picked(p, number)), p.simulated_seconds(number)) for number in range(1, 7)],
        )
        for p in plans
    )
    assert first == second


@given(odd_fleets(), st.sampled_from(SUBSETS), st.sampled_from([0.01, 1.0]), st.sampled_from([None, 1, 9]))
def test_a_dry_run_is_a_valid_trace_of_what_the_plan_assigns(trace, on, scale, clients):
    made = pickle.loads(pickle.dumps(plan(trace, only=on, scale=scale, clients=clients)))
    dry = made.to_trace()
    assert validate(dry) == []
    assert (dry.run.source, dry.run.factors, dry.run.seed) == ("replay", list(on), made.seed)
    assert {client.id: client.label_counts for client in dry.clients} == counts(made)
    for round in dry.rounds:
        assert [(turn.id, turn.status) for turn in round.clients] == picked(made, round.round)
        assert round.simulated_seconds == pytest.approx(made.simulated_seconds(round.round))


@given(odd_fleets(), st.sampled_from([2, 50, 5000]), st.integers(0, 5))
def test_algorithm_1_meets_every_volume_however_short_the_data_set_is(trace, supply, seed):
    made = plan(trace, labels="distinct", classes=data_set(trace.clients[0].label_counts, supply), seed=seed)
    assert volumes(made) == {client.id: client.volume for client in trace.clients}
