"""The conformance files, written with plain h5py. Each case changes a small valid trace.

A case maps HDF5 paths (or `@attribute`) to data, to `None` for nothing, or to a function of the file and the path.
"""

import json
import zlib

import h5py
import numpy as np

BASE = {"@format": "tracekit", "@format_version": "1.0", "clients/id": ["a", "b"]}
CLIENTS = [{"id": "a"}, {"id": "b"}]
TOKEN = "0123456789ab"
UNFINISHED = {"@journal": TOKEN, "@journal_offset": "0"}


def write(path, case):
    """Write a case, which may also be the file's whole text. The key `journal` has the bytes of a journal."""
    if isinstance(case, str):
        path.write_text(case)
        return path
    with h5py.File(path, "w") as file:
        for name, data in (BASE | case).items():
            if name == "journal":
                path.with_name(f"{path.name}.{TOKEN}.journal").write_bytes(data)
            elif callable(data):
                data(file, name)
            elif data is not None:
                (file.attrs if name.startswith("@") else file)[name.lstrip("@")] = data
    return path


def line(**entry):
    content = json.dumps(entry).encode()
    return b"%08x %s\n" % (zlib.crc32(content), content)


def made(**options):
    return lambda file, path: file.create_dataset(path, **options)


def mapping(path, *rows):
    """A map column with these rows."""
    return {
        f"{path}/offsets": np.cumsum([0, *map(len, rows)]),
        f"{path}/keys": [key for row in rows for key in row],
        f"{path}/values": [value for row in rows for value in row.values()],
    }


def raw_chunk(content, **options):
    def make(file, path):
        file.create_dataset(path, (2,), "i8", chunks=(2,), **options).id.write_direct_chunk((0,), content)

    return make


def _virtual(file, path):
    layout = h5py.VirtualLayout((2,), "i8")
    layout[:] = h5py.VirtualSource("other.h5", "volume", (2,))
    file.create_virtual_dataset(path, layout)


def _half_written(file, path):
    file.create_dataset(path, (2,), "i8", chunks=(1,))[0] = 5


def _with(*fields, **top):
    return {"clients": [client | more for client, more in zip(CLIENTS, fields or ({}, {}), strict=True)], **top}


_COUNTS = mapping("clients/label_counts", {"cat": 2, "dog": 1}, {"dog": 4})
_COUNTED = [{"label_counts": {"cat": 2, "dog": 1}}, {"label_counts": {"dog": 4}}]
_ROUND = {"rounds/round": [1], "rounds/clients/offsets": [0, 2], "rounds/clients/items/id": ["a", "b"]}
_LOSS = "rounds/metrics/central"

# Each valid case comes with the trace that it holds.
VALID = {
    "minimal.h5": ({}, _with()),
    "no-clients.h5": ({"clients/id": []}, {"clients": []}),
    "number-types.h5": (
        {
            "clients/batch_size": np.array([32, 16], ">u2"),
            "clients/epochs": [4.0, 2.0],
            "clients/learning_rate": made(data=np.array([0.5, 0.25], ">f4"), compression="gzip", shuffle=True),
            "clients/epsilon": made(data=np.array([1, 2], "i1"), fletcher32=True),
            "run/finished": 1,
        },
        _with(
            {"batch_size": 32, "epochs": 4, "learning_rate": 0.5, "epsilon": 1.0},
            {"batch_size": 16, "epochs": 2, "learning_rate": 0.25, "epsilon": 2.0},
            run={"finished": True},
        ),
    ),
    "text-types.h5": (
        {
            "clients/id": made(data=["Zürich", "007"], dtype=h5py.string_dtype(), compression="gzip", shuffle=True),
            "clients/optimizer/codes": [2, 0],
            "clients/optimizer/names": np.array([b"sgd", b"unused", b"sgd"]),
            "run/source": "deployment",
        },
        _with({"id": "Zürich", "optimizer": "sgd"}, {"id": "007", "optimizer": "sgd"}, run={"source": "deployment"}),
    ),
    "unknown-values.h5": (
        {
            "clients/volume/values": [0, -1],
            "clients/volume/known": [True, False],
            "clients/optimizer/codes": [-1, 0],
            "clients/optimizer/names": ["adam"],
            "clients/optimizer/known": [0, 1],
        },
        _with({"volume": 0}, {"optimizer": "adam"}),
    ),
    "inexact-counts.h5": (
        _COUNTS
        | {"clients/volume": [10, 1]}
        | mapping("clients/origins", {"label_counts": "partial"}, {"label_counts": "noised"}),
        _with(
            _COUNTED[0] | {"volume": 10, "origins": {"label_counts": "partial"}},
            _COUNTED[1] | {"volume": 1, "origins": {"label_counts": "noised"}},
        ),
    ),
    "rounds.h5": (
        _ROUND | {"rounds/clients/items/status": ["ok", "lost"]} | mapping(_LOSS, {"loss": np.nan, "accuracy": 0.5}),
        _with(
            rounds=[
                {
                    "round": 1,
                    "metrics": {"central": {"loss": "NaN", "accuracy": 0.5}},
                    "clients": [{"id": "a"}, {"id": "b", "status": "lost"}],
                }
            ]
        ),
    ),
    "union.h5": (
        {
            "rounds/round": [0],
            f"{_LOSS}/offsets": [0, 2],
            f"{_LOSS}/keys": ["loss", "recall"],
            f"{_LOSS}/values/number/values": [2.5, 0],
            f"{_LOSS}/values/number/known": [True, False],
            f"{_LOSS}/values/list/offsets": [0, 0, 2],
            f"{_LOSS}/values/list/items": [0.5, 1],
            f"{_LOSS}/values/list/known": [False, True],
        },
        _with(rounds=[{"round": 0, "metrics": {"central": {"loss": 2.5, "recall": [0.5, 1.0]}}}]),
    ),
    "later-minor.h5": (
        {"@format_version": "1.7", "clients/battery": [0.5, 1.0], "run/region": "north", "links/speed": [1, 2, 3]},
        _with(
            {"battery": 0.5},
            {"battery": 1.0},
            format_version="1.7",
            run={"region": "north"},
            links=[{"speed": 1}, {"speed": 2}, {"speed": 3}],
        ),
    ),
    "killed.h5": (
        UNFINISHED
        | {
            "journal": line(clients=[{"id": "c"}], rounds=[{"round": 1, "clients": [{"id": "c"}]}])
            + line(continued=[{"id": "a", "changes": [{"round": 2, "epochs": 3}]}], dropped=["b"])
            + line(rounds=[{"round": 2}])[:-5]
        },
        {
            "clients": [{"id": "a", "changes": [{"round": 2, "epochs": 3}]}, {"id": "c"}],
            "rounds": [{"round": 1, "clients": [{"id": "c"}]}],
        },
    ),
    "minimal.json": ('{"clients": [{"id": "a"}, {"id": "b"}]}', _with()),
    "as-typed.json": (
        '{"clients": [{"id": 7, "batch_size": 32.0, "custom": null}]}',
        {"clients": [{"id": "7", "batch_size": 32}]},
    ),
}

# Each invalid case is named for the rule that it breaks.
INVALID = {
    "hdf5.empty.h5": "",
    "hdf5.table.h5": "client,cat,dog\na,2,1\n",
    "intact.checksum.h5": {"clients/volume": raw_chunk(bytes(15) + b"\1" + bytes(4), fletcher32=True)},
    "intact.long-chunk.h5": {"clients/volume": raw_chunk(zlib.compress(bytes(1000)), compression="gzip")},
    "intact.short-chunk.h5": {"clients/volume": raw_chunk(zlib.compress(bytes(8)), compression="gzip")},
    "identity.h5": {"@format": None},
    "version.h5": {"@format_version": "one"},
    "newer-major.h5": {"@format_version": "2.0", "clients/volume": [[1, 2], [3, 4]]},
    "newer-major.json": '{"format_version": "2.0", "fleet": []}',
    "links.soft.h5": {"clients/optimizer": h5py.SoftLink("/clients/id")},
    "links.external.h5": {"clients/volume": h5py.ExternalLink("other.h5", "/volume")},
    "links.cycle.h5": {"clients/changes": lambda file, path: file.__setitem__(path, file["clients"])},
    "storage.external.h5": {"clients/volume": made(shape=(2,), dtype="i8", external=[("other.bin", 0, 16)])},
    "storage.virtual.h5": {"clients/volume": _virtual},
    "filters.h5": {"clients/volume": raw_chunk(bytes(16), compression=32015, allow_unknown_filter=True)},
    "written.chunk.h5": {"clients/volume": _half_written},
    "written.contiguous.h5": {"clients/volume": made(shape=(2,), dtype="i8")},
    "limits.h5": {"clients/id": made(shape=(10**12,), dtype="S8", chunks=(1000,))},
    "journal.h5": UNFINISHED | {"journal": line(rounds=[{"round": 1}]).replace(b"1}", b"3}") + line()},
    "json.json": '{"clients": [{"id": "a"},]}',
    "layout.matrix.h5": {"clients/label_counts": [[1, 2], [3, 4]]},
    "layout.members.h5": _COUNTS | {"clients/label_counts/keys": None},
    "layout.union.h5": {
        "run/config/offsets": [0, 1],
        "run/config/keys": ["rate"],
        "run/config/values/integer": [1],
        "run/config/values/number": [0.5],
    },
    "lengths.h5": {"clients/volume": [1, 2, 3]},
    "offsets.start.h5": _COUNTS | {"clients/label_counts/offsets": [1, 2, 3]},
    "offsets.falling.h5": _COUNTS | {"clients/label_counts/offsets": [0, 4, 3]},
    "offsets.unknown-row.h5": _COUNTS | {"clients/label_counts/known": [True, False]},
    "codes.h5": {"clients/optimizer/codes": [0, 1], "clients/optimizer/names": ["sgd"]},
    "required.column.h5": {"clients/id": None, "clients/volume": [1, 2]},
    "required.row.h5": {"rounds/round/values": [1, 2], "rounds/round/known": [True, False]},
    "required.json": '{"clients": [{"volume": 3}]}',
    "known-fields.h5": {"clients/batchsize": [32, 32]},
    "known-fields.json": '{"clients": [{"id": "a", "batchsize": 32}]}',
    "field-names.h5": {"@format_version": "1.1", "clients/battery level": [1, 2]},
    "type.fraction.h5": {"clients/epochs": [1.5, 2]},
    "type.too-large.h5": {"clients/volume": np.array([2**63, 1], "u8")},
    "type.text.h5": {"clients/volume": ["3", "4"]},
    "type.compound.h5": {"clients/volume": np.zeros(2, "i4,f4")},
    "type.json": '{"clients": [{"id": "a", "epochs": true}]}',
    "minimum.h5": {"clients/batch_size": [32, 0]},
    "finite.h5": {"clients/learning_rate": [0.1, np.inf]},
    "allowed.h5": _ROUND | {"rounds/clients/items/status": ["ok", "crashed"]},
    "text.encoding.h5": {"clients/id": np.array([b"a", b"Z\xfcrich"])},
    "text.nul.json": '{"clients": [{"id": "a\\u0000"}]}',
    "unique-keys.h5": _COUNTS | {"clients/label_counts/keys": ["cat", "cat", "dog"]},
    "unique-keys.json": '{"clients": [{"id": "a", "volume": 1, "volume": 2}]}',
    "start-time.h5": {"run/started": "2025-01-31T09:30:00"},
    "client-ids.repeated.h5": {"clients/id": ["a", "a"]},
    "client-ids.empty.h5": {"clients/id": ["a", ""]},
    "rising-changes.h5": {"clients/changes/offsets": [0, 0, 2], "clients/changes/items/round": [3, 3]},
    "rising-rounds.h5": {"rounds/round": [2, 1]},
    "known-clients.h5": _ROUND | {"rounds/clients/items/id": ["a", "c"]},
    "one-entry.h5": _ROUND | {"rounds/clients/items/id": ["a", "a"]},
    "origin-fields.h5": mapping("clients/origins", {"labels": "declared"}, {}),
    "withheld.h5": _COUNTS | mapping("clients/origins", {}, {"label_counts": "withheld"}),
    "label-sum.h5": _COUNTS | {"clients/volume": [3, 5]},
    "distinct-labels.h5": _COUNTS | {"clients/distinct_labels": [2, 2]},
    "min-count.h5": _COUNTS
    | {"clients/min_count": [2, 2]}
    | mapping("clients/origins", {"label_counts": "suppressed"}, {"label_counts": "suppressed"}),
}
