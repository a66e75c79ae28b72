import functools
import itertools
import math
import random
from collections import Counter
from fractions import Fraction

import pytest
from flwr.client import NumPyClient
from flwr.client import mod as legacy_mods
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, fixedclipping_mod, message_size_mod
from hypothesis import given
from hypothesis import strategies as st

from tests.flower.recorder.client.nodes import Node, answer, app_of, instruction, legacy_instruction, node_of
from tracekit_flower.recorder.client import ClientOptions, declare, privacy, record_client
from tracekit_flower.recorder.client.privacy import add_noise, suppress

try:
    from flwr.compat.client.dpfedavg_numpy_client import DPFedAvgNumPyClient
except ImportError:
    from flwr.client.dpfedavg_numpy_client import DPFedAvgNumPyClient

COUNTS = {"a": 500, "b": 300, "c": 40, "d": 2}
NOISED = {"labels": "noised", "epsilon": 1.0, "label_list": "a,b,c,e"}
LOCAL_DP = LocalDpMod(clipping_norm=1.0, sensitivity=1.0, epsilon=1.0, delta=0.1)


def tell():
    declare(label_counts=COUNTS, eval_label_counts={"a": 90, "b": 30})


def level(profile):
    if "distinct_labels" in profile:
        return "distinct"
    return {"declared": "exact", "withheld": "none"}.get(origin := profile["origins"]["label_counts"], origin)


@pytest.fixture
def seeded(monkeypatch):
    monkeypatch.setattr(privacy, "randbelow", random.Random(0).randrange)


@pytest.mark.parametrize(("labels", "extra"), [("none", {}), ("distinct", {"distinct_labels": 4})])
def test_the_low_levels_send_no_counts(labels, extra):
    profile = node_of(tell, labels=labels).profile()
    origins = profile.pop("origins")
    assert profile == {"volume": 842, "eval_volume": 120, **extra}
    assert origins["label_counts"] == origins["eval_label_counts"] == "withheld"


def test_a_lone_small_cell_takes_the_next_smallest_with_it():
    profile = node_of(tell, min_count=5).profile()
    assert (profile["label_counts"], profile["min_count"], level(profile)) == ({"a": 500, "b": 300}, 5, "suppressed")
    assert profile["eval_label_counts"] == {"a": 90, "b": 30} and "distinct_labels" not in profile


def test_small_cells_that_hide_each_other_cost_no_large_one():
    assert suppress({"a": 9, "b": 4, "c": 3}, 5) == {"a": 9}


def test_counts_of_which_nothing_can_be_shown_are_withheld():
    profile = node_of(lambda: declare(label_counts={0: 997, 1: 3}), min_count=5).profile()
    assert level(profile) == "none" and "label_counts" not in profile


@given(st.dictionaries(st.sampled_from("abcdef"), st.integers(1, 12)), st.integers(1, 8))
def test_no_suppressed_count_follows_from_the_volume(counts, least):
    shown = suppress(counts, least)
    hidden = [count for name, count in counts.items() if name not in shown]
    assert shown.items() <= counts.items() and all(count >= least for count in shown.values())
    assert bool(hidden) == any(count < least for count in counts.values())
    if hidden and shown:
        assert len(set(hidden)) > 1 and sum(hidden) >= least


@pytest.mark.parametrize("epsilon", [0.7, 2, 5])
def test_noise_is_discrete_laplace_of_scale_two_over_epsilon(epsilon, seeded):
    draws = 6000
    seen = Counter(add_noise(dict.fromkeys(range(draws), 1000), range(draws), epsilon).values())
    ratio = math.exp(-epsilon / 2)
    for offset in range(-4, 5):
        expected = draws * (1 - ratio) / (1 + ratio) * ratio ** abs(offset)
        assert abs(seen[1000 + offset] - expected) < 4 * math.sqrt(expected) + 1


def test_noise_does_not_follow_the_apps_seed():
    def draws():
        random.seed(0)
        return [privacy.discrete_laplace(Fraction(100)) for _ in range(20)]

    state = random.getstate()
    assert draws() != draws()
    random.setstate(state)


def test_noised_counts_cover_the_listed_labels_and_no_others(seeded):
    profiles = [node_of(tell, **NOISED).profile() for _ in range(20)]
    assert set().union(*(profile["label_counts"] for profile in profiles)) == set("abce")
    assert all(abs(profile["label_counts"]["a"] - 500) < 30 and profile["epsilon"] == 1 for profile in profiles)
    assert {profile["origins"]["eval_label_counts"] for profile in profiles} == {"noised"}


def test_a_run_releases_noised_counts_once_even_if_the_data_changes():
    node, profiles = Node(None), []
    for more in range(3):
        work = functools.partial(declare, label_counts={"a": 900 + more}, eval_label_counts={"b": 900 + more})
        node.app = record_client(app_of(work), epsilon=0.05, label_list=list("abcdefgh"))
        profiles.append((node.profile()["label_counts"], node.profile("evaluate")["eval_label_counts"]))
    assert profiles[0] == profiles[1] == profiles[2]


@pytest.mark.parametrize(
    ("options", "config", "expected"),
    [
        ({}, {}, "exact"),
        ({}, {"labels": " None"}, "none"),
        ({}, {"min-count": 5}, "suppressed"),
        ({"min_count": 5}, {"min-count": 1}, "suppressed"),
        ({}, {"epsilon": 1, "label-list": "a, b"}, "noised"),
        ({}, {"labels": "exact", "epsilon": 1, "label-list": "a,b"}, "noised"),
        ({"label_list": "a,b"}, {"epsilon": "0.5"}, "noised"),
        (NOISED, {"labels": "exact"}, "noised"),
        (NOISED, {"labels": "distinct"}, "none"),
        ({"labels": "none"}, {"labels": "exact"}, "none"),
        ({"labels": "distinct"}, {"epsilon": 1, "label-list": "a,b"}, "none"),
    ],
)
def test_the_node_config_can_only_lower_the_level(options, config, expected):
    config = {f"tracekit-{key}": value for key, value in config.items()}
    assert level(node_of(tell, config, **options).profile()) == expected


WISHES = [
    {**level, **least}
    for level in (
        {},
        *({"labels": name} for name in ("exact", "distinct", "none")),
        {"epsilon": 1.0, "label_list": "a,b,c,d"},
        {"epsilon": 0.5, "label_list": "a,c,d,e"},
    )
    for least in ({}, {"min_count": 2}, {"min_count": 50})
]


def keeps_to(wish, profile):
    """Whether what left the node is no more than `wish` allows."""
    counts, distinct, least = profile.get("label_counts"), profile.get("distinct_labels"), wish.get("min_count", 0)
    if counts is None and distinct is None:
        return True
    if wish.get("labels") == "none" or (wish.get("labels") == "distinct" and counts is not None):
        return False
    if distinct is not None:
        return "epsilon" not in wish and least <= min(COUNTS.values())
    if "epsilon" in wish:
        noised = level(profile) == "noised" and profile["epsilon"] <= wish["epsilon"]
        if not noised or not counts.keys() <= set(wish["label_list"]):
            return False
    return all(count >= least for count in counts.values())


def test_of_any_two_wishes_both_are_kept_whichever_is_the_nodes(seeded):
    seen = Counter()
    for first, second in itertools.product(WISHES, repeat=2):
        config = {f"tracekit-{key.replace('_', '-')}": value for key, value in second.items()}
        nested = Node(record_client(record_client(app_of(tell), **first), **second))
        for node in node_of(tell, config, **first), nested:
            profile = node.profile()
            assert keeps_to(first, profile) and keeps_to(second, profile), (first, second, profile)
            seen[level(profile)] += 1
    assert seen == {"exact": 32, "suppressed": 40, "noised": 216, "distinct": 40, "none": 320}


def test_a_node_that_asks_for_both_noise_and_distinct_sends_neither():
    assert level(node_of(tell, {"tracekit-labels": "distinct", "tracekit-epsilon": 1}).profile()) == "none"


@pytest.mark.parametrize(("asked", "used"), [(0.5, 0.5), (9, 1)])
def test_the_smaller_epsilon_holds(asked, used):
    assert node_of(tell, {"tracekit-epsilon": asked}, **NOISED).profile()["epsilon"] == used


@pytest.mark.parametrize(
    "config",
    [
        {"tracekit-labels": "nnoe"},
        {"tracekit-label": "none"},
        {"tracekit_labels": False},
        {"tracekit-min-count": "ten"},
        {"tracekit-epsilon": 0},
        {"tracekit-labels": "noised"},
        {"tracekit-update-norms": "nope"},
    ],
    ids=str,
)
def test_a_mistake_in_the_node_config_sends_no_labels_and_is_logged(config, caplog):
    assert level(node_of(tell, config, labels="exact").profile()) == "none"
    assert "node config" in caplog.text


def test_the_node_can_keep_the_update_norm_back():
    report = node_of(tell, {"tracekit-update-norms": False}, update_norms=True).report()
    assert "update_norm" not in report and level(report["profile"]) == "exact"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": "some"}, "one of exact"),
        ({"labels": "noised"}, "need an epsilon"),
        ({"epsilon": 1}, "label list"),
        ({**NOISED, "epsilon": float("nan")}, "finite"),
        ({**NOISED, "labels": "exact"}, "applies to noised"),
        ({**NOISED, "label_list": "10"}, "such as"),
        ({"min_count": 0}, "1 or more"),
    ],
)
def test_wrong_options_are_refused_at_once(options, cause):
    with pytest.raises(ValueError, match=cause):
        ClientOptions(**options)


def own_mod(message, context, call_next):
    return LOCAL_DP(message, context, call_next)


def train_only(mod):
    app = ClientApp()
    app.train(mods=[message_size_mod, mod])(lambda message, context: (tell(), answer(message))[1])
    app.evaluate()(lambda message, context: (tell(), answer(message))[1])
    return app


def clipped():
    message = instruction("train")
    message.content["config"]["clipping_norm"] = 1.0
    return message


@pytest.mark.parametrize("mod", [fixedclipping_mod, LOCAL_DP, own_mod, functools.partial(fixedclipping_mod)])
def test_under_a_dp_mod_nothing_about_labels_is_sent_even_before_the_mod_has_run(mod):
    node = Node(record_client(train_only(mod)), {"tracekit-labels": "exact", "tracekit-update-norms": True})
    for report in node.report("evaluate"), node.report(clipped()):
        assert "update_norm" not in report
        assert not any("label" in name for name in report["profile"])


def test_a_dp_mod_is_noticed_however_deep_it_is_hidden():
    mods = [LOCAL_DP]
    assert "update_norm" not in Node(record_client(train_only(lambda *arguments: mods[0](*arguments)))).report()


def test_under_a_dp_mod_labels_and_norms_are_each_sent_when_asked_for():
    report = Node(record_client(train_only(fixedclipping_mod), labels="exact")).report(clipped())
    assert "update_norm" not in report and report["profile"]["label_counts"] == COUNTS
    report = Node(record_client(train_only(fixedclipping_mod), update_norms=True)).report(clipped())
    assert report["update_norm"] == pytest.approx(1.0) and level(report["profile"]) == "none"


class Teller(NumPyClient):
    def evaluate(self, parameters, config):
        tell()
        return 0.5, 1, {}


@pytest.mark.parametrize(
    "mod",
    [
        legacy_mods.secagg_mod,
        legacy_mods.secaggplus_mod,
        legacy_mods.adaptiveclipping_mod,
        legacy_mods.LocalDpMod(1, 1, 1, 0.1),
    ],
)
def test_a_client_recorded_inside_a_protected_app_sends_no_labels(mod):
    app = ClientApp(record_client(lambda context: Teller().to_client()), mods=[mod])
    assert Node(app).profile(legacy_instruction("evaluate"))["origins"]["eval_label_counts"] == "withheld"


def test_a_client_inside_flowers_dp_wrapper_sends_no_labels():
    client = record_client(DPFedAvgNumPyClient(Teller()))
    profile = Node(ClientApp(lambda context: client.to_client())).profile(legacy_instruction("evaluate"))
    assert profile["origins"]["eval_label_counts"] == "withheld"
