import copy
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.comparison.examples import fleet
from tracekit.comparison import diff
from tracekit.format.trace import Trace


def edited(edit):
    before, after = fleet(), fleet()
    edit(after)
    return diff(Trace(**before), Trace(**after))


def first_row(trace):
    return trace["rounds"][1]["clients"][0]


@pytest.mark.parametrize(
    ("what", "edit"),
    [
        ("batch_size", lambda t: t["clients"][2].update(batch_size=7)),
        ("epochs", lambda t: t["clients"][2].update(epochs=None)),
        ("label_counts", lambda t: t["clients"][2].update(label_counts={"emu": t["clients"][2]["volume"]})),
        ("eval_label_counts", lambda t: t["clients"][2].update(eval_label_counts={})),
        ("optimizer", lambda t: t["clients"][2].update(optimizer="SGD")),
        ("custom", lambda t: t["clients"][2].update(custom={"battery": 0})),
        (
            "volume",
            lambda t: t["clients"][2].update(changes=[_profile(t["clients"][2]) | {"round": 3, "volume": None}]),
        ),
        ("clients only in B", lambda t: t["clients"].append({"id": "new"})),
        ("rounds only in A", lambda t: t["rounds"].pop()),
        ("picked only in A", lambda t: t["rounds"][1]["clients"].pop()),
        ("status", lambda t: first_row(t).update(status="lost")),
        ("aggregation weight", lambda t: first_row(t).update(weight=1)),
        ("client metric loss", lambda t: first_row(t).update(metrics={"loss": [1.0]})),
        ("central.loss", lambda t: t["rounds"][2]["metrics"]["central"].update(loss=math.nan)),
        ("train.recall", lambda t: t["rounds"][2]["metrics"].update(train={"recall": [0.5]})),
    ],
)
def test_one_edit_is_one_named_difference(what, edit):
    found = edited(edit)
    assert not found.same
    assert [(difference.what, difference.count) for difference in found.differences] == [(what, 1)]


def _profile(client):
    return {key: value for key, value in client.items() if key not in ("id", "changes")}


def test_order_clocks_bytes_origins_and_provenance_do_not_count():
    def edit(trace):
        trace["run"] |= {"source": "replay", "seed": 9}
        trace["clients"].reverse()
        for client in trace["clients"]:
            client["label_counts"] = {"emu": 0, **dict(reversed(client["label_counts"].items()))}
            client["changes"] = [{**_profile(client), "round": 2, "origins": {"volume": "declared"}}]
        for round_ in trace["rounds"][1:]:
            round_ |= {"seconds": 1, "start": 0, "nodes_online": 3}
            round_["clients"] = [row | {"seconds": 0, "bytes_up": 1} for row in reversed(round_["clients"])]

    found = edited(edit)
    assert found.same
    assert found.participation["train"].overlap == 1
    assert found.clients.mix_distance.max == 0
    assert set(found.provenance) == {"source", "seed"}


def test_a_difference_says_where_and_what():
    a = Trace([{"id": "x", "label_counts": {"cat": 1}, "changes": [{"round": 4, "label_counts": {"cat": 2}}]}])
    b = Trace([{"id": "x", "label_counts": {"cat": 1}}])
    assert diff(a, b).differences[0].example == "client x from round 4: 'cat' is 2 in A, 1 in B"


def test_lists_name_the_first_item_that_differs():
    a, b = (Trace([], [{"round": 1, "metrics": {"central": {"m": [math.nan, x]}}}]) for x in (1.0, 2.0))
    assert diff(a, b).differences[0].example == "round 1: item 1 is 1.0 in A, 2.0 in B"


def test_hundreds_of_differing_metrics_are_counted_in_a_short_list():
    a, b = (Trace([], [{"round": 1, "metrics": {"central": {f"m{i}": x for i in range(300)}}}]) for x in (1.0, 2.0))
    differences = diff(a, b).differences
    assert (len(differences), differences[-1].what) == (21, "280 more")


def test_mix_distances_are_total_variation():
    a = Trace([{"id": "x", "label_counts": {"cat": 3, "dog": 1}}, {"id": "y", "label_counts": {"dog": 4}}])
    b = Trace([{"id": "y", "label_counts": {"owl": 4}}, {"id": "x", "label_counts": {"dog": 2, "cat": 2}}])
    clients = diff(a, b).clients
    assert (clients.mix_distance.min, clients.mix_distance.max) == (0.25, 1)
    assert clients.pooled_distance == 0.5
    assert (clients.label_skew.a, clients.label_skew.b) == (0.375, 0.5)


def test_fleets_with_other_ids_are_compared_as_distributions():
    a = Trace([{"id": f"a{i}", "epochs": epochs, "batch_size": 8} for i, epochs in enumerate([1, 3])])
    b = Trace([{"id": f"b{i}", "epochs": epochs, "batch_size": 8} for i, epochs in enumerate([7, 7, 1, 1])])
    found = diff(a, b)
    assert (found.same, found.clients.matched, found.clients.mix_distance) == (False, 0, None)
    assert {name: value.distance for name, value in found.clients.values.items()} == {"batch_size": 0, "epochs": 2}


def test_overlap_is_the_share_of_picks_that_both_made_in_shared_rounds():
    def run(*picks):
        rounds = [{"round": r, "clients": [{"id": i} for i in ids]} for r, ids in enumerate(picks, 1)]
        return Trace([{"id": i} for i in "abc"], rounds)

    assert diff(run("ab", "ab", "c"), run("ba", "bc")).participation["train"].overlap == 3 / 5


NUMBERS = st.sampled_from([0.0, 1.0, math.nan])
METRICS = st.dictionaries(st.sampled_from("mn"), NUMBERS | st.lists(NUMBERS, max_size=2), max_size=2)
PROFILES = st.fixed_dictionaries(
    {
        "epochs": st.sampled_from([None, 0, 1]),
        "label_counts": st.none() | st.dictionaries(st.sampled_from("xy"), st.integers(0, 1)),
    }
)
HISTORIES = st.tuples(PROFILES, st.dictionaries(st.integers(1, 3), PROFILES, max_size=2))
RUNS = st.fixed_dictionaries(
    {
        "clients": st.fixed_dictionaries(dict.fromkeys("abc", HISTORIES)),
        "rounds": st.fixed_dictionaries(
            dict.fromkeys((1, 2), st.tuples(METRICS, st.dictionaries(st.sampled_from("abc"), METRICS)))
        ),
    }
)


def build(run, order):
    clients = [
        {"id": name, **first, "changes": [{"round": r, **changes[r]} for r in sorted(changes)]}
        for name, (first, changes) in run["clients"].items()
    ]
    rounds = [
        {"round": r, "metrics": {"train": own}, "clients": [{"id": i, "metrics": m} for i, m in rows.items()][::order]}
        for r, (own, rows) in sorted(run["rounds"].items())
    ]
    return Trace(clients[::order], rounds)


def meaning(run):
    """All that counts, written out the slow way."""
    profiles = {}
    for name, (profile, changes) in run["clients"].items():
        for number in range(4):
            profile = changes.get(number, profile)
            counts = profile["label_counts"]
            profiles[f"{name}{number}"] = [profile["epochs"], counts and {k: n for k, n in counts.items() if n}]
    return json.dumps([profiles, run["rounds"]], sort_keys=True)


@settings(max_examples=120)
@given(RUNS, RUNS, st.sampled_from([("clients", "a"), ("clients", "b"), ("rounds", 1), ("rounds", 2)]))
def test_same_agrees_with_a_comparison_row_by_row(run, donor, place):
    other = copy.deepcopy(run)
    other[place[0]][place[1]] = donor[place[0]][place[1]]
    assert diff(build(run, 1), build(other, -1)).same == (meaning(run) == meaning(other))
