import logging

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters

from tests.flower.recorder.client.nodes import Node, answer, instruction, legacy_instruction, node_of
from tests.flower.recorder.client.test_attach import LEGACY, Trainer
from tests.flower.recorder.client.test_privacy import COUNTS, level, tell
from tracekit_flower.recorder.client import record_client
from tracekit_flower.recorder.dp_settings import dp_setting

PRIVATE = {
    **dict.fromkeys(["noise-multiplier", "noise_multiplier", "noiseMultiplier", "NOISE_MULTIPLIER", "noisemult"], 1.1),
    **dict.fromkeys(["epsilon", "eps", "target-epsilon", "optimizer.epsilon", "privacy-budget", "ε", "label-eps"], 3),
    **dict.fromkeys(["sigma", "noise-std", "noise", "dp.clip", "l2_norm_clip", "clipping_norm", "sensitivity"], 0.5),
    **dict.fromkeys(["use-dp", "useDP", "ldp", "differential-privacy", "dpsgd", "opacus", "DPEnabled"], True),
    **dict.fromkeys(["delta", "target_delta", "dp-eps"], 1e-5),
    "per-sample-max-grad-norm": 1.0,
    "epsilons": [0.0, 2.0],
    "client-epsilon": "8",
    "method": "DP-SGD",
    "mechanism": "laplace",
    "Mechanism": "Gaussian",
    "perturbation": "GaussianMechanism",
    **dict.fromkeys(["laplace-scale", "gaussian-std", "gaussianStddev"], 0.5),
    **dict.fromkeys(["private", "is_private", "use-laplace"], True),
    "accountant": "rdp",
    "dp-adam.eps": 1e-8,
}
ORDINARY = {
    **dict.fromkeys(["eps", "epsilon", "optimizer.eps", "layer_norm_eps"], 1e-8),
    **dict.fromkeys(["adam-epsilon", "adamw.eps", "epsilon-greedy", "label-smoothing-eps", "pgd-eps"], 0.1),
    **dict.fromkeys(["max-grad-norm", "grad-clip", "clip-norm", "gradient_clipping_norm", "steps", "epochs"], 1.0),
    **dict.fromkeys(["label-noise", "noise-dim", "min-delta", "dp-size", "ddp", "dpo-beta", "sigmoid"], 0.01),
    "use-dp": False,
    "private": False,
    "private-layers": 2,
    "init": "gaussian",
    "attention-mechanism": "additive",
    "blur.gaussian-std": 1.5,
    "noise-multiplier": 0.0,
    "privacy": "none",
    "delta": True,
    "metrics.sensitivity": 0.9,
    "data-path": "/data/dp/",
    "tracekit-epsilon": 1.0,
    "client-epsilon": "1e-7",
}


def test_settings_of_differential_privacy_are_told_from_others():
    assert [key for key, value in PRIVATE.items() if dp_setting({"lr": 0.1, key: value}) != key] == []
    assert [key for key, value in ORDINARY.items() if dp_setting({key: value})] == []


def test_a_setting_is_found_in_a_table_and_in_json():
    assert dp_setting({"train": {"dp": {"clip": 1.0}}}) == "train.dp.clip"
    assert dp_setting({"options": '{"lr": 1, "noise_multiplier": 1}'}) == "options.noise_multiplier"
    assert dp_setting({"options": "{not JSON"}) is dp_setting({"options": '{"a":' * 5000}) is None


def is_withheld(report):
    return "update_norm" not in report and not any("label" in name for name in report["profile"])


@pytest.mark.parametrize("config", ["run_config", "node_config"])
@pytest.mark.parametrize("kind", ["Message API", *LEGACY])
def test_a_setting_in_a_config_withholds_from_the_first_message_on(kind, config):
    node, make = (Node(LEGACY[kind]()), legacy_instruction) if kind in LEGACY else (node_of(tell), instruction)
    getattr(node.context, config)["noise-multiplier"] = 1.1
    assert is_withheld(node.report(make("evaluate"))) and is_withheld(node.report(make("train")))


@pytest.mark.parametrize("kind", LEGACY)
def test_a_setting_in_a_legacy_message_withholds_from_then_on(kind):
    node = Node(LEGACY[kind]())
    assert is_withheld(node.report(legacy_instruction("train", {"epsilon": 2.0})))
    assert is_withheld(node.report(legacy_instruction("evaluate")))


def test_a_client_without_a_context_sees_the_setting_too():
    ins = FitIns(ndarrays_to_parameters([np.zeros(2)]), {"sigma": 1.0})
    result = record_client(Trainer()).to_client().fit(ins)
    assert '"label_counts": "withheld"' in result.status.message


def test_the_node_names_the_key_and_the_override_which_works(caplog):
    caplog.set_level(logging.INFO, "tracekit")
    message = instruction("train")
    message.content["dp"] = ConfigRecord({"clip": 1.0})
    assert is_withheld(node_of(tell).report(message))
    assert "'dp.clip'" in caplog.text and "--labels exact" in caplog.text
    report = node_of(tell, labels="exact", update_norms=True).report(message)
    assert (report["profile"]["label_counts"], report["update_norm"]) == (COUNTS, 2)


@pytest.mark.parametrize(("metric", "expected"), [("epsilon", "none"), ("sensitivity", "exact")])
def test_a_reply_that_reports_the_budget_spent_withholds(metric, expected):
    app = ClientApp()

    @app.train()
    def train(message, context):
        tell()
        reply = answer(message)
        reply.content["metrics"][metric] = 0.8
        return reply

    assert level(Node(record_client(app)).profile()) == expected
