"""Files that are damaged, foreign or built to exhaust a reader."""

import io
import json
import os
import random
import resource
import struct
import subprocess
import sys
import zlib

import h5py
import numpy as np
import pytest

from tests.spec import cases
from tests.spec.cases import made
from tests.spec.generate import EXAMPLE, SPEC
from tracekit.errors import InvalidTraceError
from tracekit.format import from_json, limits, load, save
from tracekit.format.hdf5 import read_trace

FIXTURE = SPEC / "fixtures/1.0.h5"


def flip_outcomes(content, positions):
    """How many of the flips were refused, how many changed nothing, and where one was misread."""
    original, masks = read_trace(io.BytesIO(content))[0].to_dict(), random.Random(1)
    refused, harmless, misread = 0, 0, []
    for position in positions:
        damaged = bytearray(content)
        damaged[position] ^= masks.choice([0xFF, 1 << masks.randrange(8), masks.randrange(1, 256)])
        try:
            same = repr(read_trace(io.BytesIO(damaged))[0].to_dict()) == repr(original)
        except InvalidTraceError:
            refused += 1
        else:
            harmless += same
            misread += [position] * (not same)
    return refused, harmless, misread


def test_none_of_2000_flipped_bytes_is_silently_misread(tmp_path):
    content = save(from_json(EXAMPLE), tmp_path / "t.h5").read_bytes()
    refused, _, misread = flip_outcomes(content, random.Random(0).sample(range(len(content)), 2000))
    assert misread == []
    assert refused > 1500


@pytest.mark.slow
def test_no_flipped_byte_of_a_trace_with_every_field_is_silently_misread():
    content = FIXTURE.read_bytes()
    assert flip_outcomes(content, range(0, len(content), 17))[2] == []


def test_a_file_cut_anywhere_is_said_to_be_cut_short(tmp_path):
    content = FIXTURE.read_bytes()
    for size in (1, 7, 8, 20, 47, 48, *range(100, len(content), 5000), len(content) - 1):
        (tmp_path / "t.h5").write_bytes(content[:size])
        with pytest.raises(InvalidTraceError, match="is cut short"):
            load(tmp_path / "t.h5")


def zeros(rows, dtype="i1", chunk=10_000_000):
    """A data set that really has all of its values, in a few kilobytes."""

    def make(file, path):
        dataset = file.create_dataset(path, (rows,), dtype, chunks=(chunk,), maxshape=(None,), compression="gzip")
        content = zlib.compress(bytes(chunk * dataset.dtype.itemsize), 1)
        for start in range(0, rows, chunk):
            dataset.id.write_direct_chunk((start,), content)

    return make


def claimed_chunk(rows):
    def make(file, path):
        dataset = file.create_dataset(path, (2,), "i8", chunks=(rows,), maxshape=(None,), compression="gzip")
        dataset.id.write_direct_chunk((0,), zlib.compress(bytes(16)))

    return make


def inflating_to_two_gigabytes():
    stream = zlib.compressobj(9)
    start = stream.compress(bytes(1 << 20)) + stream.flush(zlib.Z_FULL_FLUSH)
    return start + (stream.compress(bytes(1 << 20)) + stream.flush(zlib.Z_FULL_FLUSH)) * 2048


def gzip_twice(file, path):
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((2,))
    creation.set_deflate(1)
    creation.set_deflate(1)
    h5py.h5d.create(file["clients"].id, b"volume", h5py.h5t.STD_I64LE, h5py.h5s.create_simple((2,)), creation)
    file[path][:] = 1


def links_that_double(file, path):
    group = file.create_group(path)
    for _ in range(20):
        group["b"] = group = group.create_group("a")


def patched(path, case, change):
    """A plain h5py file, with some of its bytes changed."""
    content = bytearray(cases.write(path, case).read_bytes())
    change(content, content.index(b"GCOL"))
    path.write_bytes(content)


def endless_heap(content, heap):
    content[heap + 16 : heap + 32] = bytes(16)


def claim_four_gigabytes(length):
    def change(content, heap):
        content[content.index(struct.pack("<IQ", length, heap)) + 3] = 0xFF

    return change


def repeat_the_long_string(content, _):
    with h5py.File(io.BytesIO(content)) as file:
        start = file["clients/id"].id.get_offset()
    content[start : start + 16 * 1000] = content[start : start + 16] * 1000


LATER = {"@format_version": "1.1"}
MANY = {"rounds/round": [1], "rounds/clients/offsets": [0, 10**8], "rounds/clients/items/id": zeros(10**8, "S1")}
BOMBS = {
    "limits.clients": {"clients/id": zeros(limits.CLIENTS + 1, "S1", 1 << 20)},
    "limits.rounds": {"rounds/round": zeros(limits.ROUNDS + 1, chunk=1 << 20)},
    "limits.client-rounds": MANY,
    "limits.offsets": cases.mapping("clients/label_counts", {}, {}) | {"clients/label_counts/offsets": [0, 0, 2**62]},
    "limits.memory": LATER | {f"column{number}": zeros(limits.ENTRIES) for number in range(6)},
    "limits.columns": LATER
    | {f"clients/c{number}": lambda f, p: f.create_group(p) for number in range(limits.OBJECTS)},
    "limits.nesting": LATER | {"clients" + "/a" * 500: [1, 2]},
    "limits.chunk": {"clients/volume": claimed_chunk(1 << 28)},
    "limits.chunk-padding": LATER | {f"clients/c{number}": claimed_chunk(1 << 23) for number in range(20)},
    "limits.chunks": {"clients/volume": made(shape=(10**8,), dtype="i8", chunks=(1,))},
    "limits.string-width": {"clients/id": made(shape=(2,), dtype=f"S{1 << 30}")},
    "lengths.column": {"clients/volume": zeros(limits.ENTRIES)},
    "written.sparse": {"clients/id": made(shape=(limits.CLIENTS,), dtype="S1000", chunks=(1000,))},
    "intact.inflating": {"clients/volume": cases.raw_chunk(inflating_to_two_gigabytes(), compression="gzip")},
    "filters.twice": {"clients/volume": gzip_twice},
    "links.doubling": LATER | {"clients/tree": links_that_double},
}
PATCHED = {
    "intact.endless-heap": ({}, endless_heap),
    "intact.shared-string": ({"clients/id": ["x" * 4000] + ["y"] * 999}, repeat_the_long_string),
    "limits.attribute-length": ({}, claim_four_gigabytes(len("tracekit"))),
    "limits.string-length": ({"clients/id": ["a", "seven77"]}, claim_four_gigabytes(7)),
}


def test_size_bombs_are_refused_within_a_cap_on_memory_and_processor_time(tmp_path):
    for name, case in BOMBS.items():
        cases.write(tmp_path / name, case)
    for name, (case, change) in PATCHED.items():
        patched(tmp_path / name, case, change)
    caps = (
        f"resource.setrlimit({resource.RLIMIT_AS}, (700 << 20,) * 2); resource.setrlimit({resource.RLIMIT_CPU}, (6, 6))"
    )
    program = f"import resource; {caps}; from tracekit.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "validate", "--json", *BOMBS, *PATCHED],
        cwd=tmp_path,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        timeout=300,
    )
    assert (done.returncode, done.stderr) == (1, b"")
    rules = {trace["path"]: [each["rule"] for each in trace["findings"]] for trace in json.loads(done.stdout)["traces"]}
    assert rules == {name: [name.split(".")[0]] for name in BOMBS | PATCHED}


@pytest.mark.slow
def test_no_flipped_byte_of_a_file_without_checksums_crashes_or_hangs():
    content = (SPEC / "conformance/valid/text-types.h5").read_bytes()
    assert flip_outcomes(content, range(len(content)))[0] > 500


def test_every_wrong_column_is_listed(tmp_path):
    case = {"clients/volume": [1], "clients/epochs": ["a", "b"], "run/sauce": "x", "rounds/seconds": [1.0]}
    with pytest.raises(InvalidTraceError, match="And 3 more findings") as refusal:
        load(cases.write(tmp_path / "t.h5", case))
    assert {(finding.rule, finding.place) for finding in refusal.value.findings} == {
        ("lengths", "/clients/volume"),
        ("type", "/clients/epochs"),
        ("known-fields", "/run/sauce"),
        ("required", "/rounds/round"),
    }


@pytest.mark.parametrize("dtype", ["i1", ">i2", "<u4", ">u8", "<f2", ">f8"])
def test_our_own_unfiltering_agrees_with_hdf5_s(tmp_path, dtype):
    values = np.random.default_rng(0).integers(0, 128, 1001).astype(dtype)
    options = [{}, {"shuffle": True}, {"fletcher32": True}, {"shuffle": True, "compression": 9, "fletcher32": True}]
    fields = dict(zip(("epochs", "volume", "eval_volume", "distinct_labels"), options, strict=True))
    case = {f"clients/{name}": made(data=values, chunks=(333,), **option) for name, option in fields.items()}
    table = load(cases.write(tmp_path / "t.h5", case | {"clients/id": list(map(str, range(1001)))})).client_table
    assert all(table.numbers(name).read() == values.tolist() for name in fields)


def test_the_checksum_of_a_large_chunk_does_not_overflow(tmp_path):
    case = LATER | {"extra": made(data=np.full(7_000_000, -1), chunks=(7_000_000,), fletcher32=True)}
    assert (load(cases.write(tmp_path / "t.h5", case)).later["extra"].items.values == -1).all()


COMMANDS = [
    ["show", "@"],
    ["diff", "@", "@"],
    ["export", "@", "--format", "json"],
    ["report", "@"],
    ["replay", "@", "--dry-run"],
    ["deploy", "@"],
    ["study", "@", "-o", "study"],
    ["gradients", "@"],
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_every_command_gives_a_one_line_reason(cli, tmp_path, command):
    (tmp_path / "cut.h5").write_bytes(FIXTURE.read_bytes()[:3000])
    names = ("hdf5.empty", "hdf5.table", "identity", "links.external", "storage.virtual", "filters", "limits")
    for path in (tmp_path / "cut.h5", *(SPEC / f"conformance/invalid/{name}.h5" for name in names)):
        result = cli(*(path if argument == "@" else argument for argument in command))
        assert (result.code, result.out, len(result.err.splitlines())) == (2, "", 1), result.err
        assert f"{path} is not a valid trace: " in result.err
