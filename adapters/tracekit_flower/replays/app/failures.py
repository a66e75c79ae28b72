"""Exceptions in the user's app, told as errors that show the app's lines and not ours."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tracekit.errors import ReplayError, TracekitError
from tracekit_flower.confinement.mirror import Mirror


@contextmanager
def explained(what: str, mirror: Mirror, advice: str = "") -> Iterator[None]:
    try:
        yield
    except TracekitError:
        raise
    except (Exception, SystemExit) as error:
        inside = str(mirror.folder)
        # The recorder's client half adds the client's id to the app's exception, or to a copy of it.
        tagged = "[tracekit-id=" in str(error)
        cause = error.__cause__ if tagged and error.__cause__ else error
        frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if frame.filename.startswith(inside)]
        lines = [f"{what}\n", *traceback.format_list(frames), *traceback.format_exception_only(cause), advice]
        text = re.sub(r" \[tracekit-id=.*\]", "", "".join(lines))
        raise ReplayError(text.replace(inside, str(mirror.app)).strip("\n")) from error
