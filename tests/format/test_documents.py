import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.format.strategies import json_values
from tests.spec.generate import SPEC
from tracekit.errors import InvalidTraceError
from tracekit.format import from_json, limits, load, save, to_json
from tracekit.format.trace import Trace

FULL = (SPEC / "fixtures/1.0.json").read_text()


def client(fields):
    return f'{{"clients": [{{"id": "z"}}, {{"id": "a", {fields}}}]}}'


def test_the_export_is_strict_json_with_every_key():
    document = json.loads(to_json(from_json(FULL)), parse_constant=pytest.fail)
    assert document["rounds"][2]["metrics"]["central"] == {"accuracy": "NaN", "loss": "Infinity", "margin": "-Infinity"}
    assert document["clients"][1]["batch_size"] is None
    assert {"id", "phase", "status", "seconds", "metrics"} <= document["rounds"][1]["clients"][1].keys()


def test_nan_is_a_number_in_a_metric_and_text_in_a_setting():
    trace = from_json(FULL)
    assert math.isnan(trace.rounds[2].metrics.central["accuracy"])
    assert trace.run.config == {"rounds": 4, "fraction": 0.5, "augment": False, "note": "NaN", "secret": None}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_changes_nothing(encoding):
    text = '{"clients": [{"id": "Zürich"}]}'
    assert from_json(text.encode(encoding)).ids == from_json("\ufeff" + text).ids == ["Zürich"]


def test_python_s_bare_nan_and_a_version_typed_as_a_number_are_understood():
    trace = from_json('{"format_version": 1.0, "clients": [], "rounds": [{"round": 1, "update_norm": NaN}]}')
    assert trace.format_version == "1.0"
    assert math.isnan(trace.rounds[0].update_norm)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (client('"epochs": true'), "clients[1].epochs is True, but must be a whole number"),
        (client('"epochs": 1.5'), "clients[1].epochs is 1.5, but must be a whole number"),
        (client('"epochs": "4"'), "clients[1].epochs is '4', but must be a whole number"),
        (client('"volume": 1e17'), "clients[1].volume is 1e+17"),
        (client(f'"volume": {2**63}'), "clients[1].volume is too large"),
        (client(f'"learning_rate": {10**400}'), "clients[1].learning_rate is too large"),
        (client(f'"volume": 1{"0" * 5000}'), "too large"),
        (client('"learning_rate": "NaN"'), "must be a finite number"),
        (client('"label_counts": {"cat": 1, "dog": null}'), "clients[1].label_counts['dog'] has no value"),
        (client('"label_counts": [1, 2]'), "clients[1].label_counts is [1, 2], but must be a mapping"),
        (client('"label_counts": {"cat": 1, "cat": 2}'), "the key 'cat'"),
        (client('"changes": [{"round": 1}, {"epochs": 1}]'), "clients[1].changes[1].round has no value"),
        (
            client('"Batch-Size": 32'),
            "clients[1].'Batch-Size' is not a field of the format (did you mean 'batch_size'?)",
        ),
        ('{"clients": [{"id": 1.10}]}', "clients[0].id is 1.1, but must be text"),
        ('{"clients": ["a"]}', "clients[0] is 'a', but must be a record"),
        ('{"client": []}', "client is not a field of the format (did you mean 'clients'?)"),
        ('{"rounds": []}', "clients is missing"),
        ('{"format_version": 1.1, "clients": []}', "format_version is 1.1, which is not a version"),
        ('{"format_version": "2.0", "clients": []}', "reads only 1.x. Upgrade"),
        ("[]", "must be an object with `clients`"),
        ('{"clients": [\n{"id": "a"}', "line 2, column 12 is not JSON"),
        (b'{"clients": [{"id": "Z\xfcrich"}]}', "byte 22 is not UTF-8"),
        ("[" * 100_000, "nested too deeply"),
        (f'{{"format_version": "1.1", "clients": [], "deep": {"[" * 100}{"]" * 100}}}', "levels"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_mistake_is_named_with_its_place(text, message):
    with pytest.raises(InvalidTraceError) as refusal:
        from_json(text)
    assert message in str(refusal.value)


def test_a_later_version_cannot_make_a_column_of_every_row_s_own_key():
    clients = [{"id": str(number), f"field{number}": 1} for number in range(limits.LATER_FIELDS + 1)]
    with pytest.raises(InvalidTraceError, match="fields of a later version, and the limit is"):
        from_json(json.dumps({"format_version": "1.1", "clients": clients}))


@given(values=st.lists(json_values, min_size=6, max_size=6))
def test_any_fields_of_a_later_minor_version_survive_json_and_hdf5(tmp_path, values):
    document = {
        "format_version": "1.12",
        "new": values[0],
        "run": {"new": values[1]},
        "clients": [{"id": "a", "volume": 3, "new": values[2]}, {"id": "b", "new": values[3]}],
        "rounds": [{"round": 1, "metrics": {"new": values[4]}, "clients": [{"id": "a", "new": values[5]}]}],
    }
    trace = load(save(from_json(json.dumps(document)), tmp_path / "t.h5", force=True))
    after = json.loads(to_json(load(save(trace, tmp_path / "t.h5", force=True))))
    round = after["rounds"][0]
    kept = [after, after["run"], *after["clients"], round["metrics"], round["clients"][0]]
    assert json.dumps([record["new"] for record in kept]) == json.dumps(values)
    assert (after["format_version"], trace.clients[0].volume) == ("1.12", 3)


def slots(node):
    """Each container and key in parsed JSON."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


def accepted_whole_or_refused_in_one_line(text):
    try:
        trace = from_json(text)
    except InvalidTraceError as error:
        return "\n" not in str(error)
    return from_json(to_json(trace)) == trace == Trace(list(trace.clients), list(trace.rounds), trace.run)


@settings(max_examples=150)
@given(slot=st.integers(0, 10_000), value=json_values | st.floats() | st.integers() | st.text(st.characters()))
def test_any_value_in_any_place_is_accepted_whole_or_refused_in_one_line(slot, value):
    document = json.loads(FULL)
    places = list(slots(document))
    container, key = places[slot % len(places)]
    container[key] = value
    assert accepted_whole_or_refused_in_one_line(json.dumps(document))


@settings(max_examples=100)
@given(start=st.integers(0, len(FULL)), cut=st.integers(0, 20), noise=st.binary(max_size=4))
def test_any_damage_to_the_text_is_accepted_whole_or_refused_in_one_line(start, cut, noise):
    assert accepted_whole_or_refused_in_one_line(FULL.encode()[:start] + noise + FULL.encode()[start + cut :])
