"""What a table's columns are is told from their values. In these tables, a space ends a row."""

import json
import logging

import numpy as np
import openpyxl
import pytest

import tracekit
from tracekit import TracekitError
from tracekit_formats import import_trace

PETS = {"Graz": {"cat": 11, "dog": 20}, "Oslo": {"cat": 30, "dog": 5}, "Lima": {"cat": 7, "dog": 9}}


@pytest.fixture
def table(read):
    return lambda text, **options: read(text.replace(" ", "\n").replace("~", " ") + "\n", **options)


def counts(trace):
    return {client.id: client.label_counts for client in trace.clients}


def volumes(trace):
    return {client.id: (client.volume, client.eval_volume) for client in trace.clients}


def pets_with(title, values, place):
    rows = [["site", "cat", "dog"], *([name, *held.values()] for name, held in PETS.items())]
    for row, value in zip(rows, [title, *values], strict=True):
        row.insert(place, value)
    return " ".join(",".join(map(str, row)) for row in rows)


@pytest.mark.parametrize("place", [0, 1, 2, 3])
@pytest.mark.parametrize(
    ("title", "values"),
    [
        ("Jahr", [2019, 2021, 2020]),
        ("año", [2023, 2023, 2023]),
        ("founded", [1884, "", 1967]),
        ("CAP", [20121, 80131, 50122]),
        ("postnummer", [8010, 1090, 4020]),
        ("邮编", [100000, 200000, 518000]),
        ("district", ["01", "07", "12"]),
        ("Einwohner", [291_000, 709_000, 9_750_000]),
        ("exported", [20240501, 20240502, 20240611]),
        ("Lfd", [101, 102, 103]),
        ("mean_age", [61, 45, 70]),
        ("Latency~(ms)", [12, 80, 33]),
        ("ram_gb", [4, 8, 16]),
        ("n_beds", [120, 80, 33]),
        ("scanner_id", [12, 80, 33]),
        ("dataset_size", [40, 50, 20]),
        ("nan", [1, 0, 4]),
    ],
)
def test_a_column_that_is_no_count_is_named_and_can_be_settled(table, title, values, place):
    text, title = pets_with(title, values, place), title.replace("~", " ")
    with pytest.raises(TracekitError, match="--ignore-column") as refusal:
        table(text)
    assert repr(title) in str(refusal.value)
    assert counts(table(text, ignore_columns=[title])) == PETS
    assert counts(table(text, keep_columns=[title]))["Graz"][title] == int(values[0])


@pytest.mark.parametrize("place", [0, 1, 2, 3])
@pytest.mark.parametrize("title", ["dataset_size", "Anzahl", "effectif", "всего", "x"])
def test_a_column_that_is_the_sum_of_the_others_is_the_total(table, title, place):
    assert counts(table(pets_with(title, [31, 35, 16], place))) == PETS


@pytest.mark.parametrize(
    ("text", "samples"),
    [
        ("site,cat,dog a,2000,2000 b,1990,2010", 8000),
        ("site,legit,fraud a,28431,490 b,19000,310 c,51000,700", 99_931),
        ("site,melanoma,nevus,keratosis a,680,1832,475 b,2857,4206,1138", 11_188),
        ("site,class0,class1,class2 a,2019,3,1 b,2020,9,0", 4052),
        ("site,cat,dog,owl,total a,2019,3,1,2023 b,2020,9,0,2029", 4052),
        ("site,cases,controls a,10,31 b,5,8", 54),
        ("site,n_cat,n_dog a,10,31 b,5,8", 54),
        ("site,bus,train,speed~limit a,10,31,1 b,5,8,2", 57),
        ("site,cat,dog,owl,elk a,10,10,10,10 b,20,20,20,20", 120),
        ("site,cat,dog,owl a,5000,0,0 b,0,5000,0 c,0,0,5000", 15_000),
        ("Standort,Katze,Hund Graz,10,31 Linz,5,8", 54),
        ("id,cat,dog client_001,10,31 client_002,5,8", 54),
        ("region,site,updated,cat,dog EU,a,2024-05-01,10,31 EU,b,2024-05-02,5,8", 54),
        ("site,site_code,cat,dog a,H001,10,31 b,H002,5,8", 54),
        ("site,cat,dog,notes a,10,31 b,5,8,new c,1,1", 56),
        ("site,cat,dog a,10,31 b,5,8 Source:~us", 54),
        ("site,cat,dog Graz,10,20 Oslo,30,5 Toplam,40,25", 65),
        ("site,status,cat,dog a,valid,10,31 b,valid,5,8", 54),
        ("site,Alzheimer's,Parkinson's a,10,31 b,5,8", 54),
        ("site,label,Anzahl a,x,1 a,y,2 b,x,3", 6),
        ("site,land,label,Anzahl a,AT,x,11 a,AT,y,2 b,NO,x,30 b,NO,y,7", 50),
        ("case,site,set c01,a,train c02,a,TRAIN", 2),
        ("site,patients Graz,10 Oslo,30", 40),
        ("site,label,count,percent a,cat,10,25% a,dog,30,75%", 40),
    ],
)
def test_an_ordinary_table_needs_no_option(table, text, samples):
    assert sum(client.volume for client in table(text).clients) == samples


def test_random_fleets_need_no_option(table):
    random = np.random.default_rng(0)
    for _ in range(60):
        shares = random.dirichlet(np.full(4, random.choice([0.1, 1, 100])), 8)
        matrix = np.array([random.multinomial(random.integers(50, 5000), row) for row in shares])
        rows = [f"s{number},{','.join(map(str, row))}" for number, row in enumerate(matrix)]
        trace = table(" ".join(["site,cat,dog,owl,elk", *rows]))
        assert [client.volume for client in trace.clients] == matrix.sum(1).tolist()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("site,beds,Anzahl,cat,dog a,99,30,10,20 b,70,35,30,5", "'Anzahl' is the sum of some"),
        ("site,male,female,cat,dog a,14,16,10,20 b,18,17,30,5", "count twice"),
        ("site,Anzahl,cat,dog a,30,10,20", "'Anzahl' is the sum of the others"),
        ("site,cat,dog,Anzahl a,30,70,1200 b,55,45,300", "'Anzahl' stands beside"),
        ("site,Patienten a,30 b,55", "only label.*--count-column"),
        ("site,total Graz,10 Oslo,30 Lima,7 Toplam,47", "'Toplam', is the sum"),
        ("site,total,train,test a,300,80,20", "splits, not labels"),
        ("client_id,computation,communication 0,120,3400 1,80,12000", "'computation' is hardly a label"),
        ("client,start,end 0,0,54 0,890,2042 1,10,600", "'0' stands more than once"),
        ("client,start,end 0,0,54 1,10,600", "'start' is hardly a label"),
        ("site,cat,dog,owl a,680,1832,475 b,2857,42", r"line 3 \(b, 2857, 42\) has 3 cells"),
        ("site,cat,dog,owl a,680,1832 b,2857,42,1", "line 2 .* has 3 cells"),
        ("site,cat,dog a,680,1832 Osl", "line 3 .* has 1 cell"),
        ("file,site,label 1,a,cat 2,a,dog 3,b", "line 4 .* has 2 cells"),
        ("round,loss,accuracy 1,2.0,0.1 2,1.5,0.3 3,1", "line 4 .* has 2 cells"),
        ("site,label,share a,cat,0.25 a,dog,0.75", "'0.25' is not a count"),
        ("site,label,weight a,cat,61 a,dog,45 b,cat,70", "--count-column none"),
        ("site,label,Anzahl a,cat,61 b,dog,45", "'Anzahl' could count them"),
        ("site,label,Anzahl a,cat,6 a,dog,4 b,cat,7 b,dog,1 a,cat,6", "'Anzahl' could count them"),
        ("site,label,Jahr,Anzahl a,x,2019,6 a,x,2020,4 a,y,2019,7 a,y,2020,1", "'Anzahl' could count them"),
        ("site,label,split a,cat,apprentissage a,dog,essai", "--where split="),
        ("site,label,is_train a,cat,1 a,cat,1 a,dog,0", "--where is_train="),
        ("site,label,set a,cat,train a,cat,unused a,dog,test", "'unused' is neither"),
        ("site,label,Usage a,cat,Training a,dog,PublicTest", "'PublicTest' is neither"),
        ("row_id,site,label,Anzahl r11,a,x,6 r12,a,y,4 r13,b,x,7 r14,b,y,1", "'Anzahl' could count them"),
        ("patient_id,site,size,label P01,a,12,x P02,b,31,y", "'size' could count them"),
        ("site,label,Anzahl a,,120 a,,30 b,,200 b,,10", "'Anzahl' could count them"),
        ("partition,label train,cat test,dog", "'partition' holds splits"),
        ("round,accuracy 1,40% 2,55", "'55' stands among percentages"),
    ],
)
def test_a_doubtful_table_is_refused(table, text, cause):
    with pytest.raises(TracekitError, match=cause):
        table(text)


def test_a_total_under_any_title_can_be_named(table):
    assert volumes(table("site,Patienten a,30 b,55", count_column="Patienten")) == {"a": (30, None), "b": (55, None)}
    assert counts(table("site,x,y1,Anzahl a,0.25,0.75,40", count_column="Anzahl")) == {"a": {"x": 10, "y1": 30}}


@pytest.mark.parametrize("title", ["n_samples", "Anzahl", "total", "value", "件数", "size"])
@pytest.mark.parametrize("index", [False, True])
def test_a_long_table_keeps_its_counts_under_any_title(table, title, index):
    rows = [f"{site},{label},{count}" for site, held in PETS.items() for label, count in held.items()]
    rows = [f"{number}," * index + row for number, row in enumerate(rows)]
    assert counts(table(" ".join(["," * index + f"client,label,{title}", *rows]))) == PETS
    assert counts(table(" ".join(["," * index + f"client,Art,{title}", *rows]), label_column="Art")) == PETS


def test_totals_in_a_long_table_are_told_by_their_sums(table):
    rows = "Graz,cat,1 Graz,dog,2 Graz,Toplam,3 Oslo,cat,4 Oslo,dog,7 Oslo,Toplam,11 Hepsi,cat,5 Hepsi,dog,9"
    found = counts(table(f"site,label,adet {rows} Hepsi,Toplam,14"))
    assert found == {"Graz": {"cat": 1, "dog": 2}, "Oslo": {"cat": 4, "dog": 7}}


def test_numbers_beside_samples_are_not_counts(table):
    rows = [f"{'ab'[number % 2]},{number % 3},{160 + number % 7}" for number in range(60)]
    assert volumes(table(" ".join(["site,label,Größe", *rows]))) == {"a": (30, None), "b": (30, None)}
    assert counts(table("site,label,Größe a,x,170 a,y,181", count_column="none")) == {"a": {"x": 1, "y": 1}}


@pytest.mark.parametrize(
    "targets",
    [
        ["1.52", "2.25", "0.31", "7.7"],
        ["250000", "310000", "199000", "250000"],
        ["$12", "$5", "$12", "$5"],
        ['"9,99"', '"4,50"', '"9,99"', '"4,50"'],
        ["61", "45", "70", "45"],
        ["dog|grass", "dog", "car|road", "grass|dog"],
        ['"dog,grass"', "cat", "cat", "cat"],
        ['"[1,~2]"', "[1]", "[1]", "[2]"],
        ["1~2", "1", "2", "2"],
        ["P001", "P002", "P003", "P004"],
    ],
)
def test_targets_that_are_not_classes_give_volumes(table, targets, caplog):
    caplog.set_level(logging.INFO, "tracekit")
    text = " ".join(["site,target", *(f"{site},{target}" for site, target in zip("aaab", targets, strict=True))])
    trace = table(text)
    assert (volumes(trace), counts(trace)) == ({"a": (3, None), "b": (1, None)}, {"a": None, "b": None})
    assert "only the volumes" in caplog.text
    assert sum(counts(table(text, keep_columns=["target"]))["a"].values()) == 3


@pytest.mark.parametrize(
    "labels",
    [
        ["-1", "1"],
        ["3", "61"],
        ["101", "205"],
        ["sea~lion", "lion"],
        ['"carcinoma,~basal"', '"carcinoma,~squamous"'],
        ["None", "mild"],
        ["A+", "A"],
        ["C50", "C61"],
    ],
)
def test_classes_of_any_spelling_are_kept(table, labels):
    (client,) = table(" ".join(["site,label", *(f"a,{label}" for label in labels * 2)])).clients
    assert list(client.label_counts.values()) == [2, 2]


def test_samples_without_a_label_are_left_out_but_a_client_may_be_called_na(table):
    text = "image,site,label a,V,cat b,V,NA c,O,nan d,O,dog e,O,N/A f,NA,cat g,O,"
    assert counts(table(text)) == {"NA": {"cat": 1}, "O": {"dog": 1}, "V": {"cat": 1}}
    assert counts(table("site,label a,EU a,NA", keep_columns=["label"])) == {"a": {"EU": 1, "NA": 1}}


@pytest.mark.parametrize(
    "text",
    [
        "site,label,fold a,cat,train a,cat,train a,dog,train b,dog,train a,cat,test c,owl,test c,owl,val",
        "site,Teil,label,Anzahl a,Training,cat,2 a,Training,dog,1 b,Training,dog,1 a,Test,cat,1 c,Test,owl,2",
        "site,set,cat,dog,owl a,train,2,1,0 b,train,0,1,0 a,test,1,0,0 c,test,0,0,2 Total,,3,2,2",
    ],
)
def test_a_split_column_gives_training_and_evaluation_counts(table, text):
    assert {each.id: (each.label_counts, each.eval_label_counts) for each in table(text).clients} == {
        "a": ({"cat": 2, "dog": 1}, {"cat": 1}),
        "b": ({"dog": 1}, {}),
        "c": ({}, {"owl": 2}),
    }


def test_rows_that_are_picked_from_one_split_are_trained_on(table):
    assert volumes(table("site,label,fold a,x,train a,x,test a,x,test", where="fold=test")) == {"a": (2, None)}


@pytest.mark.parametrize(
    "names",
    [("train.csv", "test.csv"), ("sites.csv", "sites_val.csv"), ("train/all.csv", "test/all.csv"), ("a.csv", "b.csv")],
)
def test_two_files_give_training_and_evaluation_counts(tmp_path, names):
    training, held_out = (tmp_path / name for name in names)
    for path, text in ((training, "site,label\na,cat\na,dog\nb,cat\n"), (held_out, "site,label\na,dog\n")):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    if names[0] == "a.csv":
        with pytest.raises(TracekitError, match="--evaluation"):
            import_trace(training, held_out)
    else:
        assert import_trace(held_out, training) == import_trace(training, evaluation=[held_out])
    trace = import_trace(training, evaluation=[held_out])
    assert volumes(trace) == {"a": (2, 1), "b": (1, 0)}
    assert trace.clients[0].eval_label_counts == {"dog": 1}


def test_samples_without_labels_give_volumes(table):
    cases = (
        "case_ids,site_ids,part,part_silo c_01,0,train,train_0 c_02,0,train,train_0 c_03,0,test,test_0 c_04,1,train,x"
    )
    assert volumes(table(cases)) == {"0": (2, 1), "1": (1, 0)}
    assert volumes(table("file,user a.png,u b.png,u c.png,v")) == {"u": (2, None), "v": (1, None)}
    late = " ".join(["image,site", *(f"img{number:04},{number % 1500}" for number in range(3000))])
    assert set(volumes(table(late)).values()) == {(2, None)}
    series = "SeriesUID,Maker,Split 1.3.6.11,0,train 1.3.6.27,0,test 1.3.6.35,2,train 1.3.6.48,0,train"
    with pytest.raises(TracekitError, match="--client-column, such as 'Maker'"):
        table(series)
    assert volumes(table(series, client_column="Maker")) == {"0": (2, 1), "2": (1, 0)}


PATIENTS = [
    "patient_id,hospital,age,diagnosis P701,Graz,61,benign P702,Oslo,45,malignant P703,Lima,83,benign",
    "patient_id,hospital,age,diagnosis 701,Graz,61,benign 702,Oslo,45,malignant 703,Graz,83,benign",
    "hospital,Akte,Größe,Lebensjahre,diagnosis Graz,P701,170,61,benign Oslo,P702,181,45,malignant",
    "hospital,name,Lebensjahre,diagnosis Graz,Huber,61,benign Oslo,Berg,45,malignant",
    "hospital,name,diagnosis Graz,Huber,benign Oslo,Berg,malignant",
    "hospital,edad,peso,diagnosis Graz,61,80,0 Oslo,45,72,1",
    "Akte,Klinik,Lebensjahre,Größe,diagnosis P701,Graz,61,170,0 P702,Oslo,45,181,1",
    "Akte,Lebensjahre,Größe P701,61,170 P702,45,181",
    "Patientin,Lebensjahre,Größe Huber,61,170 Berg,45,181",
    "hospital,patient,Größe,Gewicht Graz,701,170,80 Oslo,845,181,72",
    "hospital,Patientin,Lebensjahre,Größe Graz,Huber,61,170",
    "id,age,diagnosis 701,61,0 702,45,1",
]


@pytest.mark.parametrize("text", PATIENTS)
def test_a_list_of_patients_is_not_taken_for_clients(table, text):
    with pytest.raises(TracekitError, match="--label-column"):
        table(text)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        *((text, {"label_column": "diagnosis", "count_column": "none"}) for text in PATIENTS[:6]),
        (PATIENTS[0], {"label_column": "diagnosis"}),
        (PATIENTS[1], {"label_column": "diagnosis"}),
        (PATIENTS[0], {"label_column": "none"}),
        (PATIENTS[0], {"label_column": "age"}),
        (PATIENTS[0], {"label_column": "patient_id", "count_column": "none"}),
        ("site,contact,cat,dog Graz,Huber,1,2 Oslo,Berg,3,9", {}),
        ("round,site,patient_id,age,name,loss 1,Graz,701,61,Huber,0.5 1,Oslo,702,45,Berg,0.25", {}),
    ],
)
def test_nothing_about_a_patient_reaches_the_trace(table, text, options):
    trace = table(text, **options)
    assert {"Graz", "Oslo"} <= {client.id for client in trace.clients}
    written = json.dumps(trace.to_dict())
    assert not [secret for secret in ("701", "702", "61", "45", "Huber", "Berg") if secret in written]


def samples(titles, row):
    return " ".join([titles, *(f"{'ab'[number // 30]},{row(number)}" for number in range(60))])


@pytest.mark.parametrize(
    "text",
    [
        samples("site,patient_id,label", lambda n: f"P{n // 10},P{n // 10}"),
        samples("site,visit_id,label", lambda n: f"{n // 10},name{n // 10}"),
        samples("site,mrn,label", lambda n: f"{7001 + n % 3 * 17},{7001 + n % 3 * 17}"),
        samples("site,age,target", lambda n: f"{n % 5},{n % 5}.0"),
        samples("site,age,target", lambda n: f"{n % 5 + 40},{n % 5}"),
        samples("site,y", lambda n: 18 + n % 9),
        samples("site,y", lambda n: 6 + n % 9),
        samples("site,y", lambda n: 5 * (n % 12)),
        samples("site,y", lambda n: 256 * (n % 5)),
        samples("site,y", lambda n: (23, 31, 47, 52, 78)[n % 5]),
    ],
)
def test_labels_that_give_away_ids_ages_or_places_give_volumes(table, text):
    trace = table(text)
    assert (counts(trace), volumes(trace)) == ({"a": None, "b": None}, {"a": (30, None), "b": (30, None)})


@pytest.mark.parametrize(
    "text",
    [
        samples("site,species_id,label", lambda n: f"{n % 3},{'xyz'[n % 3]}"),
        samples("site,patient_id,label", lambda n: f"{n // 5},{n // 5 % 3}"),
        samples("site,y", lambda n: 3 + n % 7),
        samples("site,y", lambda n: (8140, 8500, 8520, 8720, 9050)[n % 5]),
    ],
)
def test_classes_beside_ids_are_kept(table, text):
    assert sum(counts(table(text))["a"].values()) == 30


def test_a_dash_is_no_label_unless_it_is_a_result_and_none_gets_a_note(table, caplog):
    caplog.set_level(logging.INFO, "tracekit")
    assert counts(table("site,label a,mild a,- a,missing a,None")) == {"a": {"mild": 1, "None": 1}}
    assert "Took 'None'" in caplog.text
    assert counts(table("site,label a,+ a,- a,-")) == {"a": {"+": 1, "-": 2}}


def test_the_columns_that_were_taken_for_labels_are_named_once(table, caplog):
    caplog.set_level(logging.INFO, "tracekit")
    table("site,set,beds,cat,dog a,train,450,12,30 a,test,450,2,3")
    assert caplog.text.count("labels: beds, cat, dog. --ignore-column") == 1


@pytest.mark.parametrize(
    "text",
    [
        "site,train,test a,30,7 b,20,0",
        "site,n_train,n_val,n_test,total a,30,3,4,37 b,20,0,0,20",
        "site,train_cat,train_dog,test_cat a,10,20,7 b,0,20,0",
        "site,cat~(train),dog~(train),cat~(test),dog~(test) a,10,20,3,4 b,0,20,0,0",
        "site,label,train,test a,cat,10,7 a,dog,20,0 b,dog,20,0",
        {"a": {"train": 30, "test": 7}, "b": {"train": 20}},
        {"train": {"a": 30, "b": 20}, "test": {"a": 7}},
        {"a": {"train": {"cat": 10, "dog": 20}, "test": {"cat": 3, "dog": 4}}, "b": {"train": {"dog": 20}}},
        {"train": {"a": {"0": 10, "1": 20}, "b": {"1": 20}}, "test": {"a": {"0": 7}}},
    ],
)
def test_splits_in_titles_and_keys_give_training_and_evaluation_counts(table, read, text):
    trace = table(text) if isinstance(text, str) else read(json.dumps(text), "fleet.json")
    assert volumes(trace) == {"a": (30, 7), "b": (20, 0)}
    if "cat" in str(text):
        assert counts(trace) == {"a": {"cat": 10, "dog": 20}, "b": {"dog": 20}}


def test_names_show_which_are_the_clients(table, read):
    held = {"site_A": {"cat": 1, "dog": 3}, "site_B": {"cat": 2, "dog": 5}}
    assert counts(table("animal,site_A,site_B cat,1,2 dog,3,5")) == held
    assert counts(read('{"cat": {"site_A": 1, "site_B": 2}, "dog": {"site_A": 3, "site_B": 5}}', "a.json")) == held
    assert volumes(read('{"a": 3, "b": 5}', "a.json")) == {"a": (3, None), "b": (5, None)}
    assert list(counts(table("label,hospital x,0.0 y,0.0 x,1.0"))) == ["0", "1"]


@pytest.mark.parametrize("title", ["%~accuracy", "acc_pct", "Accuracy~(%)~test", "percent~accuracy"])
def test_percent_may_stand_anywhere_in_a_title(table, title):
    assert table(f"round,{title} 1,0.9").curves["central.accuracy"].values.tolist() == [0.009]


def test_epochs_without_clients_are_rounds(table):
    assert table("epoch,accuracy,loss 1,40,2 2,50,1").curves["central.loss"].values.tolist() == [2, 1]


def test_text_is_kept_on_request(table):
    trace = table("site,land,cat,dog Graz,AT,1,2", keep_columns=["land"])
    assert trace.clients[0].custom == {"land": "AT"}


@pytest.mark.parametrize("text", ["round,accuracy 1,0.4% 2,0.9%", "round,Accuracy~(%) 1,0.4 2,0.9"])
def test_a_percentage_is_stored_as_its_fraction(table, text):
    assert table(text).curves["central.accuracy"].values.tolist() == pytest.approx([0.004, 0.009])


def test_a_workbook_s_percentages_are_not_divided_twice(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["round", "Accuracy (%)"])
    book.active.append([1, 0.009])
    book.active["B2"].number_format = "0.0%"
    book.save(tmp_path / "curve.xlsx")
    assert import_trace(tmp_path / "curve.xlsx").curves["central.accuracy"].values.tolist() == [0.009]


def test_metrics_of_only_some_rounds_may_be_left_off(table):
    trace = table("round,loss,accuracy 1,2 2,1.5,0.3 3,1")
    assert trace.curves["central.accuracy"].rounds.tolist() == [2]
    assert tracekit.validate(trace) == []
