import json

import pytest

from tests.flower.studies.test_study import APP, app  # noqa: F401
from tracekit import synth
from tracekit.errors import ReplayError
from tracekit_flower.studies import study

FLEET = synth(3, 0.1, 90, 3)


@pytest.mark.slow
def test_a_failed_arm_is_named_and_left_out_and_a_rerun_makes_only_that(app, tmp_path, caplog):  # noqa: F811
    broken = tmp_path / "broken"
    broken.touch()
    check = f"len(set(labels[given.indices])) == 3 and __import__('os').path.exists({str(broken)!r})"
    (app / "mixes.py").write_text(APP.replace('context.run_config["step"] < 0', check))
    trace = synth(3, 0.001, 90, 3, seed=1)
    options = {"app": app, "arms": "blind,everything", "seeds": 1, "workers": 1}

    found = study(trace, tmp_path / "s", **options)

    assert (list(found["arms"]), list(found["failed"])) == (["reference", "everything"], ["blind"])
    assert json.loads((tmp_path / "s/study.json").read_text()) == found
    for text in (caplog.text, found["failed"]["blind"]["cause"], (tmp_path / "s/report.html").read_text()):
        assert "a negative step" in text
    assert not any("a blind simulation is off" in sentence for sentence in found["conclusions"])

    broken.unlink()
    states = []
    found = study(trace, tmp_path / "s", report=False, on_progress=states.append, **options)

    assert (states[-1].runs, "failed" in found, "blind" in found["arms"]) == (1, False, True)


def test_when_the_first_setting_fails_the_others_are_compared(app, tmp_path):  # noqa: F811
    found = study(FLEET, tmp_path / "s", app=app, vary="step=-1,0.5,0.25", seeds=1, workers=1, report=False)

    assert {name: arm["title"] for name, arm in found["failed"].items()} == {"setting-1": "step=-1"}
    assert [arm["title"] for arm in found["arms"].values()] == ["step=0.5", "step=0.25"]
    assert {(each["a"], each["b"]) for each in found["vary"]["comparisons"]} == {("0.5", "0.25")}


@pytest.mark.slow
def test_a_run_that_fails_beside_others_leaves_them_to_finish(app, tmp_path):  # noqa: F811
    found = study(FLEET, tmp_path / "s", app=app, vary="step=0.5,-1", seeds=2, workers=2)

    assert "a negative step" in found["failed"]["setting-2"]["cause"]
    assert found["conclusions"][1:] == ["Only step=0.5 finished, so no settings are compared."]


@pytest.mark.slow
def test_a_study_in_which_every_arm_fails_is_an_error(app, tmp_path):  # noqa: F811
    with pytest.raises(ReplayError, match=r"(?s)nothing to compare.*a negative step"):
        study(FLEET, tmp_path / "s", app=app, vary="step=-2,-1", seeds=1, workers=1)
