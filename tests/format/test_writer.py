import logging
import os
import random
import resource
import signal
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.format.strategies import json_values
from tests.spec import cases
from tracekit.errors import InvalidTraceError, TracekitError
from tracekit.format import Writer, hdf5, journal, limits, load, remove, save, validate
from tracekit.format.trace import Trace
from tracekit.schema import Change, Client, ClientRound, Round, Run

RUNNING, DONE = Run(source="deployment", finished=False), Run(source="deployment", finished=True)


def round_of(number, *ids):
    turns = [ClientRound(id=id, seconds=number / 2, metrics={"loss": 1 / (number + 1)}) for id in ids or ["a"]]
    return Round(round=number, clients=turns)


def numbers(path):
    return load(path).round_table.numbers("round").read()


def journal_beside(path):
    (found,) = path.parent.glob(f"{path.name}.*.journal")
    return found


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.h5"


@pytest.fixture
def killed(path):
    """A trace as a kill leaves it, with rounds 1 to 3 only in its journal."""
    lines = b"".join(cases.line(rounds=[{"round": number}]) for number in (1, 2, 3))
    return cases.write(path, cases.UNFINISHED | {"journal": lines})


def test_a_trace_is_valid_from_the_start_and_has_each_round_at_once(path):
    writer = Writer(path, RUNNING)
    assert load(path) == Trace([], [], RUNNING)
    for number in range(1, 8):
        writer.append(round_of(number))
        assert load(path) == Trace([{"id": "a"}], [round_of(each) for each in range(1, number + 1)], RUNNING)
    writer.close(DONE, [Client(id="b"), Client(id="a", volume=3)])
    assert load(path) == Trace([{"id": "b"}, {"id": "a", "volume": 3}], [round_of(each) for each in range(1, 8)], DONE)
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(TracekitError, match="has been closed"):
        writer.append(round_of(8))


IDS = st.sampled_from("abcd")
STEPS = st.tuples(st.integers(0, 3), *(st.lists(IDS, max_size=2, unique=True) for _ in range(3)))


@settings(max_examples=20)
@given(steps=st.lists(STEPS, min_size=3, max_size=8), dropped=st.lists(IDS))
def test_rounds_clients_and_changes_replace_earlier_ones_as_in_a_plain_model(tmp_path, steps, dropped):
    writer, clients, rounds = Writer(tmp_path / "trace.h5", RUNNING), {}, {}
    for step, (number, named, whole, changed) in enumerate(steps):
        given = [Client(id=id, volume=step, changes=[Change(round=0)] * (step % 2)) for id in whole]
        changes = {id: Change(round=step // 2, epochs=step) for id in changed}
        rounds[number] = Round(round=number, seconds=step, clients=[ClientRound(id=id) for id in named])
        writer.append(rounds[number], given, changes=changes)
        clients |= {client.id: client for client in given}
        for id in changed + named:
            client = clients.setdefault(id, Client(id=id))
            if id in changes:
                earlier = [change for change in client.changes if change.round != changes[id].round]
                clients[id] = client.model_copy(update={"changes": [*earlier, changes[id]]})
    history = [rounds[number] for number in sorted(rounds)]
    assert load(writer.path) == Trace(list(clients.values()), history, RUNNING)
    writer.close(DONE, dropped=dropped)
    named = {turn.id for round in history for turn in round.clients}
    assert load(writer.path) == Trace(
        [clients[id] for id in clients if id in named or id not in dropped], history, DONE
    )


def test_a_client_can_be_renamed_and_its_old_id_used_again(path):
    writer = Writer(path, RUNNING)
    writer.append(round_of(1, "node-7"))
    writer.append(round_of(1, "site"), dropped=["node-7"])
    assert load(path).ids == ["site"]
    writer.append(round_of(2, "node-7"))
    assert sorted(load(path).ids) == ["node-7", "site"]


@pytest.mark.parametrize(
    "wrong",
    [
        {"round": round_of(2, "a", "a")},
        {"round": round_of(2, "a\0")},
        {"clients": [Client(id="a", volume=2**63)]},
        {"clients": [Client(id="a", volume=3, label_counts={"cat": 2})]},
        {"changes": {"a": Change(round=4)}},
        {"changes": {"a": Change(round=6, origins={"nothing": "declared"})}},
        {"run": Run(started="yesterday")},
    ],
)
def test_a_value_that_would_spoil_the_trace_is_refused_and_the_writer_goes_on(path, wrong):
    writer = Writer(path, RUNNING)
    writer.append(round_of(1), changes={"a": Change(round=5)})
    with pytest.raises(InvalidTraceError, match="Round 2 cannot be stored"):
        writer.append(**{"round": round_of(2)} | wrong)
    writer.append(round_of(3))
    assert numbers(path) == [1, 3]


def test_a_writer_stops_at_the_limit_so_that_its_trace_still_opens(path, monkeypatch):
    monkeypatch.setattr(limits, "ROUNDS", 1)
    writer = Writer(path, RUNNING)
    writer.append(round_of(1))
    with pytest.raises(InvalidTraceError, match="the limit is 1"):
        writer.append(round_of(2))


def test_runs_that_are_given_one_path_all_keep_their_traces(path):
    save(Trace([{"id": "earlier"}]), path)

    def run(number):
        writer = Writer(path, RUNNING)
        writer.append(round_of(number))
        writer.close(DONE)
        return writer.path

    with ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(run, range(4)))
    assert sorted(each.name for each in paths) == [f"trace-{number}.h5" for number in range(2, 6)]
    assert [numbers(each) for each in paths] == [[0], [1], [2], [3]]
    assert load(path).ids == ["earlier"]


def test_a_name_is_claimed_where_there_are_no_hard_links(path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    assert [load(Writer(path, run).path).run for run in (RUNNING, DONE)] == [RUNNING, DONE]
    assert load(path).run == RUNNING


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_file_that_took_the_place_of_a_live_trace_is_not_overwritten(path, goes_on):
    writer = Writer(path, RUNNING)
    for number in (1, 2, 3):
        writer.append(round_of(number))
    save(Trace([{"id": "other"}]), path, force=True)
    if goes_on:
        writer.append(round_of(4))
        assert numbers(writer.path) == [1, 2, 3, 4]
    writer.close(DONE)
    assert load(path) == Trace([{"id": "other"}])
    assert numbers(writer.path) == [1, 2, 3, 4][: 3 + goes_on]


def test_a_touched_trace_is_still_the_writer_s_own(path):
    writer = Writer(path, RUNNING)
    os.utime(path, (0, 0))
    writer.close(DONE)
    assert list(path.parent.iterdir()) == [path]


def test_a_journal_never_leaks_into_the_trace_that_replaces_its_own(killed):
    left, lines = journal_beside(killed), journal_beside(killed).read_bytes()
    save(Trace([]), killed, force=True)
    assert not left.exists()
    left.write_bytes(lines)
    assert numbers(killed) == []
    killed.unlink()
    assert numbers(Writer(killed, RUNNING).path) == []


def test_remove_takes_the_journal_too(killed):
    remove(killed)
    assert not list(killed.parent.iterdir())


def test_a_renamed_trace_finds_its_journal_and_one_without_says_so(killed, caplog):
    moved = killed.rename(killed.with_name("[moved].h5"))
    assert (numbers(moved), caplog.text) == ([1, 2, 3], "")
    journal_beside(killed).unlink()
    with caplog.at_level(logging.WARNING, "tracekit"):
        assert numbers(moved) == []
    assert "may lack its last rounds" in caplog.text


def test_a_journal_cut_anywhere_gives_the_rounds_that_are_whole(killed):
    lines = journal_beside(killed).read_bytes()
    for size in range(0, len(lines) + 1, 3):
        journal_beside(killed).write_bytes(lines[:size])
        assert numbers(killed) == [1, 2, 3][: lines[:size].count(b"\n")]


def test_no_flipped_byte_of_a_journal_is_silently_misread(killed, caplog):
    lines = journal_beside(killed).read_bytes()
    last = lines.rindex(b"\n", 0, -1)
    for position in range(len(lines) - 1):
        caplog.clear()
        journal_beside(killed).write_bytes(lines[:position] + bytes([lines[position] ^ 1]) + lines[position + 1 :])
        if position < last:
            assert [finding.rule for finding in validate(killed)] == ["journal"]
        else:
            assert numbers(killed) == ([1, 2] if position > last else [1])
            assert "last line" in caplog.text


RECORDS = st.dictionaries(st.sampled_from(["id", "round", "changes", "clients", "x"]), json_values | st.integers(0, 3))
ENTRIES = st.dictionaries(st.sampled_from(list(journal.ENTRY.members)), st.lists(RECORDS | st.just("a"), max_size=2))


@settings(max_examples=80)
@given(content=st.binary(max_size=8) | (ENTRIES | json_values).map(journal.dumps))
def test_any_line_with_a_right_checksum_is_taken_in_or_refused_in_one_line(killed, content):
    journal_beside(killed).write_bytes(b"%08x %s\n" % (zlib.crc32(content), content))
    try:
        trace = load(killed)
    except InvalidTraceError as error:
        assert "\n" not in str(error)
    else:
        assert trace == Trace(list(trace.clients), list(trace.rounds), trace.run)


def test_the_journal_of_a_later_minor_version_keeps_its_fields(path):
    lines = cases.line(clients=[{"id": "c", "battery": "full"}], rounds=[{"round": 1, "energy": 3}])
    case = cases.UNFINISHED | {"@format_version": "1.1", "clients/battery": [0.5, 1], "journal": lines}
    document = load(cases.write(path, case)).to_dict()
    assert [client["battery"] for client in document["clients"]] == [0.5, 1.0, "full"]
    assert document["rounds"][0]["energy"] == 3


@pytest.mark.parametrize("closes", [True, False])
def test_a_reader_that_is_overtaken_by_the_writer_misses_no_round(path, monkeypatch, caplog, closes):
    writer, find = Writer(path, RUNNING), journal.open_journal

    def overtaken(*arguments):
        monkeypatch.undo()
        for number in range(1, 6):
            writer.append(round_of(number))
        if closes:
            writer.close(DONE)
        return find(*arguments)

    monkeypatch.setattr(journal, "open_journal", overtaken)
    assert (numbers(path), caplog.text) == ([1, 2, 3, 4, 5], "")


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_loses_nothing_and_each_call_can_be_made_again(path):
    with files_of_at_most(10), pytest.raises(OSError, match="too large"):
        Writer(path, RUNNING)
    assert not list(path.parent.iterdir())
    writer = Writer(path, RUNNING)
    with files_of_at_most(250):
        writer.append(round_of(1))  # There is room for the line, but not for a new trace.
        with pytest.raises(OSError, match="too large"):
            writer.append(round_of(2, "b"))
        with pytest.raises(OSError, match="too large"):
            writer.close(DONE)
    assert numbers(path) == [1]
    writer.append(round_of(2, "b"))
    assert numbers(path) == [1, 2]
    writer.close(DONE)
    assert load(path) == Trace([{"id": "a"}, {"id": "b"}], [round_of(1), round_of(2, "b")], DONE)
    assert list(path.parent.iterdir()) == [path]


def test_the_work_for_a_round_does_not_grow_with_the_rounds_before_it(path, monkeypatch):
    rewritten, image = [], hdf5.image
    monkeypatch.setattr(time, "monotonic", lambda: -1.0)  # So that no rebuild is due to time alone.
    monkeypatch.setattr(hdf5, "image", lambda tree, *rest: rewritten.append(tree) or image(tree, *rest))
    writer, sizes = Writer(path, RUNNING), []
    for number in range(100, 300):
        writer.append(Round(round=number), changes={"a": Change(round=number, learning_rate=0.5)})
        sizes.append(journal_beside(path).stat().st_size)
    assert sizes[-1] - sizes[-2] == sizes[1] - sizes[0]
    assert 100 <= sum(len(tree["rounds"]["round"]) for tree in rewritten) <= 2 * 200
    assert len(load(path).clients[0].changes) == 200


# It imports once and forks for each kill. Each child reports a round on standard output once it is stored.
RUNS = """
import os, sys
from tracekit.schema import *
from tracekit.format import Writer, writer

for line in sys.stdin:
    if child := os.fork():
        os.waitpid(child, 0)
        print("ended", flush=True)
        continue
    path, cheap, rounds = line.rsplit(maxsplit=2)
    writer._CHEAP = float(cheap)
    print(os.getpid(), flush=True)
    trace = Writer(path, Run(finished=False))
    print(0, flush=True)
    for number in range(1, int(rounds)):
        id = str(number)
        trace.append(Round(round=number, clients=[ClientRound(id=id)]), [Client(id=id, volume=number)])
        os.write(1, b"%d\\n" % number)  # In one piece, which a kill cannot split.
    trace.close(Run(finished=True))
    os.read(os.pipe()[0], 1)
"""


def stored_rounds(path):
    trace = load(path)
    expected = list(range(1, len(trace.rounds) + 1))
    assert trace.round_table.numbers("round").read() == trace.client_table.numbers("volume").read() == expected
    return len(expected)


@pytest.mark.parametrize("kills", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_readers_and_kills_at_random_moments_find_every_finished_round(tmp_path, kills):
    chance, environment = random.Random(0), os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RUNS], env=environment, **pipes) as runs:
        for kill in range(kills):
            # A share of 2 rebuilds the trace after every round, and a short run is killed around its close.
            path = tmp_path / f"{kill}.h5"
            print(path, (2, 0.001)[kill % 2], (10**6, 10**6, 4)[kill % 3], file=runs.stdin, flush=True)
            child = int(runs.stdout.readline())
            try:
                assert runs.stdout.readline() == "0\n"
                seen = [stored_rounds(path) for _ in range(chance.randrange(4))]
                time.sleep(chance.uniform(0, 0.1))
            finally:
                os.kill(child, signal.SIGKILL)
            finished = len(list(iter(runs.stdout.readline, "ended\n")))
            seen.append(stored_rounds(path))
            assert seen == sorted(seen)
            assert seen[-1] in (finished, finished + 1)
