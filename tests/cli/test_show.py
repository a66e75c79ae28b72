import json
import math

import pytest

from tests.comparison.examples import curve_trace, fleet
from tracekit import Trace, save
from tracekit.cli.console import out


@pytest.fixture
def show(cli, monkeypatch):
    monkeypatch.setattr(out, "_width", 80)

    def run(trace, *options):
        outcome = cli("show", save(trace, "t.h5", force=True), *options)
        assert outcome.code == 0, outcome.err
        return outcome.out

    return run


def row(printed, start):
    return next(line for line in printed.splitlines() if line.strip().startswith(start)).split()


def test_mixes_are_drawn_without_colour(show):
    clients = [{"id": "a", "label_counts": {"cat": 60, "dog": 30}}, {"id": "b", "label_counts": {"dog": 10}}]
    printed = show(Trace(clients))
    assert row(printed, "client") == ["client", "volume", "cat", "dog", "commonest"]
    assert row(printed, "a ") == ["a", "90", "█" * 7, "▄" * 7, "cat", "67%"]
    assert row(printed, "b ") == ["b", "10", "·", "█" * 7, "dog", "100%"]
    assert "\x1b" not in printed


@pytest.mark.parametrize(("clients", "labels"), [(3, 2), (20, 10), (30, 26), (300, 1000)])
def test_each_client_takes_one_line_of_80_columns(show, clients, labels):
    trace = fleet(clients, [f"a long label's name {i}" for i in range(labels)], rounds=0)
    for client in trace["clients"]:
        client["id"] = f"hospital-of-somewhere-{client['id']}"
    lines = show(Trace(**trace)).splitlines()
    first, last = (next(i for i, line in enumerate(lines) if word in line) for word in ("commonest", "(pooled)"))
    assert last - first - 1 == min(clients, 20)
    assert all(line.rstrip().endswith("%") for line in lines[first + 1 : last])
    assert len(lines) < 60


def test_doubtful_values_and_an_unfinished_run_are_said(show):
    trace = fleet(finished=False)
    trace["clients"][0] |= {"origins": {"label_counts": "partial"}, "changes": [{"round": 2}]}
    trace["rounds"][1]["clients"][0] = {"id": trace["rounds"][1]["clients"][0]["id"], "status": "timeout"}
    printed = show(Trace(**trace))
    for expected in ("Unfinished", "Partial", "label counts (1 client)", "change in later rounds", "timeout"):
        assert expected in printed


def test_targets_and_rounds_are_listed(show):
    rounds = [{"round": n, "simulated_seconds": 100, "metrics": {"central": {"accuracy": n / 4}}} for n in range(1, 4)]
    printed = show(Trace([], rounds), "--target", "accuracy=50%", "--target", "accuracy=0.9", "--by-round")
    assert "≥ 50.00%: reached in round 2, after 3 min 20 s simulated" in printed
    assert "≥ 90.00%: not reached" in printed
    assert row(printed, "3") == ["3", "100", "75.00%"]


def test_a_diverged_curve_is_marked(show):
    printed = show(curve_trace([2, 1, math.nan], "loss"))
    assert row(printed, "central.loss ↓") == ["central.loss", "↓", "█▁!", "1", "2", "NaN"]


def test_users_text_stays_text(show):
    printed = show(Trace([{"id": "[red]\x1b[2J", "label_counts": {"a\nb": 1}}], run={"strategy": ":smile: [b]"}))
    assert r"[red]\x1b[2J" in printed
    assert r"a\nb" in printed
    assert ":smile: [b]" in printed


def test_json_has_each_rounds_alignment(show):
    summary = json.loads(show(Trace(**fleet()), "--json"))
    assert (summary["clients"], summary["rounds"], summary["alignment"]["rounds"]) == (6, 5, [1, 2, 3, 4, 5])


def test_a_trace_with_only_ids_says_what_is_unknown(show):
    assert "Unknown for every client: batch size, epochs, volume, label counts." in show(Trace([{"id": "a"}]))


def test_suppressed_counts_are_shares_of_the_volume_and_hide_what_else_a_client_has(show):
    hidden = {"volume": 100, "min_count": 20, "origins": {"label_counts": "suppressed"}}
    clients = [{"id": "a", "label_counts": {"cat": 80}, **hidden}, {"id": "b", "label_counts": {"cat": 5, "dog": 5}}]
    printed = show(Trace(clients))
    assert row(printed, "a ") == ["a", "100", "█" * 7, "?", "cat", "80%"]
    assert row(printed, "distinct labels") == ["distinct", "labels", "2", "2", "2", "2", "1"]
    assert "110 samples, at least 2 labels" in printed
    assert "Label skew about" in printed
