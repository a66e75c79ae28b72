"""The edges of the rules. Each rule's plain case is a conformance file."""

import numpy as np
import pytest

from tracekit.format import validate
from tracekit.format.columns import Numbers, Text
from tracekit.format.encoding import complete, shape_of
from tracekit.format.rules import LISTED
from tracekit.format.trace import Trace
from tracekit.schema import Client


def rules(**profile):
    """The rules that a profile breaks, which are the same for a client and for a change."""
    as_client = validate(Trace([{"id": "z", "label_counts": {"x": 9}}, {"id": "a", **profile}]))
    as_change = validate(Trace([{"id": "a", "changes": [{"round": 1}, {"round": 2, **profile}]}]))
    assert [finding.rule for finding in as_client] == [finding.rule for finding in as_change]
    return [finding.rule for finding in as_client]


@pytest.mark.parametrize("prefix", ["", "eval_"])
@pytest.mark.parametrize(
    ("counts", "volume", "may_fall_short", "may_exceed"),
    [
        ("declared", "inferred", False, False),
        ("partial", "declared", True, False),
        ("suppressed", "declared", True, False),
        ("declared", "partial", False, True),
        ("partial", "partial", True, True),
        ("noised", "declared", True, True),
        ("declared", "noised", True, True),
        ("unverified", "declared", True, True),
        ("declared", "unverified", True, True),
    ],
)
def test_label_sum_allows_what_the_origins_explain(prefix, counts, volume, may_fall_short, may_exceed):
    origins = {f"{prefix}label_counts": counts, f"{prefix}volume": volume}
    for total, valid in ((9, may_fall_short), (10, True), (11, may_exceed)):
        profile = {f"{prefix}volume": 10, f"{prefix}label_counts": {"cat": 5, "dog": total - 5}, "origins": origins}
        assert rules(**profile) == ([] if valid else ["label-sum"])


@pytest.mark.parametrize(
    ("profile", "broken"),
    [
        ({"volume": 5}, None),
        ({"volume": 0, "label_counts": {}}, None),
        ({"volume": 5, "label_counts": {}}, "label-sum"),
        ({"volume": 5, "label_counts": {}, "origins": {"eval_label_counts": "noised"}}, "label-sum"),
        ({"volume": 0, "label_counts": dict.fromkeys("abcd", 2**62)}, "label-sum"),
        ({"volume": 2**60 + 1, "label_counts": {"a": 2**60}}, "label-sum"),
        ({"distinct_labels": 1, "label_counts": {"cat": 3, "dog": 0}}, None),
        ({"distinct_labels": 3, "label_counts": {"cat": 3}, "origins": {"label_counts": "suppressed"}}, None),
        ({"distinct_labels": 0, "label_counts": {"cat": 3}, "origins": {"label_counts": "partial"}}, "distinct-labels"),
        ({"distinct_labels": 3, "volume": 2}, "distinct-labels"),
        ({"distinct_labels": 3, "volume": 2, "origins": {"volume": "unverified"}}, None),
        ({"origins": {"volume": "withheld", "custom": "withheld"}}, None),
        ({"volume": 0, "origins": {"volume": "withheld"}}, "withheld"),
        ({"custom": {"x": 1}, "origins": {"custom": "withheld"}}, "withheld"),
        ({"custom": {"x": 1}, "origins": {"custom.x": "withheld"}}, "withheld"),
        ({"custom": {"x": 1}, "origins": {"custom.x": "declared", "custom.y": "withheld"}}, None),
        ({"origins": {"id": "declared"}}, "origin-fields"),
        ({"min_count": 5, "label_counts": {"cat": 5, "dog": 0}, "origins": {"label_counts": "suppressed"}}, None),
        ({"min_count": 5, "eval_label_counts": {"a": 4}, "origins": {"eval_label_counts": "suppressed"}}, "min-count"),
        ({"min_count": 5, "label_counts": {"cat": 4}}, None),
    ],
)
def test_a_profile_s_values_agree_with_each_other(profile, broken):
    assert rules(**profile) == ([broken] if broken else [])


def test_changes_rise_within_a_client_and_entries_are_unique_within_a_round_and_phase():
    clients = [{"id": id, "changes": [{"round": 2}, {"round": 5}]} for id in "ab"]
    turns = [{"id": "b"}, {"id": "a"}, {"id": "a", "phase": "evaluate"}]
    assert validate(Trace(clients, [{"round": number, "clients": turns} for number in (0, 1, 7)])) == []


def test_a_norm_may_be_nan_or_infinite_but_not_negative():
    norms = [float("nan"), float("inf"), -1.0]
    trace = Trace([], [{"round": number, "update_norm": norm} for number, norm in enumerate(norms)])
    assert [(finding.rule, finding.place) for finding in validate(trace)] == [
        ("minimum", "rounds[2].update_norm (round 2)")
    ]


def test_every_finding_is_listed_with_its_place():
    clients = [{"id": "a"}, {"id": "b", "changes": [{"round": 4, "custom": {"x": 1, "y": "\0"}}]}, {"id": "a"}]
    rounds = [{"round": 3}, {"round": 5, "clients": [{"id": "a"}, {"id": "c"}, {"id": "a"}]}]
    assert [(finding.rule, finding.place) for finding in validate(Trace(clients, rounds, {"started": "today"}))] == [
        ("text", "clients[1].changes[0].custom['y'] (client 'b', round 4)"),
        ("start-time", "run.started"),
        ("client-ids", "clients[2].id (client 'a')"),
        ("known-clients", "rounds[1].clients[1].id (round 5, client 'c')"),
        ("one-entry", "rounds[1].clients[2] (round 5, client 'a')"),
    ]


def test_a_million_bad_rows_are_counted_rather_than_listed():
    rows = 1_000_000
    columns = {"id": Text(np.zeros(rows, np.int32), ["a"]), "volume": Numbers(np.full(rows, -1))}
    findings = validate(Trace(complete(shape_of(Client), rows, columns)))
    assert len(findings) == 2 * (LISTED + 1)
    assert sum(finding.count for finding in findings) == 2 * rows - 1
    assert "the first of 999,900 more like this" in str(findings[LISTED])
