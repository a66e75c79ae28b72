import os
import time
from datetime import UTC, datetime

import pytest

from tests.flower.replays.app.building import (
    CLIENT,
    CLIENTS,
    EVERYONE,
    PLAIN_DATA,
    SERVER,
    build,
    edited,
    replay_app,
    snapshot,
)
from tracekit import Trace

START = int(time.time()) - 1000
COUNT = """
    file = Path(f"state/client-{context.node_config['partition-id']}.txt")
    file.parent.mkdir(exist_ok=True)
    turn = int(file.read_text()) + 1 if file.exists() else 1
    file.write_text(str(turn))
    metrics = MetricRecord({"turn": turn, """
COUNTING = CLIENT.replace("\n    metrics = MetricRecord({", COUNT, 1)
RESUME = """
    latest = max(Path("saved").iterdir()) if Path("saved").exists() else None
    Path("found.txt").write_text(str(latest))
    model = Net()"""
STATE = {f"state/client-{number}.txt": 9 for number in range(3)}


def recording(rounds=3):
    """Round n lasts from second 10 (n - 1) to second 10 n."""
    turns = [{"id": name} for name in EVERYONE]
    started = datetime.fromtimestamp(START, UTC).isoformat()
    return Trace(
        CLIENTS,
        [{"round": number + 1, "start": 10 * number, "seconds": 10, "clients": turns} for number in range(rounds)],
        {"source": "deployment", "workload": "my-app", "started": started},
    )


def written_at(app, seconds):
    for name, second in seconds.items():
        (app / name).parent.mkdir(exist_ok=True)
        if not (app / name).exists():
            (app / name).write_text("5")
        os.utime(app / name, (START + second, START + second))


def turns(result):
    return [row.metrics["turn"] for row in result.rounds[-1].clients if row.phase == "train"]


def test_state_is_left_out_and_data_that_was_fetched_in_the_same_round_is_not(tmp_path, caplog):
    caplog.set_level("INFO", "tracekit")
    app = build(tmp_path / "app", client=COUNTING)
    written_at(app, {**STATE, "data/points.npz": 2})
    before = snapshot(app)

    result, _ = replay_app(tmp_path, recording(rounds=1))

    assert turns(result) == [1, 1, 1]
    assert f"without 3 files that the recorded run left behind: {', '.join(STATE)}." in caplog.text
    assert snapshot(app) == before


@pytest.mark.slow
def test_a_server_does_not_resume_from_checkpoints_that_a_short_run_would_not_write(tmp_path):
    app = build(tmp_path / "app", server=edited(SERVER, "\n    model = Net()", RESUME))
    written_at(app, {"saved/round-1.pt": 9, "saved/round-2.pt": 19, "data/points.npz": -50})

    _, files = replay_app(tmp_path, recording(), rounds=1)

    assert (files / "found.txt").read_text() == "None"


@pytest.mark.slow
def test_files_that_the_app_needs_or_only_prepares_stay_however_late_they_were_written(tmp_path, caplog):
    caplog.set_level("INFO", "tracekit")
    prepare = "    if not Path('cache.txt').exists():\n        Path('cache.txt').write_text('5')\n    part ="
    data = edited(PLAIN_DATA, "    part =", f"    Path('settings.txt').read_text()\n{prepare}")
    app = build(tmp_path / "app", client=COUNTING, data=data)
    written_at(app, {**dict.fromkeys(STATE, 29), "settings.txt": 25, "cache.txt": 25, "data/points.npz": 500})

    result, files = replay_app(tmp_path, recording(), rounds=1)

    assert turns(result) == [1, 1, 1]
    assert "without 3 files" in caplog.text
    assert not (files / "cache.txt").exists()


@pytest.mark.slow
def test_state_from_before_the_recorded_run_is_where_the_replay_starts_too(tmp_path):
    app = build(tmp_path / "app", client=COUNTING)
    written_at(app, {**dict.fromkeys(STATE, -5), "data/points.npz": -5})

    assert turns(replay_app(tmp_path, recording(), rounds=1)[0]) == [6, 6, 6]
