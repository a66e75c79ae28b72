import pytest

from tests.planning.fleets import counts, data_set, fleet, holding, noted, schedule, volumes
from tracekit import Trace, TracekitError, plan, save
from tracekit.planning import available_factors

TRACE = fleet(
    schedule(["a"], ["a", "b"]),
    a=holding({"x": 90, "y": 10}, batch_size=16, epochs=1),
    b=holding({"y": 20}, batch_size=64, epochs=6),
)


def settings_of(made, round=1):
    return [(work.batch_size, work.epochs) for work in (made.assignment(k, round) for k in range(len(made.ids)))]


def test_the_default_is_every_factor_that_the_trace_has(tmp_path):
    made = plan(save(TRACE, tmp_path / "t.h5"))
    assert made.factors == available_factors(TRACE) == ("batch-size", "epochs", "volume", "labels", "participation")
    assert made.notes == ()


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({"only": "none"}, ()),
        ({"only": []}, ()),
        ({"exclude": "all"}, ()),
        ({"only": " Labels, batch_size,"}, ("batch-size", "labels")),
        ({"only": ["epochs,volume", "labels"], "exclude": ["volume"]}, ("epochs", "labels")),
        ({"only": "all", "exclude": "labels,volume,epochs"}, ("batch-size", "participation")),
    ],
)
def test_factors_are_read_as_people_type_them(options, factors):
    assert plan(TRACE, **options).factors == factors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "label"}, "no factor 'label'"),
        ({"only": "timing"}, "the trace has no clients' training times"),
        ({"exclude": "timing"}, "the trace has no clients' training times"),
        ({"only": "none,labels"}, "contradicts"),
        ({"only": ""}, "--only is empty"),
        ({"only": "epochs", "epochs": 2}, "--epochs takes the place"),
        ({"only": "participation", "fraction": 0.5}, "--fraction takes the place"),
        ({"deadline": 3}, "--deadline needs the factor timing"),
        ({"only": "volume", "labels": "distinct"}, "needs the factor labels"),
        ({"labels": "some"}, "exact or distinct"),
        ({"rounds": -1}, "--rounds must be a whole number"),
        ({"rounds": 10**12}, "--rounds can be at most"),
        ({"seed": -1}, "--seed must be"),
        ({"seed": 2**64}, "--seed can be at most"),
        ({"batch_size": 0}, "--batch-size must be"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"clients": 0}, "--clients must be"),
        ({"clients": 10**10}, "--clients can be at most"),
        ({"fraction": 50}, "--fraction must be a number above 0 and at most 1"),
        ({"scale": float("nan")}, "--scale must be"),
        ({"scale": 1e300}, "Lower --scale"),
        ({"clients": 2_000_000}, "--clients can be at most 1,000,000"),
        ({"rounds": 999_999, "clients": 1000}, "turns, and the limit is 50,000,000"),
        ({"round": 3}, "Did you mean 'rounds'"),
        ({"only": 3}, "only must be"),
        ({"exclude": [1]}, "exclude must be"),
        ({"scale": None}, "scale must be"),
        ({"label_map": 3}, "label_map must be"),
        ({"timing_from": 3}, "timing_from must be"),
        ({"classes": {"x": 3}}, "classes must be"),
        ({"classes": (3, 4)}, "classes must be"),
        ({"classes": ({"x": "many"}, {})}, "must be a whole number"),
        ({"classes": ({0: 3}, {})}, "must be a string"),
    ],
)
def test_a_call_that_cannot_be_met_says_why(options, message):
    with pytest.raises(TracekitError, match=message):
        plan(TRACE, **options)


def test_a_plan_with_too_many_label_counts_is_refused_before_they_are_made():
    wide = fleet(a={"label_counts": {str(label): 1 for label in range(10_000)}}, b={"volume": 10_000})
    with pytest.raises(TracekitError, match="label counts in all, and the limit is 50,000,000"):
        plan(wide, clients=6_000)


def test_a_trace_with_no_clients_is_refused():
    with pytest.raises(TracekitError, match="no clients"):
        plan(Trace([]))


def test_a_fixed_value_turns_its_factor_off_and_says_so():
    made = plan(TRACE, batch_size=8, epochs=2, fraction=1)
    assert made.factors == ("volume", "labels")
    assert settings_of(made) == [(8, 2), (8, 2)]
    assert noted(made, "--batch-size was given, so the factor batch-size is off")


def test_an_unknown_value_gets_the_fleets_and_a_note():
    made = plan(Trace([*TRACE.clients, {"id": "c"}]))
    assert settings_of(made) == [(16, 1), (64, 6), (26, 4)]
    assert counts(made)["c"] == {"x": 45, "y": 15}
    for what in ("batch sizes", "epochs", "volumes", "labels"):
        assert noted(made, f"unknown {what} (1 of 3)")


def test_a_trace_of_bare_ids_gets_the_thesis_values_and_the_data_sets_own_mix():
    made = plan(fleet(a={}, b={}), classes=({"x": 300, "y": 100, "unused": 0}, {"x": 10, "y": 10}))
    assert (made.factors, made.rounds, settings_of(made)) == ((), 10, [(32, 4), (32, 4)])
    assert counts(made) == {name: {"x": 150, "y": 50} for name in "ab"}
    assert counts(plan(fleet(a={}, b={})))["a"] == {str(label): 2500 for label in range(10)}


def test_scale_shrinks_every_client_but_empties_none():
    assert counts(plan(TRACE, scale=0.1)) == {"a": {"x": 9, "y": 1}, "b": {"y": 2}}
    assert volumes(plan(TRACE, scale=1e-6)) == volumes(plan(TRACE, scale=1e-6, only="none")) == {"a": 1, "b": 1}


@pytest.mark.parametrize("seed", [None, 0, 1, 7])
def test_the_default_seed_is_fixed_and_never_the_traces(seed):
    trace = Trace(TRACE.client_table, run={"seed": seed})
    assert plan(trace).seed == plan(trace).seed != seed


CHANGING = fleet(
    schedule(*[["a", "b"]] * 4),
    a=holding({"x": 10}, epochs=1, changes=[holding({"x": 30, "y": 5}, round=2, epochs=5)]),
    b=holding({"x": 7, "y": 3}, epochs=2, changes=[holding({"x": 7, "y": 3}, round=4, epochs=2, learning_rate=0.1)]),
)


def test_changes_are_followed_and_nobody_loses_samples_to_them():
    made = plan(CHANGING, classes=data_set("xy"))
    assert [settings_of(made, round)[0][1] for round in (0, 1, 2, 99)] == [1, 1, 5, 5]
    assert [made.assignment(0, round).train for round in (1, 2)] == [{"x": (0, 10)}, {"x": (0, 30), "y": (0, 5)}]
    assert [made.assignment(1, round).train for round in (1, 2, 4)] == [{"x": (30, 7), "y": (5, 3)}] * 3
    assert [[change.round for change in client.changes] for client in made.to_trace().clients] == [[2], []]


def test_a_factor_that_is_off_does_not_change_and_weighs_values_by_how_long_they_held():
    made = plan(CHANGING, only="none")
    assert settings_of(made, 1) == settings_of(made, 4) == [(32, 3), (32, 3)]
    assert [client.changes for client in made.to_trace().clients] == [[], []]
