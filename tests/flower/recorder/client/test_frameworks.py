import json
import subprocess
import sys
from pathlib import Path

import pytest

COUNTS = {"0": 25, "1": 18, "4": 7}


@pytest.fixture(scope="module")
def found():
    command = [sys.executable, "-m", "tests.flower.recorder.client.frameworks"]
    done = subprocess.run(command, cwd=Path(__file__).parents[4], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def values(profile):
    return tuple(profile[name] for name in ("batch_size", "epochs", "accumulation", "volume", "label_counts"))


def test_an_app_without_torch_is_recorded_without_importing_it(found):
    assert found["without torch"]["label_counts"] == {"0": 1, "1": 2}
    assert found["left alone"]


def test_torch_may_first_be_imported_while_training(found):
    assert values(found["torch imported late"]) == (8, 2, 1, 50, COUNTS)


@pytest.mark.parametrize(("case", "accumulation", "steps"), [("", 1, 14), (" stream", 1, 14), (" accumulation", 3, 6)])
def test_lightning_gives_its_true_values(found, case, accumulation, steps):
    profile = found["lightning" + case]
    assert (values(profile), profile["steps"], profile["optimizer"]) == (
        (8, 2, accumulation, 50, COUNTS),
        steps,
        "Adam",
    )
    assert set(profile["origins"].values()) == {"inferred"}


def test_lightning_evaluation_is_counted(found):
    assert found["lightning test"]["eval_label_counts"] == {"2": 9, "3": 3}


@pytest.mark.parametrize("case", ["opacus", "opacus fixed batches"])
def test_opacus_sends_no_labels_and_no_update_norm(found, case):
    report = found[case]
    assert "update_norm" not in report
    assert report["profile"]["origins"]["label_counts"] == "withheld" and "label_counts" not in report["profile"]


def test_evaluating_before_opacus_is_even_imported_sends_no_labels(found):
    assert found["evaluating first"]["origins"]["eval_label_counts"] == "withheld"


@pytest.mark.parametrize("case", ["opacus asked", "opacus pieces"])
def test_opacus_gives_its_true_values_when_asked(found, case):
    assert (values(found[case]), found[case]["steps"]) == ((10, 12, 1, 50, COUNTS), 60)


def test_training_without_opacus_is_not_private_for_its_being_imported(found):
    assert found["opacus only imported"]["profile"]["label_counts"] == COUNTS
