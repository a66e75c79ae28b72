import json
import math
import subprocess
import sys

import pytest

from tests.comparison.examples import curve_trace, fleet
from tracekit import Trace, diff, save
from tracekit.cli.diff import print_curves


@pytest.fixture
def compare(cli):
    def run(a, b, *options):
        return cli("diff", save(a, "a.h5", force=True), save(b, "b.h5", force=True), *options)

    return run


def test_equal_traces_exit_with_0_even_with_nan(compare):
    outcome = compare(curve_trace([0.5, math.nan], seed=1), curve_trace([0.5, math.nan], seed=2))
    assert outcome.code == 0
    assert "Same" in outcome.out
    assert "seed" in outcome.out


def test_different_traces_exit_with_1_and_say_why(compare):
    other = fleet()
    other["clients"][1]["custom"] = {"[red]\x1b[2J": "x"}
    outcome = compare(Trace(**fleet()), Trace(**other))
    assert outcome.code == 1
    assert r"client site-1: '[red]\x1b[2J' is absent in A, 'x' in B" in outcome.out


def test_tables_give_percentage_points_and_json_the_own_unit(compare):
    a, b = curve_trace([0.5, 0.6]), curve_trace([0.52, 0.62])
    row = next(line for line in compare(a, b).out.splitlines() if "central.accuracy" in line)
    assert row.split() == ["central.accuracy", "4", "+2", "60.00%", "62.00%", "60.00%", "62.00%"]
    assert "own unit: 0.0004" in compare(a, b).out
    assert json.loads(compare(a, b, "--json").out)["metrics"]["central.accuracy"]["mse"] == pytest.approx(0.0004)


def test_json_is_strict_when_a_run_diverged(compare):
    printed = compare(curve_trace([1, 2], "loss"), curve_trace([1, math.nan], "loss"), "--json").out
    assert json.loads(printed, parse_constant=pytest.fail)["metrics"]["central.loss"]["last"]["b"] == "NaN"


@pytest.mark.parametrize(
    ("limits", "code"),
    [
        (["central.accuracy=0.01"], 0),
        (["accuracy=0.01", "loss=1"], 0),
        (["accuracy=0.01", "loss=0.0001"], 1),
        (["accuracy=100pt"], 0),
        (["accuracy=5pt"], 1),
        (["accuracy=5"], 2),
        (["loss=5pt"], 2),
        (["loss=inf"], 2),
        (["f1=1"], 2),
        (["accuracy"], 2),
        (["accuracy=1%"], 2),
        (["accuracy=-1"], 2),
    ],
)
def test_max_mse_alone_decides(compare, limits, code):
    outcome = compare(Trace(**fleet()), Trace(**fleet(seed=1, lift=0.05)), *(f"--max-mse={text}" for text in limits))
    assert outcome.code == code
    assert ["Passed", "Failed", "Error"][code] in outcome.out + outcome.err


def test_a_missing_or_foreign_file_is_trouble(cli, tmp_path):
    (tmp_path / "notes.h5").write_text("not a trace")
    good = save(curve_trace([0.5]), "a.h5")
    assert [cli("diff", good, other).code for other in ("absent.h5", "notes.h5")] == [2, 2]


def test_a_replay_on_other_data_closes_without_an_mse(capsys):
    print_curves(diff(curve_trace([0.5], dataset="cifar10"), curve_trace([0.9], dataset="synthetic")))
    printed = capsys.readouterr().out
    assert "Not a measure of fidelity: the data sets differ" in printed
    assert "MSE" not in printed


def test_diff_and_show_import_nothing_heavy(tmp_path):
    path = str(save(Trace(**fleet()), tmp_path / "a.h5"))
    script = f"""
import contextlib, sys
from tracekit.cli.main import main
for arguments in (["diff", {path!r}, {path!r}], ["show", {path!r}]):
    with contextlib.suppress(SystemExit):
        main(arguments)
print("heavy:", sorted({{"scipy", "pandas", "matplotlib", "torch", "flwr"}} & set(sys.modules)))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "Same" in printed
    assert printed.endswith("heavy: []\n")
