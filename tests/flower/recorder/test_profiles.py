"""What a client's reports add up to, and that no report can spoil a trace."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.flower.recorder import fleet
from tracekit import Trace, load, validate
from tracekit.schema import Profile
from tracekit_flower import record
from tracekit_flower.recorder.profiles import Timeline, facts_in, with_weight


def client_after(*profiles, weight=None):
    timeline = Timeline()
    for number, profile in enumerate(profiles, 1):
        timeline.observe(number, with_weight(facts_in(profile), "train", weight))
    return timeline.client("a")


def partial(**counts):
    return {"volume": 10, "label_counts": counts, "origins": {"label_counts": "partial"}}


def test_a_changed_value_is_a_change_that_holds_the_whole_profile(path):
    def script(client, number):
        return {"id": "a", "profile": {"volume": 5, "learning_rate": [0.1, 0.1, 0.01, 0.001][number - 1]}}, {}

    fleet.recorded(fleet.numbered_loop(4), fleet.scripted(script), nodes=1, path=path)
    (client,) = load(path).clients
    assert client.learning_rate == 0.1
    assert [(each.round, each.learning_rate, each.volume) for each in client.changes] == [(3, 0.01, 5), (4, 0.001, 5)]


def test_a_value_that_is_not_reported_is_no_change():
    client = client_after({"epochs": 2, "batch_size": 8}, {"epochs": 2}, {}, {"batch_size": 8})
    assert (client.epochs, client.batch_size, client.changes) == (2, 8, [])


def test_values_that_are_seen_later_fill_in_every_earlier_profile():
    client = client_after({"epochs": 1}, {"epochs": 2}, {"eval_volume": 3, "eval_label_counts": {"x": 3}})
    assert [profile.eval_label_counts for profile in (client, *client.changes)] == [{"x": 3}] * 2


def test_partial_counts_keep_the_largest_part_seen_and_give_way_to_whole_ones():
    parts = [partial(a=2, b=2), partial(a=1, b=5), partial(a=3, b=3), partial(a=4)]
    client = client_after(*parts)
    assert (client.label_counts, client.changes) == ({"a": 1, "b": 5}, [])
    client = client_after(*parts, {"volume": 10, "label_counts": {"a": 4, "b": 6}}, partial(a=1))
    assert (client.label_counts, client.changes, client.origins) == ({"a": 4, "b": 6}, [], {})


def test_counts_do_not_outlive_the_volume_that_they_added_up_to():
    client = client_after({"volume": 3, "label_counts": {"a": 3}}, {"volume": 4})
    assert (client.changes[0].volume, client.changes[0].label_counts) == (4, None)


def test_the_weight_never_overrides_a_reported_volume():
    client = client_after({}, {"volume": 320}, {}, weight=10)
    assert (client.volume, client.changes, client.origins) == (320, [], {})


def test_with_only_the_server_attached_volumes_are_unverified(path, notes):
    fleet.run(record(fleet.server(lambda grid, context: fleet.fedavg(grid)), path), fleet.message_client())
    trace = load(path)
    assert [client.volume for client in trace.clients] == fleet.VOLUMES
    assert trace.clients[0].origins == {"volume": "unverified", "eval_volume": "unverified"}
    entry = trace.rounds[1].clients[1]
    assert (entry.weight, entry.metrics, entry.seconds) == (16, {"loss": 0.25}, None)
    assert entry.round_trip_seconds > 0 and trace.rounds[1].update_norm > 0
    assert sum("record(app)" in note for note in notes) == 1


def test_the_mean_of_one_update_is_withheld_with_that_update():
    trace = fleet.recorded(fleet.numbered_loop(1), record(fleet.message_client(), update_norms=False), nodes=1).trace
    assert trace.rounds[0].update_norm is None


WITH_NEW_FIELDS = """
import importlib.util, json, sys
spec = importlib.util.find_spec("tracekit.schema")
added = "    momentum: Amount | None = None\\n    layers: Positive | None = None\\n    shuffles: bool | None = None\\n"
source = spec.loader.get_source(spec.name).replace("    batch_size: ", added + "    batch_size: ")
with open(sys.argv[1] + ".py", "w") as file:
    file.write(source)
spec = importlib.util.spec_from_file_location(spec.name, file.name)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

from tests.flower.recorder import fleet
from tracekit import load
sent = [{"momentum": 0.9, "layers": 3, "shuffles": True}, {"momentum": -1, "layers": 0, "shuffles": [1]}]
client = fleet.scripted(lambda client, _: ({"id": str(client), "profile": sent[client]}, {}))
fleet.recorded(fleet.numbered_loop(1), client, nodes=2, path=sys.argv[1])
print(json.dumps([[each.momentum, each.layers, each.shuffles] for each in load(sys.argv[1]).clients]))
"""


def test_a_scalar_field_that_is_added_to_the_schema_is_recorded_and_checked(path):
    command = [sys.executable, "-c", WITH_NEW_FIELDS, path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[0.9, 3, True], [None, None, None]]


BAD_REPORTS = {
    "not JSON": "{",
    "bytes": b"\xff",
    "a list": "[1]",
    "deep": "[" * 100_000,
    "long number": '{"steps": ' + "9" * 5000 + "}",
    "huge": json.dumps({"id": "x", "profile": {"label_counts": {str(n): 1 for n in range(200_000)}}}),
    "wrong types": {"id": 5, "seconds": "1", "steps": -1, "update_norm": -1, "profile": {"origins": [], "volume": []}},
    "out of range": {"seconds": 1e999, "steps": 10**30, "profile": {"batch_size": 0, "epochs": 1.5, "volume": 10**400}},
    "unstorable": {"id": "\0\ud800" * 5000, "profile": {"optimizer": "\0", "custom": {"\0": 10**30, "é" * 9000: 1}}},
    "contradiction": {"profile": {"volume": 1, "label_counts": {"a": 5}, "origins": {"volume": {}, "x": "y"}}},
}


@pytest.mark.parametrize("name", BAD_REPORTS)
def test_a_bad_report_spoils_only_its_own_row(name, path, notes):
    def script(client, number):
        if client == 1:
            return BAD_REPORTS[name], {"num-examples": -3, "\0": 1, "": 2, "big": 10**400, "long": [0.0] * 10_001}
        return {"id": "ac"[client // 2], "seconds": 0.0, "profile": {"epochs": 3}}, {"num-examples": 2, "loss": 1}

    fleet.recorded(fleet.numbered_loop(2), fleet.scripted(script), path=path)
    trace = load(path)
    assert [client.epochs for client in trace.clients if client.id in ("a", "c")] == [3, 3]
    assert [len(each.clients) for each in trace.rounds] == [3, 3]
    (spoilt,) = (entry for entry in trace.rounds[1].clients if entry.id not in ("a", "c"))
    assert (spoilt.status, spoilt.weight, spoilt.metrics) == ("ok", None, {"\ufffd": 1.0})
    assert notes == []


small = st.integers(0, 4)
counts = st.dictionaries(st.sampled_from("abc"), small)
NAMES = [name for name in Profile.model_fields if name != "origins"]
ORIGINS = ["declared", "partial", "unverified", "noised", "suppressed", "withheld"]
profiles = st.fixed_dictionaries(
    {"origins": st.dictionaries(st.sampled_from(NAMES), st.sampled_from(ORIGINS))},
    optional={name: counts if name.endswith(("counts", "custom")) else small for name in NAMES},
)


@settings(max_examples=150)
@given(st.lists(profiles, max_size=6), st.none() | small)
def test_any_sequence_of_reports_gives_a_valid_client(reports, weight):
    assert validate(Trace([client_after(*reports, weight=weight)])) == []
