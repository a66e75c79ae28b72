import math

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from tracekit import TracekitError
from tracekit_formats import import_trace

CLEAN = "client,batch_size,cat,dog\n007,32,1200,40\nZürich,16,0,2500\nsouth,8,3,19\n"
HELD = {
    "007": (32, 1240, {"cat": 1200, "dog": 40}),
    "Zürich": (16, 2500, {"dog": 2500}),
    "south": (8, 22, {"cat": 3, "dog": 19}),
}


def held(trace):
    return {client.id: (client.batch_size, client.volume, client.label_counts) for client in trace.clients}


def counts(trace):
    return {client.id: client.label_counts for client in trace.clients}


def curves(trace):
    return {name: dict(zip(c.rounds.tolist(), c.values.tolist(), strict=True)) for name, c in trace.curves.items()}


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "decimal commas": "client;batch_size;cat;dog\n007;32,0;1.200,0;40\nZürich;16;0;2.500\nsouth;8;3;19\n",
    "thousands points": CLEAN.replace(",", ";").replace("1200", "1.200").replace("2500", "2.500"),
    "thousands commas": CLEAN.replace("1200", '"1,200"').replace("2500", '"2,500"'),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "titles": "Label counts, by site\nExported:,2024-05-01,,\n,,,\n" + CLEAN,
    "empty rows and a footnote": CLEAN.replace("\n", "\n\n,,,\n") + "Source: our survey\n",
    "totals row": CLEAN + "Total,,1203,2559\n",
    "unnamed totals row": CLEAN + ",,1203,2559\n",
    "totals row in another language": CLEAN + "Toplam,,1203,2559\n",
    "totals row with more words": CLEAN + "Total (3 sites),,1203,2559\n",
    "totals row first": CLEAN.replace("007", "All three,,1203,2559\n007"),
    "subtotals": CLEAN.replace("south", "North total,,1200,2540\nsouth") + "South total,,3,19\n",
    "maximum": CLEAN + "Max,32,1200,2500\n",
    "totals column first": "id,Total cases,bs,cat,dog\n007,1240,32,1200,40\nZürich,2500,16,0,2500\nsouth,22,8,3,19\n",
    "row numbers": "No.,client,batch_size,cat,dog\n1,007,32,1200,40\n2,Zürich,16,0,2500\n3,south,8,3,19\n",
    "merged titles": "Site,bs,Kind,,Total\n,,cat,dog,\n007,32,1200,40,1240\nZürich,16,0,2500,2500\nsouth,8,3,19,22\n",
    "totals column": "client,batch_size,cat,dog,Sum\n007,32,1200,40,1240\nZürich,16,0,2500,2500\nsouth,8,3,19,22\n",
    "foreign totals": "id,bs,cat,dog,合計\n007,32,1200,40,1240\nZürich,16,0,2500,2500\nsouth,8,3,19,22\n",
    "other case": CLEAN.replace("client,batch_size", "CLIENT ID,Batch Size"),
    "a title with its symbol": CLEAN.replace("batch_size", "Mini-batch size (B)"),
    "accented titles": CLEAN.replace("client", "Centré"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "spaces and empty zeros": CLEAN.replace(",0,", ",,").replace(",", " , "),
    "data frame index": ",client,batch_size,cat,dog\n0,007,32,1200,40\n1,Zürich,16,0,2500\n2,south,8,3,19\n",
    "untitled ids": CLEAN.replace("client", ""),
    "moved right": "".join(f",,{line}\n" for line in CLEAN.splitlines()),
    "transposed": "label,007,Zürich,south\nbatch_size,32,16,8\ncat,1200,0,3\ndog,40,2500,19\n",
    "long": "site,bs,label,count\n007,32,cat,1200\n007,32,dog,40\nZürich,16,dog,2500\nsouth,8,cat,3\nsouth,8,dog,19\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_trace(read, form):
    assert held(read(SAVED[form])) == HELD


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("client,cat\n", "a header and no rows"),
        ("a,5,3\nb,1,2\n", "line 1 should be the header"),
        ("zip,cat,dog\n1000,5,3\n2000,1,2\n", "could hold ids or counts"),
        ("client;cat\na;1.000\nb;2.000\n", "could be 1 or 1000"),
        ("client,cat,dog\na,5,-3\n", "line 2, column 'dog': '-3'"),
        ("client,cat,dog\na,5,3\nb,x,1\n", "line 3, column 'cat': 'x' is not a number"),
        ("client,cat,dog\na,5,3\nb,n/a,1\n", "could be 0 or unknown"),
        ("client,cat,dog\na,5,2.5\nb,70,1\n", "'2.5' is not a count"),
        ("client,cat,dog\na,0.5,0.5\n", "shares and no total"),
        ("client,cat,dog,total\na,5,3,9\n", "add up to 8, but its total is 9"),
        ("client,cat\na,5\nTotal,6\n", "looks like the totals"),
        ("client,cat,dog,total\na,25%,75%,100%\nb,50%,50%,100%\n", "'total' is the sum of the shares"),
        ("client,cat,dog,total\na,0.25,0.75,1\n", "'total' is the sum of the shares"),
        ("client,cat,dog,total\na,30,68,120\nb,40,63,125\n", "add up to 98, but its total is 120"),
        ("client,cat,dog,Total cases\na,5,3,9\n", "'Total cases' looks like a total"),
        ("client,cat,dog,share\na,25,73,2%\n", "'share' has percentages, and 'cat' has none"),
        ("client cat dog\na 5 3\n", "only one column"),
        ("client,cat,epochs run\na,5,3\n", "hardly a label"),
        ("client,N,S,V\na,90,3,1\n", "under 'N'"),
        ("client,Y,N\na,10,3\nb,4,10\n", "'Y' could hold counts or labels"),
        ("client,samples,classes\na,10,3\nb,40,2\n", "distinct_labels"),
        ("client,train,test,cat\na,10,3,4\n", "splits, not labels"),
        ("client,cat,dog\na,<5,30\n", "'<5' is not a number"),
        ("client,cat,dog\na,1 (25%),3 (75%)\n", "is not a number"),
        ("client,label,count\na,cat,1\na,Total,2\n", "not the sum"),
        ("client,label,count\na,cat,1\nAll,cat,2\n", "looks like the totals"),
        ("epoch,accuracy,loss\n1,0.4,1.5\n", "`round`"),
        ("client,cat\na,5\na,6\n", "'a' stands more than once"),
        ("client,cat,cat\na,5,6\n", "'cat' stands more than once"),
        ("client,cat\na,5,6\n", "has 3 cells"),
        ('client,cat\n"a,5\nb,6\n', "quotes"),
        ("client,batch_size\na,0\n", "1 or more"),
        ("client,label\na,Cat\na,cat\n", "letter case"),
        ("client,label\na,cat\n,dog\n", "line 3, column 'client' is empty"),
        ("client,label_name,label_id\na,cat,1\n", "--label-column"),
        ("client,label,count\na,cat,1\na,cat,2\n", "--where"),
        ("round,loss\n1,2\n1,3\n", "both round 1"),
        (CLEAN.encode("cp1252"), "--encoding"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(TracekitError, match=cause):
        read(text)


def test_the_options_that_messages_suggest_settle_the_doubt(read):
    assert held(read(CLEAN.encode("cp1252"), encoding="cp1252")) == HELD
    assert counts(read("client;cat\na;1.000\n", decimal=",")) == {"a": {"cat": 1000}}
    assert counts(read("cat,dog\n5,3\n", client_column="none")) == {"0": {"cat": 5, "dog": 3}}
    assert counts(read("zip,cat,age\n1000,5,3\n", client_column="ZIP", ignore_columns=["age"])) == {"1000": {"cat": 5}}
    assert counts(read("client,label\na,Cat\na,cat\n", case_sensitive=True)) == {"a": {"Cat": 1, "cat": 1}}


@pytest.mark.parametrize("row", ["0.333,0.333,0.333", "33.3%,33.3%,33.3%", "33,33,33"])
def test_rounded_shares_become_counts_with_the_exact_total(read, row):
    (client,) = read(f"Class frequencies:\nclient,a,b,c,Amount\nClient   0,{row},1000\n").clients
    assert (client.id, client.volume, sorted(client.label_counts.values())) == ("Client   0", 1000, [333, 333, 334])


@pytest.mark.parametrize(
    ("text", "volumes"),
    [
        ("client,cat,dog\nAnna,10,3\nMax,4,10\n", [13, 14]),
        ("client,cat,dog\nleft,10,0\nright,0,20\nnone,0,0\nboth,10,20\n", [10, 20, 0, 30]),
        ("client,cat,dog\nc1,1,2\nc2,2,4\nc3,3,6\nc4,6,12\n", [3, 6, 9, 18]),
        ("client,cat,dog,owl\nx,1,0,1\ny,0,5,5\nz,0,0,0\n", [2, 10, 0]),
        ("client,cat,dog\nSt Mary,5,1\nAll Saints,2,2\n", [6, 4]),
        ("client,label,count\na,ALL,3\na,AML,4\n", [7]),
    ],
)
def test_clients_and_labels_that_only_resemble_summaries_are_kept(read, text, volumes):
    assert [client.volume for client in read(text).clients] == volumes


def test_totals_among_rows_of_counts_are_not_samples(read):
    text = "client,label,count\na,cat,1\na,dog,2\na,Total,3\nAll,cat,1\nAll,dog,2\nAll,Total,3\n"
    assert counts(read(text)) == {"a": {"cat": 1, "dog": 2}}


def test_columns_that_are_named_like_clients_are_clients(read):
    found = counts(read(",Site A,Site B\ncat,1,2\ndog,3,0\n"))
    assert found == {"Site A": {"cat": 1, "dog": 3}, "Site B": {"cat": 2}}


def test_columns_that_are_named_like_fields_are_not_metrics(read):
    (first,) = read("round,nodes_online,update_norm\n1,3,0.5\n").rounds
    assert (first.nodes_online, first.update_norm, first.metrics.central) == (3, 0.5, {})
    assert read("round,client,bytes_up\n1,a,70\n").rounds[0].clients[0].bytes_up == 70


def test_a_log_that_trains_in_round_0_is_numbered_from_1(read):
    trace = read("round,client,seconds\n0,a,1\n1,b,1\n")
    assert [(each.round, each.clients[0].id) for each in trace.rounds] == [(1, "a"), (2, "b")]
    assert read("round,client,phase\n0,a,evaluate\n1,a,train\n").rounds[0].round == 0


def test_every_mistake_in_json_is_listed(read):
    with pytest.raises(TracekitError) as refusal:
        read('{"clients": [{"id": "a", "volume": "x", "bs": 1}, {"id": "b", "volume": []}, {}]}', "fleet.json")
    places = [line.split()[0] for line in str(refusal.value).splitlines()[1:]]
    assert places == ["clients[0].bs", "clients[0].volume", "clients[1].volume", "clients[2].id"]
    with pytest.raises(TracekitError, match=r"(?s)\[minimum\].*\[client-ids\]"):
        read('{"clients": [{"id": "a", "volume": -1}, {"id": "a"}]}', "fleet.json")
    with pytest.raises(TracekitError, match=r"^[^\n]*neither the key `clients`[^\n]*$"):
        read('{"name": "left-pad", "version": "1"}', "package.json")


def test_a_row_without_counts_is_unknown_and_not_empty(read):
    assert counts(read("client,cat,dog\na,,\nb,0,0\n")) == {"a": None, "b": {}}


def test_rows_of_samples_are_counted_and_can_be_chosen(read):
    text = "file,hosp,dx,fold\n1,B,1.0,train\n2,A,0,Train\n3,A,1,train\n4,A,1,test\n5,A,1,val\n"
    options = {"client_column": "hosp", "label_column": "dx"}
    assert counts(read(text, ignore_columns=["fold"], **options)) == {"A": {"0": 1, "1": 3}, "B": {"1": 1}}
    chosen = read(text, where=["fold=train", "fold=val"], ignore_columns=["fold"], **options)
    assert counts(chosen) == {"A": {"0": 1, "1": 2}, "B": {"1": 1}}
    with pytest.raises(TracekitError, match="no row has 'trian'"):
        read(text, where="fold=trian", **options)


def test_round_tables_get_the_metric_names_of_a_replay(read):
    trace = read("Round;Test Acc (%);train_loss\n2;50,5%;0,5\n1;9,95%;1,25\n")
    assert curves(trace) == {"central.accuracy": {1: 0.0995, 2: 0.505}, "train.loss": {1: 1.25, 2: 0.5}}


def test_an_empty_cell_is_nan_only_where_a_loss_stops_and_another_metric_stands_still(read):
    assert curves(read("round,accuracy,loss\n1,0.1,2\n2,,3\n3,0.3,\n")) == {
        "central.accuracy": {1: 0.1, 3: 0.3},
        "central.loss": {1: 2, 2: 3},
    }
    log = "round,accuracy,loss\n1,0.2,2\n2,0.3,3\n3,0.1,\n4,{},\n"
    assert curves(read(log.format(0.4)))["central.loss"] == {1: 2, 2: 3}
    assert math.isnan(curves(read(log.format(0.1)))["central.loss"][3])


def test_rounds_of_clients_become_participation(read):
    trace = read("round,client,status,seconds,loss\n1,007,ok,1.5,0.3\n1,b,timeout,,\n")
    assert [(c.id, c.status, c.seconds, c.metrics) for c in trace.rounds[0].clients] == [
        ("007", "ok", 1.5, {"loss": 0.3}),
        ("b", "timeout", None, {}),
    ]


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Sites"], [], ["client", "bs", "cat", "dog"], [7, 32, 1200, 40], ["Zürich", 16, None, 2500.0]):
        book.active.append(row)
    book.active.append(["south", 8, "3", 19])
    book.active["A4"].number_format = "000"
    book.create_sheet("Empty")
    book.save(tmp_path / "sites.xlsx")
    assert held(import_trace(tmp_path / "sites.xlsx")) == HELD
    book["Empty"].append(["client", "cat"])
    book["Empty"].append(["a", "=1+1"])
    book.save(tmp_path / "sites.xlsx")
    with pytest.raises(TracekitError, match="--sheet: Sheet, Empty"):
        import_trace(tmp_path / "sites.xlsx")
    with pytest.raises(TracekitError, match="formulas have values"):
        import_trace(tmp_path / "sites.xlsx", sheet="empty")


def test_a_sheet_can_be_chosen_in_a_workbook_with_macros(tmp_path):
    book = openpyxl.Workbook()
    for sheet, client in ((book.active, "a"), (book.create_sheet("Other"), "b")):
        sheet.append(["client", "cat", "dog"])
        sheet.append([client, 5, 3])
    book.save(tmp_path / "sites.xlsm")
    assert [client.id for client in import_trace(tmp_path / "sites.xlsm", sheet="Other").clients] == ["b"]


def test_npy_holds_counts_and_is_never_unpickled(tmp_path):
    np.save(tmp_path / "counts.npy", np.array([[1.0, 0.0], [2.0, 5.0]]))
    assert counts(import_trace(tmp_path / "counts.npy")) == {"0": {"0": 1}, "1": {"0": 2, "1": 5}}

    class Bomb:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    np.save(tmp_path / "objects.npy", np.array([[Bomb()]]), allow_pickle=True)
    with pytest.raises(TracekitError, match="Pickles are never loaded"):
        import_trace(tmp_path / "objects.npy")
    assert not (tmp_path / "unpickled").exists()


TITLES = [
    "client",
    "id",
    "label",
    "round",
    "total",
    "bs",
    "lr",
    "count",
    "cat",
    "0",
    "1",
    "",
    "metric",
    "value",
    "status",
    "split",
    "age",
]
CELLS = [
    "",
    "0",
    "1",
    "7",
    "100",
    "0.5",
    "1,5",
    "1.000",
    "-1",
    "nan",
    "inf",
    "1e400",
    "9" * 30,
    "a",
    "Total",
    "train",
    "test",
    "NA",
    "2019",
    "5%",
    '"',
]


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from(TITLES), min_size=1, max_size=4),
    st.lists(st.lists(st.sampled_from(CELLS) | st.text(max_size=2), max_size=4), max_size=5),
    st.sampled_from(",;\t"),
)
def test_any_table_gives_a_valid_trace_or_a_message(tmp_path_factory, titles, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "fuzzed.csv"
    path.write_text("\n".join(delimiter.join(row[: len(titles)]) for row in [titles, *rows]), errors="replace")
    try:
        assert tracekit.validate(import_trace(path)) == []
    except TracekitError as error:
        assert str(error).startswith(f"Cannot import {path}: ")


@settings(max_examples=150)
@given(st.sampled_from([".csv", ".npy", ".xlsx", ".json"]), st.sampled_from([b"", b"\x93NUMPY\x01\x00"]), st.binary())
def test_any_bytes_give_a_valid_trace_or_a_message(tmp_path_factory, suffix, start, content):
    path = tmp_path_factory.getbasetemp() / f"fuzzed{suffix}"
    path.write_bytes(start + content)
    try:
        assert tracekit.validate(import_trace(path)) == []
    except TracekitError as error:
        assert str(error).startswith(f"Cannot import {path}: ")
