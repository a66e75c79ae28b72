"""The trace survives what happens to the server and its disk, and the run survives what happens to the recorder."""

import errno
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.flower.recorder import fleet
from tests.format.test_writer import files_of_at_most
from tracekit import TracekitError, load
from tracekit_flower import record
from tracekit_flower.recorder.server.updates import MeanUpdate


def app(rounds=3, each_round=lambda number: None):
    def evaluate(number, arrays):
        each_round(number)
        return fleet.central(number, arrays)

    return fleet.server(lambda grid, context: fleet.fedavg(grid, rounds, evaluate))


def kill(times, folder):
    command = [sys.executable, "-m", "tests.flower.recorder.kills", str(times), str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3000, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stderr
    finished = [int(line) for line in done.stdout.split()]
    assert len(finished) == times and max(finished) > 1
    for number, last in enumerate(finished):
        path = folder / f"{number}.h5"
        if last >= 0 or path.exists():
            trace = load(path)
            assert trace.run.finished is False
            assert [each.round for each in trace.rounds][: last + 1] == list(range(last + 1))
            assert all(each.metrics.central and len(each.clients) == 6 * (each.round > 0) for each in trace.rounds)


def test_kills_lose_no_finished_round(tmp_path):
    kill(6, tmp_path)


@pytest.mark.slow
def test_200_kills_lose_no_finished_round(tmp_path):
    kill(200, tmp_path)


def test_show_validate_and_replay_work_on_a_trace_that_is_being_written(cli, path):
    outcomes = []

    def look(number):
        if number == 3:
            outcomes.extend(
                [cli("validate", path), cli("show", path), cli("replay", path, "--dry-run", "-o", "plan.h5")]
            )

    fleet.run(record(app(3, look), path), record(fleet.message_client()))
    assert [outcome.code for outcome in outcomes] == [0, 0, 0]
    assert "2 rounds" in outcomes[1].out
    planned = {client.id: client.label_counts for client in load("plan.h5").clients}
    assert planned == dict(zip("012", fleet.LABELS, strict=True))


def test_an_unwritable_path_is_logged_once_and_training_goes_on(tmp_path, notes):
    rounds = []
    (tmp_path / "file").touch()
    fleet.run(
        record(app(3, rounds.append), tmp_path / "file" / "trace.h5"), record(fleet.message_client(), announce=False)
    )
    assert rounds == [0, 1, 2, 3]
    assert len(notes) == 1 and "Cannot write the trace" in notes[0]


def test_rounds_that_met_a_full_disk_are_written_once_there_is_room(path, notes, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_and_free(number):
        if number == 1:
            monkeypatch.setattr(os, "fsync", full)
        if number == 4:
            monkeypatch.undo()
        if number == 5:
            assert len(load(path).rounds) == 5

    fleet.run(record(app(5, fill_and_free), path), record(fleet.message_client()))
    trace = load(path)
    fleet.assert_true_clients(trace)
    assert [each.round for each in trace.rounds] == list(range(6))
    assert sum("No space left" in note for note in notes) == 1


@pytest.mark.parametrize(("full_from", "said"), [(0, "No round was saved."), (3, "hold 2 rounds.")])
def test_a_disk_that_stays_full_ends_with_the_number_of_rounds_saved(full_from, said, path, notes):
    with ExitStack() as full:
        fill = app(5, lambda number: number == full_from and full.enter_context(files_of_at_most(1)))
        fleet.run(record(fill, path), record(fleet.message_client(), announce=False))
    assert notes[-1].endswith(said) and len(load(path).rounds) == full_from


def test_a_trace_that_had_to_move_is_named_by_its_new_path(path, notes):
    fleet.run(record(app(2, lambda number: number == 1 and path.write_text("other")), path), fleet.message_client())
    assert notes[-1] == f"The trace is in {path.with_name('trace-2.h5')}"


def test_a_fault_of_the_recorders_own_does_not_stop_training(path, notes, monkeypatch):
    rounds = []
    monkeypatch.setattr(MeanUpdate, "add", lambda *_: 1 / 0)
    fleet.run(record(app(2, rounds.append), path), record(fleet.message_client()))
    assert rounds == [0, 1, 2] and load(path).run.finished
    assert sum("The recorder failed" in note for note in notes) == 1


def test_two_runs_given_one_path_both_keep_their_traces(path, notes):
    for rounds in (1, 2):
        fleet.run(record(app(rounds), path), record(fleet.message_client()))
    second = path.with_name("trace-2.h5")
    assert [len(load(each).rounds) for each in (path, second)] == [2, 3]
    assert f"The trace is in {second}" in notes


def test_a_relative_path_is_that_of_the_folder_where_record_was_called(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recorded = record(app(1), "out/trace.h5")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    fleet.run(recorded, fleet.message_client())
    assert load(tmp_path / "out" / "trace.h5").run.finished


def test_a_recorded_app_inside_a_recording_is_recorded_once(tmp_path):
    fleet.run(record(record(app(1), tmp_path / "inner.h5"), tmp_path / "outer.h5"), record(fleet.message_client()))
    assert [path.name for path in tmp_path.iterdir()] == ["outer.h5"]
    fleet.assert_true_clients(load(tmp_path / "outer.h5"))


def test_strings_of_the_run_config_are_withheld_unless_listed(path):
    recorded = record(app(1), path, keep_config="model, other", dataset="cifar10", workload="resnet")
    fleet.run(recorded, fleet.message_client(), token="s3cret", model="cnn", lr=0.1, on=True, clip=float("inf"))
    run = load(path).run
    assert run.config == {"token": None, "model": "cnn", "lr": 0.1, "on": True, "clip": None}
    assert (run.dataset, run.workload, run.strategy) == ("cifar10", "resnet", "FedAvg")


def test_options_on_the_wrong_side_are_refused(path):
    with pytest.raises(TracekitError, match="client's record"):
        record(app(), path, labels="none")
    with pytest.raises(TracekitError, match="Only the server writes"):
        record(fleet.message_client(), path)
