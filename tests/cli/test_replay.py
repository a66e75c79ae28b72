import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import tracekit
from tests.fleets import fleet, holdings, participants
from tracekit_flower.replays import builtin

FASHION = Path("/usr/share/datasets/fashion-mnist")
QUICK = ["--model", "mlp", "--workers", "1"]


@pytest.fixture
def trace(tmp_path):
    return tracekit.save(fleet(["north"], ["south", "007"]), tmp_path / "trace.h5")


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_whole_loop_on_a_real_superlink(cli):
    assert cli("synth", "-o", "fleet.h5", "--clients", 2, "--samples", 600).code == 0
    settings = ["--data", "fashion-mnist", "--model", "mlp", "--rounds", 1, "--fraction", 1]
    deployed = cli("deploy", "fleet.h5", "-o", "trace.h5", *settings)
    assert deployed.code == 0, deployed.err
    assert "Round 1 of 1" in deployed.err
    assert cli("validate", "trace.h5").code == 0
    recorded = tracekit.load("trace.h5")
    assert holdings(recorded) == holdings(tracekit.load("fleet.h5"))

    labels = cli("replay", "trace.h5", "--only", "labels")
    assert "mlp on fashion-mnist" in labels.err
    assert "central.accuracy" in labels.out
    assert cli("diff", "trace.h5", "replay.h5").code == 1

    assert cli("replay", "trace.h5", "--seed", recorded.run.seed).code == 0
    assert participants(tracekit.load("replay-2.h5")) == participants(recorded)
    assert cli("diff", "trace.h5", "replay-2.h5").code == 0


def test_json_says_what_was_replayed_and_on_which_data(cli, trace):
    printed = json.loads(cli("replay", trace, "--only", "labels,volume", "--fraction", 1, "--json", *QUICK).out)
    assert (printed["factors"], printed["dataset"], printed["output"]) == (
        ["volume", "labels"],
        "synthetic",
        "replay.h5",
    )
    assert printed["label_skew"]["result"] == pytest.approx(printed["label_skew"]["trace"])


def test_a_dry_run_writes_the_planned_clients(cli, trace):
    assert cli("replay", trace, "--only", "none", "--epochs", 4, "--dry-run", "-o", "plan.h5").code == 0
    planned = tracekit.load("plan.h5")
    assert {(c.batch_size, c.epochs, c.volume) for c in planned.clients} == {(15, 4, 40)}
    assert not planned.curves


def test_a_clients_exception_is_shown_and_fails_the_command(cli, trace, monkeypatch):
    monkeypatch.setattr(builtin, "train", lambda setup, jobs: 1 / 0)
    outcome = cli("replay", trace, *QUICK)
    assert outcome.code == 1
    assert "Client north failed in round 1" in outcome.err
    assert "ZeroDivisionError" in outcome.err


def test_ctrl_c_leaves_a_valid_partial_trace_and_no_process(trace, tmp_path):
    command = [
        sys.executable,
        "-m",
        "tracekit",
        "replay",
        trace,
        "--model",
        "mlp",
        "--workers",
        "2",
        "--rounds",
        "99999",
    ]
    mark = f"TRACEKIT_TEST_MARK={tmp_path}"
    process = subprocess.Popen(
        ["env", mark, *command], cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True
    )

    def processes():
        found = []
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                found += [environment] * (mark.encode() in environment.read_bytes())
        return found

    def until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    try:
        until(lambda: (tmp_path / "replay.h5").exists() and len(tracekit.load(tmp_path / "replay.h5").rounds) > 3)
        assert len(processes()) > 2
        os.killpg(process.pid, signal.SIGINT)
        notes = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == 130
    assert "Stopped" in notes
    assert "Traceback" not in notes
    assert tracekit.validate(tmp_path / "replay.h5") == []
    assert tracekit.load(tmp_path / "replay.h5").run.finished is False
    until(lambda: not processes())


def test_replays_that_run_at_once_each_keep_a_trace_and_name_it(trace):
    command = [sys.executable, "-m", "tracekit", "replay", trace.name, *QUICK, "--json", "--seed"]
    seeds = (1, 2, 3)
    processes = [subprocess.Popen([*command, str(seed)], cwd=trace.parent, stdout=subprocess.PIPE) for seed in seeds]

    names = [json.loads(process.communicate()[0])["output"] for process in processes]

    assert sorted(names) == ["replay-2.h5", "replay-3.h5", "replay.h5"]
    assert tuple(tracekit.load(trace.with_name(name)).run.seed for name in names) == seeds


@pytest.mark.parametrize("command", ["replay", "deploy"])
def test_force_does_not_replace_the_input(cli, trace, command):
    before = trace.read_bytes()
    Path("alias.h5").symlink_to(trace)

    for source, output in ((trace, trace.name), ("alias.h5", trace)):
        refused = cli(command, source, "-o", output, "--force")
        assert (refused.code, "is an input" in refused.err) == (2, True)
    assert trace.read_bytes() == before


def test_on_a_full_disk_only_the_rounds_that_were_saved_are_counted(trace):
    def little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    command = [sys.executable, "-m", "tracekit", "replay", trace.name, *QUICK, "--rounds", "300"]
    ended = subprocess.run(command, cwd=trace.parent, preexec_fn=little_room, capture_output=True, text=True)

    saved = sum(round.round > 0 for round in tracekit.load(trace.with_name("replay.h5")).rounds)
    assert (ended.returncode, 1 < saved < 300) == (2, True)
    assert f"with {saved} rounds" in ended.stderr
