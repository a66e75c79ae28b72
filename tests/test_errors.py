import inspect
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pytest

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
