import csv
import json
import math

import pandas as pd
import pytest

import tracekit
from tracekit import Trace
from tracekit_formats import import_trace, to_frames, write_csv

TRACE = Trace(
    [
        {"id": "007", "volume": 3, "label_counts": {"cat": 1, "-3": 2}, "custom": {"cores": 4}},
        {"id": "=cmd|'/c calc'!A0", "changes": [{"round": 2, "epochs": 3, "eval_label_counts": {"@SUM(A1)": 1}}]},
    ],
    [
        {
            "round": 1,
            "metrics": {"central": {"loss": math.nan, "accuracy": 0.5, "recall": [0.25, 1.0]}},
            "clients": [{"id": "007", "seconds": 1.5, "metrics": {"+loss": -2.0}}],
        }
    ],
)


@pytest.fixture
def path(tmp_path):
    return tracekit.save(TRACE, tmp_path / "trace.h5")


def rows(path, **dialect):
    return list(csv.reader(path.read_text().splitlines(), **dialect))


def test_json_goes_to_standard_output_and_comes_back_equal(cli, path, tmp_path):
    printed = cli("export", path, "--format", "json").out
    assert json.loads(printed)["rounds"][0]["metrics"]["central"]["loss"] == "NaN"
    (tmp_path / "copy.json").write_text(printed)
    assert cli("import", "copy.json").code == 0
    assert tracekit.load("copy.h5") == TRACE
    assert cli("import", "copy.json", "-o", "copy.h5").code == 2


def test_csv_tables_are_tidy_and_hold_no_formula(cli, path, tmp_path):
    assert cli("export", path, "--format", "csv", "-o", "tables").code == 0
    assert rows(tmp_path / "tables/label_counts.csv") == [
        ["id", "from_round", "split", "label", "count"],
        ["007", "0", "train", "cat", "1"],
        ["007", "0", "train", "-3", "2"],
        ["'=cmd|'/c calc'!A0", "2", "evaluate", "'@SUM(A1)", "1"],
    ]
    assert rows(tmp_path / "tables/client_metrics.csv")[1] == ["1", "007", "train", "'+loss", "", "-2.0"]
    assert not [
        cell for table in (tmp_path / "tables").iterdir() for row in rows(table) for cell in row if cell[:1] in [*"=+@"]
    ]
    assert import_trace(tmp_path / "tables/round_metrics.csv").curves["central.accuracy"].values.tolist() == [0.5]
    assert cli("export", path, "--format", "csv", "-o", "tables").code == 2


@pytest.mark.parametrize("text", ["=1+1", " =1+1", "\t=1", "-A1", "a;=1+1", "a\n+A1", 'a;"=1', "＝1"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_text_is_no_formula_whatever_a_spreadsheet_splits_at(text, delimiter, tmp_path):
    write_csv(tmp_path / "out.csv", ["n", text], [[1, text]])
    cells = [cell.strip() for row in rows(tmp_path / "out.csv", delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@＝"))]


def test_frames_keep_ids_as_text_and_unknown_apart_from_zero():
    frames = to_frames(TRACE)
    assert frames["clients"]["id"][0] == "007"
    assert frames["clients"]["volume"].tolist() == [3, pd.NA]
    recall = frames["round_metrics"].query("metric == 'recall'")
    assert list(zip(recall["position"], recall["value"], strict=True)) == [(0, 0.25), (1, 1.0)]
    assert frames["client_rounds"][["round", "id", "status", "seconds"]].values.tolist() == [[1, "007", "ok", 1.5]]
    assert all(frame.empty for frame in to_frames(Trace([])).values())
