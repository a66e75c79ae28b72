"""Every way to write, by every way to reach a file."""

import os
import signal
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import h5py
import pytest

from tracekit.errors import ReplayError
from tracekit_flower.confinement import mirror as mirrors
from tracekit_flower.confinement import seccomp
from tracekit_flower.confinement.mirror import Mirror
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.confinement.sandbox import Sandbox
from tracekit_flower.confinement.seccomp import can_watch

IMPORTS = "import os, shutil, sqlite3, subprocess, tempfile, h5py, numpy; from pathlib import Path\n"
# Each changes the file `path`, and Python can see it.
SEEN = {
    "open": "open(path, 'w').write('new')",
    "append": "open(path, 'a').write('new')",
    "descriptor": "os.write(os.open(path, os.O_WRONLY), b'new')",
    "memmap": "numpy.memmap(path, mode='r+')[0] = 7",
    "truncate": "os.truncate(path, 1)",
    "replace": "open('new', 'w').write('new'); os.replace('new', path)",
    "copy": "open('new', 'w').write('new'); shutil.copy('new', path); os.remove('new')",
    "touch": "os.utime(path, (1, 1))",
    "h5py": "h5py.File(path, 'w').close()",
}
UNSEEN = {
    "shell": "subprocess.run(f'echo new >> {path}', shell=True)",
    "sed": "subprocess.run(['sed', '-i', 's/old/new/', path])",
    "pyarrow": "import pyarrow; pyarrow.OSFile(path, 'w').close()",
    "thread": "import threading; t = threading.Thread(target=os.system, args=[f': > {path}']); t.start(); t.join()",
}
# These leave no changed file.
ERASING = {
    "remove": "os.remove(path)",
    "rename": "os.rename(path, path + '.old')",
    "chmod": "os.chmod(path, 0)",
    "rmtree": "shutil.rmtree(os.path.dirname(path))",
}
ERASING_UNSEEN = {"rm": "subprocess.run(['rm', path])", "mode": "subprocess.run(['chmod', '0', path])"}
# The way from the app's folder, and where the file then is among the replay's files.
ROUTES = {
    "many/file": "many/file",
    "../beside/file": "outside/beside/file",
    "output/file": "output/file",
    "alias/many/file": "many/file",
}


def state(folder):
    files = {path: path.lstat() for path in folder.rglob("*")}
    return {path: (it.st_mode, it.st_mtime_ns, path.is_file() and path.read_bytes()) for path, it in files.items()}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user's files, of which a mirror copies none beforehand."""
    home = tmp_path / "home"
    for name in ("app/many", "beside", "disk", ".cache/mine"):
        (home / name).mkdir(parents=True)
        (home / name / "file").write_text("old")
    (home / "app/output").symlink_to(home / "disk")
    (home / "app/alias").symlink_to(home / "app")
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(mirrors, "_MOST_FILES", 0)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return home


@pytest.fixture
def run(home, monkeypatch):
    """Runs code in the app's mirror. Gives what it wrote, the refusal, and its variables or its error."""

    def run(code, path=None, allowed=(), kernel=True):
        monkeypatch.setattr(seccomp, "can_watch", can_watch if kernel else lambda process: False)
        rules = Rules(mirror := Mirror(home / "app", allowed))
        folder, text = mirror.folder, IMPORTS + code

        def execute():
            os.chdir(folder)
            try:
                exec(text, variables := {"path": str(path)})
            except Exception as error:
                return ReplayError(repr(error))
            return variables.get("result")

        with closing(Sandbox(rules, ["tracekit_flower.replays.run"])) as sandbox:
            assert sandbox.by_kernel == kernel
            result = sandbox.call(execute)
        mirror.collect(mirror.written(), output := Path(tempfile.mkdtemp()))
        refusal = rules.refusal(result)
        mirror.remove()
        written = {str(file.relative_to(output)): file.read_bytes() for file in output.rglob("*") if file.is_file()}
        return written, refusal and str(refusal), result

    return run


def ways(seen, unseen):
    cases = [pytest.param(code, True, id=name) for name, code in (seen | unseen).items()]
    return cases + [pytest.param(code, False, id=f"{name}-python") for name, code in seen.items()]


def by_every_route(code):
    return f"for path in {list(ROUTES)[:3]}:\n    {code}"


@pytest.mark.parametrize(("code", "kernel"), ways(SEEN, UNSEEN))
def test_a_write_by_a_relative_path_lands_in_the_mirror(home, run, code, kernel):
    before = state(home)

    written, refusal, error = run(by_every_route(code), kernel=kernel)

    assert (set(written), refusal, error) == (set(ROUTES.values()), None, None)
    assert state(home) == before


@pytest.mark.parametrize(("code", "kernel"), ways(ERASING, ERASING_UNSEEN))
def test_removing_by_a_relative_path_works_and_leaves_the_original(home, run, code, kernel):
    before = state(home)

    assert run(by_every_route(code), kernel=kernel)[1:] == (None, None)
    assert state(home) == before


@pytest.mark.parametrize(("code", "kernel"), ways(SEEN | ERASING, UNSEEN | ERASING_UNSEEN))
def test_a_write_by_an_absolute_path_is_refused_by_name(home, run, code, kernel):
    before = state(home)

    _, refusal, _ = run(code, home / "beside/file", kernel=kernel)

    assert f"--allow-write {home / 'beside'}" in refusal
    assert state(home) == before


@pytest.mark.parametrize("route", ROUTES)
def test_the_app_reads_back_what_it_added_to_a_file(run, route):
    written, _, text = run("open(path, 'a').write('er'); result = open(path).read()", route)

    assert (written, text) == ({ROUTES[route]: b"older"}, "older")


def test_a_folder_that_is_mirrored_for_a_write_still_shows_all_its_files(home, run):
    (home / "beside/deep/er").mkdir(parents=True)
    (home / "beside/deep/er/picture").touch()

    _, _, found = run("open('../beside/new', 'w'); result = {f for *_, fs in os.walk('../beside') for f in fs}")

    assert found == {"file", "picture", "new"}


def test_a_folder_that_is_too_large_to_mirror_is_refused(home, run, monkeypatch):
    monkeypatch.setattr(mirrors, "MOST_ENTRIES", 0)

    assert f"--allow-write {home / 'beside/file'}" in run(SEEN["open"], "../beside/file")[1]


def test_a_file_cannot_be_reached_through_a_new_link_or_its_descriptor(home, run):
    before = state(home)
    for code in (
        "os.link(path, 'mine'); open('mine', 'w')",
        "os.symlink(path, 'mine'); open('mine', 'w')",
        "open(f'/proc/self/fd/{os.open(path, os.O_RDONLY)}', 'w')",
        "os.fchmod(os.open(path, os.O_RDONLY), 0)",
        "os.chdir(os.path.dirname(path)); open('file', 'w')",
    ):
        run(code, home / "beside/file")
        assert state(home) == before, code


READING = "db = sqlite3.connect(path); result = db.execute('select * from scores').fetchall()"
WRITING = "db = sqlite3.connect(path); db.executescript('insert into scores values (2)'); db.close()"


def make_database(path, journal="delete"):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"pragma journal_mode={journal}; create table scores (x); insert into scores values (1)")


@pytest.mark.parametrize("path", ["many/results.db", "../results.db", "output/results.db"])
def test_a_database_at_a_relative_path_is_written_in_the_mirror(home, run, path):
    make_database(home / "app" / path)
    before = state(home)

    written, refusal, rows = run(f"{WRITING}; {READING}", path)

    assert (len(written), refusal, rows) == (1, None, [(1,), (2,)])
    assert state(home) == before


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_database_elsewhere_can_be_read_and_a_write_to_it_is_refused_by_name(home, run, journal):
    make_database(path := home / "beside/results.db", journal)
    before = path.read_bytes()

    assert [run(READING, path), run(READING, path)] == 2 * [({}, None, [(1,)])]
    assert f"--allow-write {path}" in run(WRITING, path)[1]
    assert run(WRITING, path, kernel=False)[1]
    assert path.read_bytes() == before


def test_allowing_a_database_allows_its_journal(home, run):
    make_database(path := home / "beside/results.db")

    assert run(f"{WRITING}; {READING}", path, [path])[1:] == (None, [(1,), (2,)])


@pytest.mark.parametrize(
    "code",
    [
        "os.replace(tempfile.mkstemp(dir=path)[1], path + '/file')",
        "os.makedirs(f'{path}/{os.getpid()}')",
        "shutil.rmtree(path); os.makedirs(path)",
        "os.system(f'true > {path}/file; true > {path}/../disk/file')",
    ],
)
def test_the_flags_that_a_refusal_offers_are_enough(home, run, code):
    offered = run(code, home / "beside")[1].split("--allow-write ")[1:]

    assert run(code, home / "beside", [Path(place.strip()) for place in offered])[1:] == (None, None)


def test_files_that_are_renamed_or_copied_as_links_are_results(run):
    written, _, _ = run("os.system('cp -r many copy'); os.rename('../beside/file', '../beside/previous')")

    assert written == {"copy/file": b"old", "outside/beside/previous": b"old"}


def test_a_lock_that_an_earlier_download_left_can_be_taken_again(home, run):
    (lock := home / ".cache/mine/weights.lock").touch()

    assert run("open(path, 'w')", lock) == ({}, None, None)


@pytest.mark.parametrize("allowed", ["beside/file", "beside", "."])
@pytest.mark.parametrize("path", ["../beside/file", "{home}/beside/file"])
def test_what_is_allowed_is_changed_where_it_is(home, run, allowed, path):
    assert run(SEEN["h5py"], path.format(home=home), [(home / allowed).resolve()]) == ({}, None, None)
    assert h5py.is_hdf5(home / "beside/file")


def test_allowing_a_file_allows_no_other_that_was_there(home, run):
    (home / "beside/file.backup").write_text("old")

    assert "file.backup" in run(SEEN["open"], home / "beside/file.backup", [home / "beside/file"])[1]


@pytest.mark.parametrize("kernel", [True, False])
@pytest.mark.parametrize("cache", [".cache/huggingface/hub", ".cache/unheard-of", ".config/tool", "nltk_data"])
def test_downloads_go_into_the_usual_caches(home, run, cache, kernel):
    downloading = "os.makedirs(path); open(path + '/part', 'w').write('data'); os.rename(path + '/part', path + '/all')"

    assert run(downloading, home / cache, kernel=kernel) == ({}, None, None)
    assert (home / cache / "all").read_text() == "data"


def test_the_users_own_files_are_safe_in_a_cache_too(home, run, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(home))
    monkeypatch.setenv("HF_HOME", str(home / "beside"))
    before = state(home)

    assert all(run(SEEN["open"], home / path)[1] for path in (".cache/mine/file", "beside/file"))
    assert state(home) == before


@pytest.mark.parametrize("kernel", [True, False])
def test_what_programs_ordinarily_do_is_neither_refused_nor_a_result(home, run, kernel):
    (home / "beside/library.py").touch()
    ordinary = """
import sys; from multiprocessing import Lock, shared_memory
os.makedirs(path, exist_ok=True); Path(path, 'missing').unlink(missing_ok=True)
sys.dont_write_bytecode = False; sys.path.append(path); import library
tempfile.mkstemp(); tempfile.TemporaryFile(); Lock(); shared_memory.SharedMemory(create=True, size=1).unlink()
open(os.devnull, 'w'); open('/dev/stderr', 'a'); subprocess.run('mktemp > /dev/null', shell=True, check=True)
"""
    before = state(home)

    assert run(ordinary, home / "beside", kernel=kernel) == ({}, None, None)
    assert state(home) == before


def test_sigterm_ends_a_call_even_if_it_falls_into_a_finalizer(home):
    """Python drops an exception that is raised there."""

    class Terminating:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def callback():
        assert callable(signal.getsignal(signal.SIGTERM))
        Terminating()

    with closing(Sandbox(Rules(Mirror(home / "app")))) as sandbox, pytest.raises(SystemExit, match="143"):
        sandbox.call(lambda call_back: call_back(), callback)


@pytest.mark.parametrize("sign", ["app/pyvenv.cfg", "conda-meta"])
def test_the_files_of_an_app_that_lies_in_an_environment_are_kept(home, run, sign):
    (home / sign).touch()

    written, _, _ = run("Path('model').write_text('new'); Path('../beside/log').write_text('new')")

    assert written == {"model": b"new", "outside/beside/log": b"new"}
