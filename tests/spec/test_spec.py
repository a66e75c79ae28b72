import hashlib
import json
import re
import shutil
import subprocess

import h5py
import jsonschema
import pytest

from tests.spec import generate
from tests.spec.generate import SPEC
from tracekit.format import fingerprint, from_json, limits, load, save, to_json
from tracekit.format.encoding import shape_of
from tracekit.format.findings import FIXES, BrokenRules
from tracekit.format.rules import tables
from tracekit.schema import Document

EXPECTED = json.loads((SPEC / "conformance/expected.json").read_text())
FIXTURE = SPEC / "fixtures/1.0.h5"


def read(path):
    return from_json(path.read_bytes()) if path.suffix == ".json" else load(path)


def python_in(page):
    """Runs the Python example on a page of the specification, and gives the names that it defines."""
    names = {}
    exec(re.search(r"(?s)```python\n(.*?)```", (SPEC / page).read_text("utf-8"))[1], names)
    return names


@pytest.mark.parametrize("name", EXPECTED)
def test_each_conformance_file_gives_its_expected_result(name):
    path, expected = SPEC / "conformance" / name, EXPECTED[name]
    if "trace" in expected:
        assert read(path) == from_json(json.dumps(expected["trace"]))
    else:
        with pytest.raises(BrokenRules) as refusal:
            read(path)
        assert {finding.rule for finding in refusal.value.findings} == {expected["rule"]}
        assert "\n" not in str(refusal.value)


def test_the_rules_page_the_validator_and_the_conformance_files_share_their_ids():
    listed = re.findall(r"(?m)^\| `([a-z5-]+)` \| [^|]*MUST", (SPEC / "rules.md").read_text("utf-8"))
    assert sorted(listed) == sorted(FIXES)
    assert {result["rule"] for result in EXPECTED.values() if "rule" in result} == FIXES.keys()


def test_generated_pages_are_up_to_date():
    stale = [name for name, text in generate.texts().items() if (SPEC / name).read_text("utf-8") != text]
    assert not stale, "Run `python -m tests.spec.generate`."


def test_conformance_files_are_up_to_date(tmp_path):
    def outcomes(folder):
        results = {}
        for path in folder.glob("*valid/*"):
            try:
                results[path.relative_to(folder)] = path.read_bytes() if path.suffix == ".journal" else read(path)
            except BrokenRules as error:
                results[path.relative_to(folder)] = error.findings
        return results

    generate.write_cases(tmp_path)
    assert outcomes(tmp_path) == outcomes(SPEC / "conformance"), "Run `python -m tests.spec.generate`."


def test_every_limit_is_stated():
    assert {name for name, value in vars(limits).items() if isinstance(value, int)} == generate.LIMITS.keys()
    assert limits.CLIENTS >= 1_000_000
    assert limits.CLIENT_ROUNDS >= 10_000_000


def test_the_writer_in_the_spec_makes_a_valid_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    python_in("README.md")
    clients = load("trace.h5").clients
    assert [(client.id, client.batch_size, client.volume, client.label_counts) for client in clients] == [
        ("a", 32, 100, {"cat": 60, "dog": 40}),
        ("b", 16, 50, {"dog": 50}),
    ]


def test_the_reader_in_the_spec_reads_ours_and_every_finished_conformance_file(tmp_path):
    reader = python_in("layout.md")["read"]
    paths = [path for path in (SPEC / "conformance/valid").glob("*.h5") if path.stem not in ("killed", "number-types")]
    for path in [*paths, save(load(FIXTURE), tmp_path / "ours.h5")]:
        assert from_json(json.dumps(reader(path))) == load(path), path


@pytest.mark.skipif(not shutil.which("h5dump"), reason="needs h5dump")
def test_h5dump_reads_ours(tmp_path):
    dump = subprocess.run(["h5dump", save(load(FIXTURE), tmp_path / "t.h5")], capture_output=True, check=True)
    assert not dump.stderr
    assert all(value in dump.stdout for value in (b'"tracekit"', b'"FedAvg"', b"5000000000", b"0.41"))


def test_ours_has_a_checksum_on_every_value_and_no_string_heap(tmp_path):
    path, nodes = save(load(FIXTURE), tmp_path / "t.h5"), []
    with h5py.File(path) as file:
        file.visititems(lambda _, node: nodes.append(node))
        assert all(node.fletcher32 for node in nodes if isinstance(node, h5py.Dataset) and node.size)
    assert b"GCOL" not in path.read_bytes()


def test_the_fixture_of_1_0_never_changes_and_still_reads_the_same():
    assert hashlib.sha256(FIXTURE.read_bytes()).hexdigest()[:16] == "9f2f61d9ddd65307"
    assert load(FIXTURE) == read(FIXTURE.with_suffix(".json"))
    assert fingerprint(load(FIXTURE)) == "f978bf042efd16e8"


def test_the_newest_fixture_uses_every_field():
    def fields(shape):
        own = {(name, member.description) for name, member in shape.members.items() if member.description}
        return own.union(*map(fields, shape.members.values()))

    newest = load(max((SPEC / "fixtures").glob("*.h5")))
    used = {(place.name, place.shape.description) for table in tables(newest) for place in table.walk()}
    assert set().union(*map(fields, shape_of(Document).members.values())) <= used


def test_the_json_schema_accepts_what_we_export_and_refuses_wrong_values():
    schema = json.loads((SPEC / "trace.schema.json").read_text("utf-8"))
    validator = jsonschema.Draft202012Validator(schema)
    validator.check_schema(schema)
    validator.validate(json.loads(to_json(load(FIXTURE))))
    validator.validate({"clients": [{"id": "a"}]})
    for wrong in ({}, {"id": "a", "batch_size": 0}, {"id": "a", "batchsize": 1}, {"id": "a", "learning_rate": "NaN"}):
        assert not validator.is_valid({"clients": [wrong]})
