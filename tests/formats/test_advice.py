"""Doing what a refusal says gives the right trace. In these tables, a space ends a row."""

import json
import shlex

import pytest

import tracekit

PETS = {"Graz": {"cat": 120, "dog": 30}, "Oslo": {"cat": 200, "dog": 10}, "Lima": {"cat": 42, "dog": 18}}
LONG = [(site, label, count) for site, held in PETS.items() for label, count in held.items()]
ONE = {"0": {"0": 6, "1": 6}}


def beside_pets(title, *values):
    rows = (
        f"{site},{value},{held['cat']},{held['dog']}" for (site, held), value in zip(PETS.items(), values, strict=True)
    )
    return " ".join([f"site,{title},cat,dog", *rows])


def long(titles, rows):
    return " ".join([titles, *(rows(*each) for each in LONG)])


def people(titles, row):
    return " ".join([titles, *(f"P{number:03},{row(number)}" for number in range(12))])


def by_sex(site, label, count):
    return f"{site},F,{label},{count - 4} {site},M,{label},4"


CASES = [
    (beside_pets("seed", 42, 42, 42), ["--ignore-column seed"], PETS),
    (beside_pets("rank", 2, 1, 3), ["--ignore-column rank"], PETS),
    (beside_pets("gpus", 1, 4, 2), ["--ignore-column gpus"], PETS),
    (beside_pets("slides", 160, 215, 66), ["--ignore-column slides"], PETS),
    (beside_pets("rounds", 50, 20, 50), ["--ignore-column rounds"], PETS),
    (beside_pets("round", 50, 50, 50), ["--ignore-column round"], PETS),
    (beside_pets("beds,total", "450,150", "99,210", "300,60"), ["--ignore-column beds"], PETS),
    (beside_pets("total,m,f", "150,70,80", "210,99,111", "60,31,29"), ["--ignore-column m --ignore-column f"], PETS),
    ("site,beds,class0,class1 a,450,3,40", ["--ignore-column beds"], {"a": {"class0": 3, "class1": 40}}),
    ("site,patients,images a,45,120", ["--count-column images --ignore-column patients"], {"a": (120, None)}),
    ("site,total,ill a,30,2 b,7,0", ["--keep-column ill"], {"a": {"ill": 2, "not ill": 28}, "b": {"not ill": 7}}),
    ("site,total,ill a,30,2 b,7,0", ["--ignore-column ill"], {"a": (30, None), "b": (7, None)}),
    ("kind,Graz,Oslo,Lima cat,120,200,42 dog,30,10,18", ["--label-column kind"], PETS),
    (",Graz,Oslo,Lima cat,120,200,42 dog,30,10,18", ["--label-column 1"], PETS),
    (",cat,dog Graz,120,30", ["--client-column 1"], {"Graz": PETS["Graz"]}),
    ("site,year,cat,dog a,2019,1,2 a,2020,3,4", ["--where year=2019"], {"a": {"cat": 1, "dog": 2}}),
    (long("site,kind,count", "{},{},{}".format), ["--label-column kind"], PETS),
    (long("site,sex,label,count", by_sex), ["--count-column count"], PETS),
    (long("site,sex,label,patients", by_sex), ["--count-column patients"], PETS),
    (long("site,sex,label,n", lambda *row: by_sex(*row) + " {},All,{},{}".format(*row)), ["--where sex=All"], PETS),
    ("site,label,beds a,x,450 a,y,450 b,x,90", ["--count-column none"], {"a": {"x": 1, "y": 1}, "b": {"x": 1}}),
    (people("client_id,age,label", lambda n: f"{40 + n},{n % 2}"), ["--client-column none"], ONE),
    (people("id,age,outcome", lambda n: f"{40 + n % 3},{n % 2}"), ["--client-column none --label-column outcome"], ONE),
    (
        people("pid,age,T", lambda n: f"{40 + n % 3},{n}.5"),
        ["--client-column none", "--label-column none"],
        {"0": (12, None)},
    ),
    ({f"P{n:03}": {"age": 40 + n, "label": n % 2} for n in range(12)}, ["--client-column none"], ONE),
    (
        people("pid,fold,fold2", lambda n: "{0},{0}_{1}".format("train" if n > 3 else "test", n % 2)),
        ["--client-column fold2"],
        {"0": (4, 2), "1": (4, 2)},
    ),
    (
        "name,sex,yrs,sbp Huber,M,61,140 Berg,F,45,120",
        ["--client-column none", "--label-column none"],
        {"0": (2, None)},
    ),
    ("round,seed,acc 1,0,.4 2,0,.5 1,1,.3 2,1,.6", ["--where seed=0"], {"central.accuracy": [0.4, 0.5]}),
    ("round,split,acc 1,train,.5 1,test,.4 2,train,.7", ["--where split=train"], {"train.accuracy": [0.5, 0.7]}),
]


@pytest.mark.parametrize(("content", "steps", "expected"), CASES)
def test_following_the_advice_gives_the_right_trace(cli, tmp_path, content, steps, expected):
    is_table = isinstance(content, str)
    path = tmp_path / ("t.csv" if is_table else "t.json")
    path.write_text(content.replace(" ", "\n") if is_table else json.dumps(content))
    options = []
    for step in steps:
        outcome = cli("import", path.name, *options)
        advice, words = " ".join(outcome.err.split()), shlex.split(step)
        assert outcome.code == 2
        assert all(flag in advice for flag in words[::2])
        assert words[1].partition("=")[0] in advice
        assert "'age'" not in advice
        options += words
    outcome = cli("import", path.name, *options)
    assert outcome.code == 0, outcome.err
    trace = tracekit.load(tmp_path / "t.h5")
    found = {client.id: client.label_counts or (client.volume, client.eval_volume) for client in trace.clients}
    assert found | {name: curve.values.tolist() for name, curve in trace.curves.items()} == expected


@pytest.mark.parametrize("text", ["site,label,count\na,cat,120\na,dog,<5\n", "site,cat,dog\na,120,<5\n"])
def test_a_withheld_count_is_not_settled_by_dropping_its_column(read, text):
    with pytest.raises(tracekit.TracekitError, match=r"'<5' is not a number. Write one plain number there.$"):
        read(text)
