import os
import shutil
import sys
import tempfile
from importlib import import_module

import numpy as np
import pyarrow
import pytest
import torch
from pyarrow import parquet

from tests.flower.apps.building import CLIENT, SERVER, assert_exact, build, edited, points, replay_app, snapshot
from tracekit.errors import ReplayError
from tracekit_flower.apps.mirror import Mirror
from tracekit_flower.apps.writes import copy_on_write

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
    monkeypatch.setattr("tracekit_flower.apps.mirror._MOST_BYTES", len(BIG) - 1)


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
    import_module("tracekit_flower.replaying.run")  # Some libraries set environment variables as they are imported.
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


def test_a_large_file_that_a_c_library_rewrites_is_left_as_it_was(tmp_path, scratch):
    (app := tmp_path / "app").mkdir()
    (app / "features.parquet").write_bytes(BIG)
    mirror = Mirror(app)

    parquet.write_table(pyarrow.table({"x": [1]}), str(mirror.folder / "features.parquet"))

    assert (app / "features.parquet").read_bytes() == BIG
    assert [parquet.read_table(path).num_rows for path in mirror.collect(tmp_path / "output")] == [1]


def test_truncating_a_linked_file_leaves_the_original(tmp_path, scratch, little_room):
    (app := tmp_path / "app").mkdir()
    (app / "data.bin").write_bytes(BIG)
    mirror = Mirror(app)

    with copy_on_write(mirror.top):
        os.truncate(mirror.folder / "data.bin", 3)

    assert ((mirror.folder / "data.bin").read_bytes(), (app / "data.bin").read_bytes()) == (BIG[:3], BIG)


def test_data_past_the_limit_is_linked_and_not_copied_until_it_is_written(tmp_path, scratch, little_room):
    (app := tmp_path / "app").mkdir()
    (app / "data.bin").write_bytes(BIG)
    (app / "alias").symlink_to(app)
    mirror = Mirror(app)

    with copy_on_write(mirror.top):
        assert (mirror.folder / "data.bin").read_bytes() == BIG
        assert (mirror.folder / "data.bin").is_symlink()
        np.memmap(mirror.folder / "alias/data.bin", mode="r+")[0] = 7
    (output := tmp_path / "output").mkdir()
    (output / "data.bin").write_text("earlier")

    assert [path.read_bytes()[:2] for path in mirror.collect(output)] == [b"\7\0"]
    assert (app / "data.bin").read_bytes() == BIG
    assert (output / "data.bin").read_text() == "earlier"
