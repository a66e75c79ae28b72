import inspect
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pytest

import tracekit
import tracekit_flower
from tracekit.errors import TracekitError, public
from tracekit.files import PathLike


@public
def read(
    path: PathLike,
    *more: PathLike,
    rounds: int | None = None,
    scale: float = 1.0,
    only: str | Sequence[str] = (),
    force: bool = False,
    then: Callable[[str], object] = str,
):
    return then(Path(path).read_text())


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([__file__], {"round": 3}, "read() has no argument 'round'. Did you mean 'rounds'?"),
        ([], {}, "read(): missing a required argument: 'path'. See help(read)."),
        ([3], {}, "read(): path must be a path, not 3."),
        ([__file__, None], {}, "read(): more must be a path, not None."),
        ([__file__], {"rounds": "3"}, "read(): rounds must be a whole number, not '3'."),
        ([__file__], {"rounds": True}, "read(): rounds must be a whole number, not True."),
        ([__file__], {"force": "no"}, "read(): force must be True or False, not 'no'."),
        ([__file__], {"only": [1]}, "read(): only must be a string or a list (each item a string), not [1]."),
        ([__file__], {"then": 1}, "read(): then must be a function, not 1."),
        (["no/such/file"], {}, "no/such/file: No such file or directory."),
    ],
)
def test_a_wrong_call_is_a_tracekit_error(args, kwargs, message):
    with pytest.raises(TracekitError) as caught:
        read(*args, **kwargs)
    assert str(caught.value) == message


def test_a_right_call_goes_through_with_numpy_values_and_any_collection():
    assert read(Path(__file__), rounds=np.int64(3), scale=2, only={"a"}, force=np.True_).startswith("import")
    assert "rounds" in inspect.signature(read).parameters


def test_a_type_error_from_inside_stays_one():
    with pytest.raises(TypeError):
        read(__file__, then=abs)


FLEET = tracekit.synth(2, samples=20)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tracekit.diff(FLEET, 3), "b must be a Trace or a path, not 3"),
        (lambda: tracekit.diff(FLEET), "missing a required argument: 'b'"),
        (lambda: tracekit.diff(FLEET, "absent.h5"), "absent.h5 does not exist"),
        (lambda: tracekit.diff(FLEET, FLEET).gate("loss", None), "max_mse must be a number"),
        (lambda: tracekit.summarize(FLEET, target={}), "Did you mean 'targets'"),
        (lambda: tracekit.summarize(FLEET, "accuracy=80%"), "targets must be a dict"),
        (lambda: tracekit.summarize(FLEET, [("accuracy",)]), "targets must be a dict"),
        (lambda: tracekit.validate(None), "trace must be a Trace or a path"),
        (lambda: tracekit.validate("x" * 5000), "File name too long|does not exist"),
        (lambda: tracekit.synth(clients=None), "clients must be a whole number"),
        (lambda: tracekit.synth(client=3), "Did you mean 'clients'"),
        (lambda: tracekit.Trace("trace.h5"), "clients must be a Table or a list"),
        (lambda: tracekit.Trace([{"id": "a", "volume": -1}]), r"Client\.volume: .* equal to 0 \(given -1\)"),
        (lambda: tracekit.Trace([], round=[]), r"Trace\(\) has no argument 'round'"),
        (lambda: tracekit_flower.study(FLEET), "missing a required argument: 'output'"),
        (lambda: tracekit_flower.study([FLEET, 3], "s"), "traces must be a Trace or a path"),
        (lambda: tracekit_flower.study(FLEET, "s", seeds="3"), "seeds must be a whole number"),
        (lambda: tracekit_flower.study(FLEET, "s", rounds="3"), "rounds must be a whole number"),
        (lambda: tracekit_flower.study(FLEET, "s", metrics="loss"), "Did you mean 'metric'"),
        (lambda: tracekit_flower.gradients(FLEET, round=1), "Did you mean 'rounds'"),
        (lambda: tracekit_flower.gradients(3), "trace must be a Trace or a path"),
    ],
)
def test_the_public_functions_refuse_a_wrong_call(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TracekitError, match=message):
        call()
