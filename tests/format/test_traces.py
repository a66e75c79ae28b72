import json
import os
import pickle

import numpy as np
import pytest
from hypothesis import given, settings

from tests.benchmarks.large import large_trace
from tests.format.strategies import traces
from tracekit.errors import InvalidTraceError, TracekitError
from tracekit.format import as_trace, fingerprint, from_json, limits, load, save, to_json
from tracekit.format.columns import Maps, Numbers, Text
from tracekit.format.encoding import complete, shape_of
from tracekit.format.trace import Trace
from tracekit.schema import Client

SMALL = Trace([{"id": "a", "volume": 3, "label_counts": {"cat": 2, "dog": 1}}])


def fleet(**columns):
    return Trace(complete(shape_of(Client), 2, {"id": Text.of(["a", "b"]), **columns}))


@settings(max_examples=25)
@given(trace=traces())
def test_any_trace_survives_hdf5_and_json(tmp_path, trace):
    stored, parsed = load(save(trace, tmp_path / "t.h5", force=True)), from_json(to_json(trace))
    assert to_json(stored) == to_json(parsed) == to_json(trace)
    assert stored == parsed == trace
    assert fingerprint(stored) == fingerprint(parsed) == fingerprint(trace)


def test_columns_of_many_chunks_survive(tmp_path):
    trace = large_trace(clients=40_000, rounds=70, per_round=1000)
    stored = load(save(trace, tmp_path / "t.h5"))
    assert fingerprint(stored) == fingerprint(trace)
    assert stored.rounds[-1] == trace.rounds[-1]
    assert stored.clients[-1] == trace.clients[-1]


def test_save_replaces_a_file_only_when_forced(tmp_path):
    path = save(SMALL, tmp_path / "t.h5")
    with pytest.raises(TracekitError, match="already exists"):
        save(Trace([]), path)
    assert as_trace(path) == SMALL
    assert as_trace(save(Trace([]), path, force=True)) == Trace([])


@pytest.mark.parametrize(
    ("client", "reason"),
    [
        ({"id": "a\0"}, "NUL"),
        ({"id": "a", "label_counts": {"\ud800": 1}}, "not valid Unicode"),
        ({"id": "é" * (limits.TEXT_BYTES // 2 + 1)}, "longer than 4,096 bytes"),
        ({"id": "a", "volume": 2**63}, "too large"),
        ({"id": "a", "custom": {"x": -(2**63) - 1}}, "too large"),
        ({"id": "a", "volume": 3, "label_counts": {"cat": 2}}, "adds up to 2"),
    ],
)
def test_what_cannot_be_stored_as_it_is_is_refused_and_the_old_file_stays(tmp_path, client, reason):
    path = save(SMALL, tmp_path / "t.h5")
    with pytest.raises(InvalidTraceError, match=reason):
        save(Trace([client]), path, force=True)
    assert load(path) == SMALL
    assert list(tmp_path.iterdir()) == [path]


def test_a_trace_built_in_memory_is_checked_before_it_is_used():
    assert as_trace(SMALL) is SMALL
    with pytest.raises(InvalidTraceError, match="is not among the clients"):
        as_trace(Trace([], [{"round": 1, "clients": [{"id": "a"}]}]))


def test_the_longest_text_is_stored_whole(tmp_path):
    ids = ["é" * (limits.TEXT_BYTES // 2), "trailing  "]
    assert load(save(Trace([{"id": id} for id in ids]), tmp_path / "t.h5")).ids == ids


@pytest.mark.parametrize("volume", [np.array([1, 2, 3]), np.array([1.5, 2]), np.array([2**63, 1], np.uint64)])
def test_columns_that_a_reader_would_refuse_are_not_written(tmp_path, volume):
    with pytest.raises(InvalidTraceError, match="/clients/volume"):
        save(fleet(volume=Numbers(volume)), tmp_path / "t.h5")
    assert not list(tmp_path.iterdir())


def test_values_behind_a_mask_do_not_reach_the_file(tmp_path):
    known = np.array([True, False])
    masked = fleet(
        epochs=Numbers(np.array([1, 77]), known=known),
        optimizer=Text(np.array([0, 1]), ["sgd", "secret", "unused"], known=known),
        label_counts=Maps(np.array([0, 1, 2]), Text.of(["cat", "secret"]), Numbers(np.array([1, 77])), known=known),
    )
    table = load(save(masked, tmp_path / "t.h5")).client_table
    assert table.read() == masked.client_table.read()
    assert table.text("optimizer").names == ["sgd"]
    assert table.maps("label_counts").keys.names == ["cat"]
    assert fingerprint(masked) == fingerprint(Trace(table))


def test_a_fingerprint_ignores_the_order_of_keys_and_nothing_else():
    def of(**fields):
        return fingerprint(Trace([{"id": "a", **fields}, {"id": "b"}]))

    assert of(label_counts={"cat": 2, "dog": 1}) == of(label_counts={"dog": 1, "cat": 2})
    others = [{}, {"volume": 0}, {"epochs": 0}, {"label_counts": {}}, {"label_counts": {"cat": 1, "dog": 2}}]
    others += [{"label_counts": {"cat": 2, "dog": 1}}, *({"custom": {"x": value}} for value in (1, 1.0, True, "1"))]
    assert len({of(**fields) for fields in others}) == len(others)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(to_json(SMALL), "looks like JSON"), ("\ufeff" + json.dumps({}), "looks like JSON"), ("id,cat\n", "other kind")],
    ids=["export", "bom", "csv"],
)
def test_other_formats_are_pointed_to_import(tmp_path, content, reason):
    (tmp_path / "t").write_text(content, "utf-8")
    with pytest.raises(InvalidTraceError, match=rf"{reason}.*not an HDF5 trace.*`tracekit import`"):
        load(tmp_path / "t")


def test_a_missing_file_a_folder_and_a_pipe_are_wrong_calls_not_invalid_traces(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, reason in (("none", "does not exist"), (".", "is a folder"), ("pipe", "not a regular file")):
        with pytest.raises(TracekitError, match=reason) as refusal:
            load(tmp_path / name)
        assert not isinstance(refusal.value, InvalidTraceError)


def test_traces_and_refusals_cross_process_boundaries(tmp_path):
    assert pickle.loads(pickle.dumps(load(save(SMALL, tmp_path / "t.h5")))) == SMALL
    with pytest.raises(InvalidTraceError) as refusal:
        from_json("[]")
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)
