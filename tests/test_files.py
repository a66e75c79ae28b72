import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tracekit import files
from tracekit.errors import TracekitError
from tracekit.files import output_path, write_atomically, write_numbered
from tracekit.format import load, save
from tracekit.format.trace import Trace


@pytest.fixture(params=["unnamed files", "named files", "no hard links", "neither"])
def folder(request, tmp_path, monkeypatch):
    """A folder on each kind of file system."""

    def refuse(*_, **__):
        raise PermissionError

    if request.param in ("named files", "neither"):
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    if request.param in ("no hard links", "neither"):
        monkeypatch.setattr(os, "link", refuse)
    return tmp_path


def at_once(monkeypatch, write, count=4):
    """What each of several writers returns or raises, when all have checked the name before any has taken it."""
    barrier, fsync, waited = threading.Barrier(count), os.fsync, threading.local()

    def wait(descriptor):
        if not vars(waited):
            waited.once = barrier.wait(30)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", wait)
    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(write, number) for number in range(count)]
    return [future.exception() or future.result() for future in futures]


def test_of_several_saves_to_one_name_one_wins_and_the_others_are_told(folder, monkeypatch):
    path = folder / "trace.h5"
    results = at_once(monkeypatch, lambda number: save(Trace([{"id": str(number)}]), path))
    assert load(path).ids == [str(results.index(path))]
    assert sum(isinstance(each, TracekitError) and "already exists" in str(each) for each in results) == 3
    assert list(folder.iterdir()) == [path]


def test_numbered_saves_at_once_each_get_a_name(folder, monkeypatch):
    paths = at_once(monkeypatch, lambda number: save(Trace([{"id": str(number)}]), folder / "t.h5", numbered=True))
    assert [load(path).ids for path in paths] == [["0"], ["1"], ["2"], ["3"]]
    assert sorted(path.name for path in folder.iterdir()) == ["t-2.h5", "t-3.h5", "t-4.h5", "t.h5"]


def test_a_file_is_replaced_whole_and_can_be_read_as_any_other(folder):
    path, plain = folder / ("x" * 250), folder / "plain"
    plain.touch()
    write_atomically(path, b"old")
    write_atomically(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode) == (b"new", plain.stat().st_mode)
    assert sorted(folder.iterdir()) == [plain, path]


def test_a_broken_link_and_a_device_are_not_free_names(tmp_path):
    (tmp_path / "a.txt").symlink_to("gone")
    assert write_numbered(tmp_path / "a.txt", b"").name == "a-2.txt"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(TracekitError, match="not a regular file"):
        output_path(tmp_path / "pipe", "trace.h5", force=True)


def test_an_error_names_the_output_and_not_a_temporary_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError) as error:
        write_atomically(tmp_path / "file" / "out.h5", b"")
    assert error.value.filename == str(tmp_path / "file" / "out.h5")


@pytest.mark.parametrize(("command", "name"), [(["synth"], "fleet.h5"), (["report", "in.h5"], "report.html")])
def test_a_command_that_is_overtaken_replaces_nothing(command, name, cli, tmp_path, monkeypatch):
    save(Trace([{"id": "a", "volume": 3}]), tmp_path / "in.h5")
    staged = files._staged

    def overtaken(path, content):
        path.write_text("another's")
        return staged(path, content)

    monkeypatch.setattr(files, "_staged", overtaken)
    outcome = cli(*command)
    assert outcome.code == 0 and f"Wrote {name.replace('.', '-2.')}" in outcome.out + outcome.err
    outcome = cli(*command, "-o", "named")
    assert outcome.code == 2 and "already exists" in outcome.err
    assert (tmp_path / name).read_text() == (tmp_path / "named").read_text() == "another's"


@pytest.mark.parametrize("name", ["study.json", "runs/arm.h5"])
def test_a_report_never_replaces_a_file_of_its_study(name, cli, tmp_path):
    for each in ("study.json", "runs/arm.h5"):
        write_atomically(tmp_path / "study" / each, b"{}")
    assert "is an input" in cli("report", "study", "-o", f"study/{name}", "--force").err


KILLED = """
import os, pathlib, signal
from tracekit.files import write_atomically
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
write_atomically(pathlib.Path("out"), b"new")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has files with no name.")
def test_a_kill_in_the_middle_of_a_write_leaves_nothing_behind(tmp_path):
    (tmp_path / "out").write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out": b"old"}
