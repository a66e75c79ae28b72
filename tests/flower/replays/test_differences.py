"""What differs from the recording, with the built-in workload."""

import json
import logging

import pytest

from tracekit import Trace, plan, save
from tracekit_flower import replay, study

CLIENTS = [{"id": name, "batch_size": 8, "epochs": 1, "label_counts": {"0": 8, "1": 8}} for name in "abc"]
QUICK = {"model": "mlp", "rounds": 1, "workers": 1, "fraction": 1.0}


def said(caplog):
    return [text for text in caplog.messages if " differs" in text]


def mixed():
    values = [{"optimizer": "Adam", "accumulation": 2}, {"optimizer": "sgd", "accumulation": 1}, {"optimizer": "AdamW"}]
    return Trace([client | own for client, own in zip(CLIENTS, values, strict=True)], run={"strategy": "FedAdam"})


@pytest.mark.parametrize(
    ("strategy", "config", "replayed", "advice"),
    [
        ("FedMedian", {}, "fedmedian", None),
        ("FedProx", {"proximal-mu": 0.5}, "fedprox:proximal_mu=0.5", None),
        ("FedProx", {"proximal-mu": -1}, "fedavg", "--strategy fedprox:"),
        ("FedTrimmedAvg", {"beta": 0.3}, "fedavg", "--strategy fedtrimmedavg:beta=VALUE."),
        ("DifferentialPrivacyServerSideFixedClipping(FedMedian)", {}, "fedmedian", "--app"),
        ("Scaffold", {}, "fedavg", "--app"),
    ],
)
def test_the_recorded_strategy_is_replayed_or_named(caplog, strategy, config, replayed, advice):
    caplog.set_level(logging.INFO, "tracekit")

    result = replay(Trace(CLIENTS, run={"strategy": strategy, "config": config}), **QUICK)

    assert result.run.config["strategy"] == replayed
    assert f"with {result.run.strategy}, seed" in caplog.messages[0]
    assert [strategy in text and advice in text for text in said(caplog)] == ([True, True] if advice else [])


def test_a_replay_of_a_replay_names_only_what_the_call_changes(caplog):
    first = replay(Trace(CLIENTS), strategy="fedprox:mu=0.1", run_config="momentum=0.5", **QUICK)
    replay(first, **QUICK)
    assert said(caplog) == []

    replay(first, strategy="fedprox:mu=1", run_config="momentum=0", dry_run=True, **QUICK)

    strategy, config = said(caplog)
    assert strategy.endswith("pass --strategy fedprox:proximal_mu=0.1.")
    assert config.endswith("momentum=0 in the replay. To replay what was recorded, add --run-config momentum=0.5.")


def test_the_command_says_the_differences_before_and_after_and_in_json(tmp_path, cli):
    path = save(mixed(), tmp_path / "trace.h5")
    arguments = ["replay", str(path), "--model", "mlp", "--rounds", "1", "--fraction", "1", "--workers", "1", "-o"]

    shown = cli(*arguments, tmp_path / "a.h5")
    listed = json.loads(cli(*arguments, tmp_path / "b.h5", "--json").out)["differences"]

    assert [sentence.partition(" in the replay")[0] for sentence in listed] == [
        "The strategy differs: FedAdam in the recording, FedAvg",
        "The optimizer differs for 2 of 3 clients: Adam, AdamW in the recording, SGD",
        "The gradient accumulation (batches in a step) differs for 1 of 3 clients: 2 in the recording, 1",
    ]
    assert all(shown.out.count(sentence) == shown.err.count(sentence) == 1 for sentence in listed)


def test_accumulation_goes_with_the_batch_size_and_into_the_digest():
    on, off = plan(mixed()), plan(mixed(), exclude="batch-size")

    assert on.assignment(0, 1).values == {"batch_size": 8, "epochs": 1, "optimizer": "Adam", "accumulation": 2}
    assert off.assignment(0, 1).values == {"batch_size": 8, "epochs": 1, "optimizer": "Adam"}
    assert on.digest() != off.digest()


def test_a_study_says_each_difference_once(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tracekit")

    study(mixed(), tmp_path / "study", seeds=2, arms="blind,everything", report=False, **QUICK)

    assert len(said(caplog)) == 3
