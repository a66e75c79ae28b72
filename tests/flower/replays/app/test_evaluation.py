"""Evaluation on the clients: apps that have none, and apps that go their own way."""

import pytest

from tests.fleets import participants
from tests.flower.replays.app.building import (
    CLIENT,
    CLIENTS,
    EVERYONE,
    PLAIN_DATA,
    SERVER,
    build,
    edited,
    logged,
    replay_app,
)
from tracekit import Trace
from tracekit.errors import ReplayError

TURNS = [
    {"id": name, "phase": phase, "seconds": seconds}
    for phase, seconds in (("train", 3), ("evaluate", 2))
    for name in EVERYONE
]
TIMED = Trace(CLIENTS, [{"round": 1, "clients": TURNS}])
ONLY_TRAINS = CLIENT.partition("@app.evaluate()")[0]
NEVER_ASKS = edited(SERVER, "FedAvg(min", "FedAvg(fraction_evaluate=0, min")
EVALUATING = "    _, loader = load_data(context)\n"


@pytest.mark.parametrize(
    ("changes", "statuses", "seconds", "note"),
    [
        ({}, dict.fromkeys(EVERYONE, "ok"), 5, ""),
        ({"server": NEVER_ASKS}, {}, 3, "did not evaluate on its clients in round 1"),
        ({"client": ONLY_TRAINS}, dict.fromkeys(EVERYONE, "error"), 3, "no evaluate function"),
    ],
    ids=["evaluates", "fraction 0", "no function"],
)
def test_evaluation_turns_are_on_the_clock_only_if_the_app_takes_them(
    tmp_path, caplog, changes, statuses, seconds, note
):
    build(tmp_path / "app", **changes)

    result, _ = replay_app(tmp_path, TIMED)

    assert participants(result, "evaluate") == [statuses]
    assert result.rounds[-1].simulated_seconds == pytest.approx(seconds)
    assert [note in record.message for record in caplog.records if record.levelname == "WARNING"] == [True] * bool(note)


def test_an_app_that_evaluates_on_other_samples_than_it_is_given_is_caught(tmp_path):
    stream = """
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*read("data/points.npz"))

        def __len__(self):
            return 900

    loader = DataLoader(Stream(), 100)
"""
    data = edited(PLAIN_DATA, "DataLoader(validation_set, 32)", "None")
    build(tmp_path / "app", data=data, client=edited(CLIENT, EVALUATING, stream))

    with pytest.raises(ReplayError, match=r"(?s)volume did not take effect: .* evaluated on 900 samples.*eval_labels"):
        replay_app(tmp_path)


def test_evaluation_without_a_loader_is_still_on_samples_that_nobody_trains_on(tmp_path, caplog):
    data = edited(PLAIN_DATA, "DataLoader(validation_set, 32)", "[default_collate(list(validation_set))]")
    before, _, after = CLIENT.rpartition("len(loader.dataset)")
    build(tmp_path / "app", data=data, client=f"{before}len(loader[0][1]){after}")

    _, files = replay_app(tmp_path, rounds=1)

    trained, evaluated = ({n for e in logged(files, phase) for n in e["passes"][0]} for phase in ("train", "evaluate"))
    assert (len(trained), len(evaluated), trained & evaluated) == (120, 180, set())
    assert "do not evaluate on their own label mixes" in caplog.text
