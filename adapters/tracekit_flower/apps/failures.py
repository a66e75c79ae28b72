"""Exceptions in the user's app, told as errors that show the app's lines and not ours."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tracekit.errors import ReplayError, TracekitError
from tracekit_flower.apps.mirror import Mirror


@contextmanager
def explained(what: str, mirror: Mirror, advice: str = "") -> Iterator[None]:
    try:
        yield
    except TracekitError:
        raise
    except (Exception, SystemExit) as error:
        inside = str(mirror.folder)
        # The recorder's client half raises a copy of the app's exception, with the client's id.
        tagged = "[tracekit-id=" in str(error)
        cause = error.__cause__ if tagged and error.__cause__ else error
        frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if frame.filename.startswith(inside)]
        lines = [f"{what}\n", *traceback.format_list(frames), *traceback.format_exception_only(cause), advice]
        raise ReplayError("".join(lines).replace(inside, str(mirror.app)).strip()) from error
