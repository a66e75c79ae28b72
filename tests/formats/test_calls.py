"""Wrong calls, and outputs that would take another file's place."""

import pytest

import tracekit
import tracekit_formats as formats
from tracekit import Trace, TracekitError

TABLE = "client,cat,dog\na,5,3\n"
TRACE = Trace([{"id": "a", "volume": 3}])


@pytest.mark.parametrize(
    ("function", "arguments", "keywords", "cause"),
    [
        ("import_trace", [], {}, "missing"),
        ("import_trace", [3], {}, "must be a path"),
        ("import_trace", [["t.csv"]], {}, "must be a path"),
        ("import_trace", ["gone.csv"], {}, "does not exist"),
        ("import_trace", ["t.csv"], {"client_colum": "a"}, "Did you mean 'client_column'"),
        ("import_trace", ["t.csv"], {"client_column": 0}, "client_column must be a string"),
        ("import_trace", ["t.csv"], {"ignore_columns": "cat"}, "ignore_columns must be a list"),
        ("import_trace", ["t.csv"], {"where": [1]}, "where must be"),
        ("import_trace", ["t.csv"], {"encoding": None}, "encoding must be"),
        ("import_trace", ["t.csv"], {"encoding": "klingon"}, "not a text encoding"),
        ("import_trace", ["t.csv"], {"decimal": ";"}, "--decimal"),
        ("import_trace", ["t.csv"], {"keep_columns": ["owl"]}, "no column 'owl'"),
        ("from_history", [{}], {}, "Flower History"),
        ("from_result", [None], {}, "Result"),
        ("from_partitioner", ["mnist"], {}, "partitioner"),
        ("to_frames", [None], {}, "must be a Trace"),
        ("to_frames", ["gone.h5"], {}, "gone.h5"),
        ("export_csv", [TRACE], {}, "missing"),
        ("export_csv", [TRACE, "t.csv/tables"], {}, "t.csv"),
        ("write_csv", ["out.csv", [1], []], {}, "header must be"),
        ("write_csv", ["out.csv", ["n"], [1]], {}, "must be a list"),
    ],
)
def test_a_wrong_call_raises_our_error(function, arguments, keywords, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text(TABLE)
    with pytest.raises(TracekitError, match=cause):
        getattr(formats, function)(*arguments, **keywords)


@pytest.mark.parametrize("output", ["in", "./sub/../in", "soft", "hard"])
@pytest.mark.parametrize("command", [["import"], ["import", "t.csv", "--evaluation"], ["export"]])
def test_force_never_replaces_an_input(cli, tmp_path, command, output):
    source = tmp_path / "in"
    (tmp_path / "t.csv").write_text(TABLE)
    if command == ["export"]:
        tracekit.save(TRACE, source)
    else:
        source.write_text(TABLE)
    before = source.read_bytes()
    (tmp_path / "sub").mkdir()
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    outcome = cli(*command, "in", "-o", output, "--force")
    assert (outcome.code, source.read_bytes()) == (2, before)
    assert "is an input" in outcome.err


def test_export_csv_never_replaces_its_trace(tmp_path):
    path = tracekit.save(TRACE, tmp_path / "rounds.csv")
    with pytest.raises(TracekitError, match="is an input"):
        formats.export_csv(path, tmp_path, force=True)
    assert tracekit.load(path) == TRACE


def test_an_import_takes_the_next_name_if_another_finishes_first(cli, tmp_path, monkeypatch):
    read = formats.import_trace

    def overtaken(*files, **options):
        (tmp_path / "t.h5").write_text("the other's")
        return read(*files, **options)

    monkeypatch.setattr(formats, "import_trace", overtaken, raising=False)
    (tmp_path / "t.csv").write_text(TABLE)
    assert cli("import", "t.csv", "--force").out.startswith("Wrote t-2.h5: 1 client, 8 samples")
    assert (tmp_path / "t.h5").read_text() == "the other's"


@pytest.mark.parametrize(
    ("options", "taken", "code"), [(["-o", "t.json"], "t.json", 2), (["--format", "csv"], "t-csv", 0)]
)
def test_an_export_leaves_what_another_wrote_meanwhile(cli, tmp_path, monkeypatch, options, taken, code):
    load = tracekit.format.load

    def overtaken(path):
        (tmp_path / taken).write_text("the other's")
        return load(path)

    tracekit.save(TRACE, tmp_path / "t.h5")
    monkeypatch.setattr(tracekit.format, "load", overtaken)
    outcome = cli("export", "t.h5", *options)
    assert (outcome.code, (tmp_path / taken).read_text()) == (code, "the other's")
    assert ("already exists" if code else "to t-csv-2.") in outcome.err
