import pytest

from tracekit import TracekitError
from tracekit.study.arms import THESIS_FACTORS, chosen_arms, factor_arms, parse_variation

FIVE = (*THESIS_FACTORS, "participation")
ARMS = {arm.name: arm for arm in factor_arms(FIVE, counts=True, model_seed=True)}


def test_the_arms_are_the_thesis_table_and_everything_but_each_factor():
    assert {name: arm.factors for name, arm in ARMS.items()} == {
        "blind": (),
        **{f"only-{factor}": (factor,) for factor in THESIS_FACTORS},
        **dict.fromkeys(["algorithm-1", "all-four", "fresh-start"], THESIS_FACTORS),
        "everything": FIVE,
        **{f"without-{factor}": tuple(other for other in FIVE if other != factor) for factor in FIVE},
    }
    assert [name for name, arm in ARMS.items() if arm.fresh_model] == ["fresh-start"]
    assert ARMS["algorithm-1"].settings({})["labels"] == "distinct"


def test_arms_that_a_trace_cannot_fill_are_left_out():
    names = [arm.name for arm in factor_arms(["labels"], counts=False, model_seed=False)]
    assert names == ["blind", "only-labels", "everything", "without-labels"]


def test_fixed_values_reach_only_the_arms_whose_factor_is_off():
    common = {"batch_size": 32, "epochs": 4, "fraction": 0.5, "deadline": 9, "rounds": 3}
    settings = ARMS["without-epochs"].settings(common)
    assert {name: settings[name] for name in common} == dict.fromkeys(common) | {"epochs": 4, "rounds": 3}


def test_a_chosen_arm_brings_the_one_that_it_is_paired_with():
    assert [arm.name for arm in chosen_arms(list(ARMS.values()), ["Blind,without-labels"])] == [
        "blind",
        "everything",
        "without-labels",
    ]
    with pytest.raises(TracekitError, match=r"no arm 'deaf'\. Its arms are blind, "):
        chosen_arms(list(ARMS.values()), "deaf")


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("strategy=fedavg,fedprox:mu=0.01", ("fedavg", "fedprox:mu=0.01")),
        (
            "strategy = fedadam:eta=0.1, tau=0.2, fedavg, fedprox:mu=1",
            ("fedadam:eta=0.1,tau=0.2", "fedavg", "fedprox:mu=1"),
        ),
        ("layers='64,32','128',", ("'64,32'", "'128'")),
    ],
)
def test_varied_values_are_split_where_people_mean(text, values):
    assert parse_variation(text).values == values


@pytest.mark.parametrize("text", ["strategy", "lr=0.1", "=1,2", "strategy=fedadam:eta=1,tau=2", "lr=1,1"])
def test_a_variation_needs_two_different_values(text):
    with pytest.raises(TracekitError, match="--vary"):
        parse_variation(text)
