from collections import Counter

import pytest

from tracekit import load, synth, validate
from tracekit.statistics import label_skew


def test_the_default_fleet_is_the_thesis_one():
    trace = synth()
    assert validate(trace) == []
    assert (trace.run.source, trace.run.dataset, trace.ids) == ("synthetic", None, [str(k) for k in range(20)])
    assert sum((Counter(c.label_counts) for c in trace.clients), Counter()) == {str(k): 5000 for k in range(10)}
    assert {client.batch_size for client in trace.clients} == {16, 32, 64, 128}
    assert {client.epochs for client in trace.clients} == {1, 3, 5, 7}


def test_the_seed_decides_the_fleet():
    assert synth(seed=3) == synth(seed=3)
    assert synth(seed=3).client_table.read() != synth(seed=4).client_table.read()


def test_the_skew_is_that_of_the_thesis_fleets():
    assert sum(label_skew(synth(seed=seed)) for seed in range(100)) / 100 == pytest.approx(0.5, abs=0.02)


def test_a_smaller_alpha_gives_more_skew():
    skews = [label_skew(synth(alpha=alpha)) for alpha in (0.05, 0.5, 100)]
    assert skews[0] > 0.65 > skews[1] > 0.35 > 0.15 > skews[2]


@pytest.mark.parametrize(
    ("clients", "alpha", "samples", "classes"),
    [(1, 0.5, 1, 1), (50, 1e-9, 50, 3), (200, 0.01, 1003, 10), (3, 1e9, 7, 7)],
)
def test_no_client_is_empty_and_classes_are_equal_at_the_extremes(clients, alpha, samples, classes):
    trace = synth(clients, alpha, samples, classes)
    totals = sum((Counter(client.label_counts) for client in trace.clients), Counter())
    assert validate(trace) == []
    assert min(client.volume for client in trace.clients) >= 1
    assert (totals.total(), len(totals)) == (samples, classes)
    assert max(totals.values()) - min(totals.values()) <= 1


def test_the_command_writes_the_fleet_and_overwrites_nothing(cli):
    made = cli("synth", "-o", "t.h5", "--clients", 3, "--samples", 90, "--classes", 2, "--alpha", 1, "--seed", 5)
    assert (made.code, "3 clients" in made.out) == (0, True)
    assert cli("synth", "-o", "t.h5").code == 2
    assert load("t.h5") == synth(3, 1, 90, 2, 5)
    assert "fleet.h5" in cli("synth").out
    assert "fleet-2.h5" in cli("synth").out


@pytest.mark.parametrize(
    "arguments",
    [("--alpha", 0), ("--alpha", "nan"), ("--clients", 0), ("--samples", 5), ("--seed", -1), ("--classes", 0)],
)
def test_a_bad_number_names_its_flag(cli, arguments):
    refused = cli("synth", *arguments)
    assert (refused.code, arguments[0] in refused.err) == (2, True)
