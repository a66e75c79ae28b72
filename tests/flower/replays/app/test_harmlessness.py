import os
import shutil
import signal
import subprocess
import sys
import tempfile
from importlib import import_module

import h5py
import numpy as np
import pytest
import torch

from tests.flower.engines.apps import wait_for
from tests.flower.replays.app.building import (
    CLIENT,
    FLEET,
    LOOPS,
    SERVER,
    assert_exact,
    build,
    edited,
    points,
    replay_app,
    snapshot,
)
from tracekit import load, save
from tracekit.errors import ReplayError, TracekitError

BIG, SMALLER = bytes(2 << 20), bytes(3 << 19)
WRITING = """
    import os, subprocess, sys
    import h5py
    Path("results/scores.csv").write_text("new")
    with open("results/big.txt", "a") as file:
        file.write("more")
    h5py.File("weights.h5", "w").close()
    subprocess.run("echo more >> notes.txt", shell=True, check=True)
    (Path(__file__).resolve().parent / "beside.txt").write_text("new")
    os.remove("old.txt")
    os.environ["LEFT_BY_THE_APP"] = "1"
    sys.path.append("left by the app")
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def little_room(monkeypatch):
    """A mirror copies small files and at most one of SMALLER's size. BIG ones stay links."""
    monkeypatch.setattr("tracekit_flower.confinement.mirror.MOST_BYTES", len(BIG) - 1)


def test_what_the_app_writes_lands_in_the_replays_folder_and_nothing_else_changes(
    tmp_path, scratch, little_room, capfd
):
    app = build(tmp_path / "app", server=edited(SERVER, "    model = Net()\n", f"{WRITING}    model = Net()\n"))
    (app / "results").mkdir()
    for name, content in {"final_model.pt": BIG, "results/big.txt": BIG, "weights.h5": SMALLER}.items():
        (app / name).write_bytes(content)
    (app / "data.bin").write_bytes(SMALLER[1:])
    for name in ("notes.txt", "old.txt", "results/scores.csv"):
        (app / name).write_text("old\n")
    import_module("tracekit_flower.replays.run")  # Some libraries set environment variables as they are imported.
    before = snapshot(app), os.getcwd(), list(sys.path), dict(os.environ), torch.get_rng_state().tolist()  # noqa: PTH109

    result, files = replay_app(tmp_path)

    assert (snapshot(app), os.getcwd(), sys.path, dict(os.environ), torch.get_rng_state().tolist()) == before  # noqa: PTH109
    assert not [name for name in sys.modules if name.startswith("my_app")]
    assert_exact(result, files)
    assert {str(name) for name, content in snapshot(files).items() if content} == {
        *("first_model.pt", "final_model.pt", "log.jsonl", "weights.h5", "notes.txt"),
        *("results/scores.csv", "results/big.txt", "my_app/beside.txt"),
    }
    assert torch.load(files / "final_model.pt").keys() == {"weight", "bias"}
    assert (files / "results/big.txt").read_bytes() == BIG + b"more"
    assert (files / "notes.txt").read_text() == "old\nmore\n"
    assert not list(scratch.glob("tracekit-app-*"))
    assert capfd.readouterr().out == ""


def test_the_files_of_a_server_that_fails_are_kept_and_its_error_shows_its_line(tmp_path, scratch):
    build(tmp_path / "app", server=edited(SERVER, 'print("Saving the model")', "1 / 0"))

    with pytest.raises(ReplayError, match=r"(?s)server failed.*app/my_app/server_app\.py.*ZeroDivisionError"):
        replay_app(tmp_path)

    assert (tmp_path / "run-files/first_model.pt").exists()
    assert not list(scratch.glob("tracekit-app-*"))


def test_two_apps_with_one_package_name_are_replayed_in_one_process(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_app", callers := object())
    for name in ("a", "b"):
        build(tmp_path / name, server=edited(SERVER, "first_model", name), client=CLIENT.replace('"loss"', f'"{name}"'))

        result, files = replay_app(tmp_path, name=name, app=tmp_path / name, rounds=1)

        assert (files / f"{name}.pt").exists()
        assert list(result.rounds[-1].metrics.train) == [name]
    assert sys.modules["my_app"] is callers


def test_data_beside_the_app_resolves_and_the_search_for_it_leaves_no_line_in_the_apps_log(tmp_path, monkeypatch):
    client = edited(CLIENT, "    loader, _ =", '    print("called", file=CALLS)\n    loader, _ =')
    build(tmp_path / "app", client=f'{client}CALLS = open("calls.txt", "a")')
    monkeypatch.setattr("shutil.move", shutil.copy)  # As between two file systems.
    x, y = points(800)
    np.savez(tmp_path / "beside.npz", x=x, y=y)

    result, files = replay_app(tmp_path, run_config={"data-path": "../beside.npz"})

    assert_exact(result, files)
    assert (files / "calls.txt").read_text() == "called\n" * 6


def test_trackers_run_offline_whatever_the_app_asks_for(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    starting = "    import wandb\n    wandb.init(mode='online')\n    model = Net()\n"
    app = build(tmp_path / "app", server=edited(SERVER, "    model = Net()\n", starting))
    (app / "wandb.py").write_text(
        "import os, pathlib\n"
        "def init(mode):\n"
        "    pathlib.Path(os.environ['WANDB_DIR'], 'modes').write_text(f\"{mode} {os.environ['WANDB_MODE']}\")\n"
    )

    _, files = replay_app(tmp_path, rounds=1)

    assert (files / "modes").read_text() == "offline offline"
    assert os.environ["WANDB_MODE"] == "online"


def test_a_tracker_that_only_a_library_imports_runs_offline_too(tmp_path, monkeypatch):
    (library := tmp_path / "library").mkdir()
    (library / "wandb.py").write_text("def init(mode):\n    open('modes', 'a').write(mode + ' ')\n")
    (library / "trainer.py").write_text("def fit():\n    import wandb\n    wandb.init(mode='online')\n")
    monkeypatch.syspath_prepend(library)
    fitting = "    import trainer\n    trainer.fit()\n    config ="
    build(tmp_path / "app", client=edited(CLIENT, "    config =", fitting))

    _, files = replay_app(tmp_path, rounds=1)

    assert (files / "modes").read_text() == "offline " * 3


SETTLING = """
import os
os.chdir("data")
os.environ.setdefault("RESULTS", os.path.abspath("../log.jsonl"))
"""


def test_the_folder_and_the_variables_that_a_rehearsal_sets_are_its_own(tmp_path):
    loops = SETTLING + edited(LOOPS, 'open("log.jsonl", "a")', 'open(os.environ["RESULTS"], "a")')
    build(tmp_path / "app", loops=f"{loops}Path('imported').touch()\n")

    assert_exact(*replay_app(tmp_path, run_config="data-path='points.npz'"))


def test_an_app_that_records_itself_writes_no_second_trace_and_is_still_verified(tmp_path):
    recording = "from tracekit_flower import record\napp = record(app, {})\n"
    second = tmp_path / "second.h5"
    build(
        tmp_path / "app",
        server=SERVER + recording.format(repr(str(second))),
        client=CLIENT + recording.format("labels='none'"),
    )

    assert_exact(*replay_app(tmp_path))
    assert sorted(path.name for path in tmp_path.rglob("*.h5")) == ["run.h5"]


def users_files(tmp_path):
    """Files beside the app, far from it, and behind a link in it."""
    for name in ("checkpoints/best.pt", "elsewhere/best.pt", "scratch-disk/scores.h5"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("a week of training")
    (tmp_path / "app/output").symlink_to(tmp_path / "scratch-disk")
    return lambda: [snapshot(tmp_path / name) for name in ("checkpoints", "elsewhere", "scratch-disk", "app")]


def test_files_beside_the_app_and_behind_its_links_are_kept_from_its_server_and_its_clients(tmp_path):
    server = edited(SERVER, '"final_model.pt"', '"../checkpoints/best.pt"')
    saving = '    import h5py\n    h5py.File("output/scores.h5", "w").close()\n    loader, _ ='
    build(tmp_path / "app", server=server, client=edited(CLIENT, "    loader, _ =", saving))
    look = users_files(tmp_path)
    before = look()

    result, files = replay_app(tmp_path)

    assert look() == before
    assert_exact(result, files)
    assert torch.load(files / "outside/checkpoints/best.pt").keys() == {"weight", "bias"}
    assert h5py.is_hdf5(files / "output/scores.h5")


def test_a_write_to_an_absolute_path_stops_the_replay_unless_it_is_allowed(tmp_path, cli):
    best = tmp_path / "elsewhere/best.pt"
    build(tmp_path / "app", server=edited(SERVER, '"final_model.pt"', repr(str(best))))
    look = users_files(tmp_path)
    before = look()
    save(FLEET, "fleet.h5")

    stopped = cli("replay", "fleet.h5", "--app", "app", "--workers", 1)
    assert (stopped.code, look()) == (1, before)
    assert f"--allow-write {best}" in stopped.err

    assert cli("replay", "fleet.h5", "--app", "app", "--workers", 1, "--allow-write", best).code == 0
    assert torch.load(best).keys() == {"weight", "bias"}


def test_a_refused_write_that_a_client_ignores_ends_the_replay_with_its_round(tmp_path):
    best = tmp_path / "elsewhere/best.pt"
    writing = f"    import os\n    os.system('echo lost > {best}')\n    metrics ="
    build(tmp_path / "app", client=edited(CLIENT, "    metrics =", writing))
    users_files(tmp_path)

    with pytest.raises(ReplayError, match=f"--allow-write {best}"):
        replay_app(tmp_path, rounds=5)

    assert best.read_text() == "a week of training"
    assert [round.round for round in load(tmp_path / "run.h5").rounds] == [1]


def test_none_of_the_apps_code_runs_in_the_caller(tmp_path):
    noting = f"import os\nopen('{tmp_path}/processes/' + str(os.getpid()), 'w').close()\n"
    build(tmp_path / "app", loops=noting + LOOPS)
    (processes := tmp_path / "processes").mkdir()

    replay_app(tmp_path, rounds=1, allow_write=processes)

    assert len(list(processes.iterdir())) == 3  # The rehearsal, the server and the worker.
    assert not (processes / str(os.getpid())).exists()


def test_a_system_that_cannot_confine_says_what_it_cannot_stop(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tracekit_flower.confinement.seccomp.can_watch", lambda process: False)
    best = tmp_path / "elsewhere/best.pt"
    saving = f"    torch.save(model.state_dict(), '{best}')\n    metrics ="
    build(tmp_path / "app", client=edited(CLIENT, "    metrics =", saving))
    users_files(tmp_path)

    with pytest.raises(ReplayError, match=f"--allow-write {best}"):
        replay_app(tmp_path)

    assert best.read_text() == "a week of training"
    assert "programs that the app starts, can still change your files" in caplog.text


def test_a_server_that_dies_is_an_error_and_its_rounds_and_files_are_kept(tmp_path):
    build(tmp_path / "app", server=edited(SERVER, 'print("Saving the model")', "import os; os._exit(9)"))

    with pytest.raises(ReplayError, match="process died"):
        replay_app(tmp_path)

    assert load(tmp_path / "run.h5").rounds[0].clients
    assert (tmp_path / "run-files/first_model.pt").exists()


@pytest.mark.parametrize(
    "ending", [signal.SIGTERM, *(pytest.param(it, marks=pytest.mark.slow) for it in (signal.SIGINT, signal.SIGKILL))]
)
def test_a_replay_that_is_ended_keeps_its_rounds_and_leaves_no_copy_of_the_data(tmp_path, scratch, ending):
    build(tmp_path / "app")
    save(FLEET, tmp_path / "fleet.h5")
    command = [sys.executable, "-m", "tracekit", "replay", "fleet.h5", "--app", "app", "--rounds", "10000"]
    with subprocess.Popen(command, cwd=tmp_path, env={**os.environ, "TMPDIR": str(scratch)}) as process:
        try:
            wait_for(lambda: (tmp_path / "replay.h5").exists() and load(tmp_path / "replay.h5").rounds)
            assert list(scratch.glob("*/root/**/app/data/points.npz"))
        finally:
            process.send_signal(ending)
    if ending == signal.SIGKILL:
        wait_for(lambda: not list(scratch.glob("tracekit-app-*")))

    assert process.returncode == (-ending if ending == signal.SIGKILL else 128 + ending)
    assert not list(scratch.glob("tracekit-app-*"))
    assert load(tmp_path / "replay.h5").rounds


def test_a_fleet_that_is_too_large_is_refused_before_the_app_is_loaded(tmp_path):
    build(tmp_path / "app", loops="1 / 0")

    with pytest.raises(TracekitError, match="Lower --scale"):
        replay_app(tmp_path, scale=1e6)


@pytest.mark.parametrize("output", ["app/data/points.npz", "app/pyproject.toml", "nodes.toml"])
def test_force_replaces_nothing_that_the_app_may_read(tmp_path, cli, output):
    build(tmp_path / "app")
    save(FLEET, "fleet.h5")
    (tmp_path / "nodes.toml").write_text("site = 1")
    before = snapshot(tmp_path)

    refused = cli("replay", "fleet.h5", "--app", "app", "--node-config", "nodes.toml", "-o", output, "--force")

    assert (refused.code, "an input of this command" in refused.err, snapshot(tmp_path)) == (2, True, before)


COUNTING = """
    Path("state").mkdir(exist_ok=True)
    turns = Path(f"state/{context.node_config['partition-id']}")
    turns.write_text(str(int(turns.read_text()) + 1) if turns.exists() else "1")
    if not Path("../downloads/set/part").exists():
        Path("../downloads/set").mkdir()
        Path("../downloads/set/part").write_bytes(bytes(1 << 20))
        Path("../downloads/set/by").write_text(str(context.node_config["num-partitions"]))
    loader, _ ="""


def test_a_rehearsal_is_no_turn_of_a_client_that_keeps_state_in_files_but_its_download_is_kept(tmp_path):
    build(tmp_path / "app", client=edited(CLIENT, "\n    loader, _ =", COUNTING))
    (tmp_path / "downloads").mkdir()

    result, files = replay_app(tmp_path, workers=2)

    assert_exact(result, files)
    assert [(files / "state" / name).read_text() for name in "012"] == ["2", "2", "2"]
    assert (files / "outside/downloads/set/by").read_text() == "1"  # The rehearsal, as the only partition.
    assert not list((tmp_path / "downloads").iterdir())
