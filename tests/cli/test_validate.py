import json
import subprocess
import sys

from tests.spec import cases
from tests.spec.generate import SPEC

VALID, INVALID = SPEC / "fixtures/1.0.h5", SPEC / "conformance/invalid/label-sum.h5"


def test_a_valid_trace_exits_with_0(cli):
    result = cli("validate", VALID)
    assert (result.code, result.out, result.err) == (0, f"{VALID}: valid\n", "")


def test_one_invalid_trace_among_several_exits_with_1_and_gives_rule_place_and_fix(cli):
    result = cli("validate", INVALID, VALID)
    assert result.code == 1
    assert result.out.splitlines() == [
        f"{INVALID}: invalid: clients[1].label_counts (client 'b') adds up to 4, but volume is 5. "
        "Correct one of them, or mark the inexact one in `origins`. [label-sum]",
        f"{VALID}: valid",
    ]


def test_what_is_not_a_trace_exits_with_1_and_is_pointed_to_import(cli):
    result = cli("validate", VALID.with_suffix(".json"))
    assert (result.code, len(result.out.splitlines())) == (1, 1)
    assert "tracekit import" in result.out


def test_a_missing_file_or_a_wrong_call_exits_with_2_and_the_others_are_still_checked(cli):
    result = cli("validate", "none.h5", INVALID)
    assert result.code == 2
    assert "none.h5 does not exist" in result.err
    assert "[label-sum]" in result.out
    assert cli("validate").code == cli("validate", ".").code == 2


def test_json_has_every_file_and_finding(cli):
    result = cli("validate", "--json", VALID, INVALID, "none.h5")
    report = json.loads(result.out)
    assert (report["valid"], [trace["valid"] for trace in report["traces"]]) == (False, [True, False, False])
    (finding,) = report["traces"][1]["findings"]
    assert (finding["rule"], finding["place"]) == ("label-sum", "clients[1].label_counts (client 'b')")
    assert finding["fix"].startswith("Correct one")
    assert "does not exist" in report["traces"][2]["error"]


def test_each_finding_has_one_line_whatever_the_file_s_names_hold(cli, tmp_path):
    path = cases.write(tmp_path / "t.h5", {"clients/[red]\x1b[2J\nx": [1, 2], "clients/epochs": [1]})
    result = cli("validate", path)
    assert len(result.out.splitlines()) == 3
    assert "2 findings" in result.out
    assert "[red]\\x1b[2J\\nx" in result.out


def test_validate_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tracekit", "validate", VALID]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "h5py" in imported
    assert not imported & {"torch", "flwr", "scipy", "pandas", "matplotlib"}
