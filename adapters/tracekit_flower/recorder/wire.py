"""How a report, and the id of a client that failed, reach the server."""

import re
from typing import Any
from urllib.parse import quote, unquote

from flwr.app import ConfigRecord, Error, Message, RecordDict

REPORT_KEY = "tracekit"
ID_QUERY = "query.tracekit"
"""The type of a message that a recorded ClientApp answers with its id, without running the app."""

_TAG = re.compile(r"\[tracekit-id=([\w.~%-]{1,3000})\]", re.ASCII)
_IN_STATUS = "\ntracekit-report "


def attach(reply: Message, report: str) -> None:
    # The app may keep using the RecordDict that it replied with.
    reply.content = RecordDict({**reply.content, REPORT_KEY: ConfigRecord({"report": report})})


def status_with(text: str, report: str) -> str:
    """A legacy result's status text. A metric would break the strategies that average every metric they get."""
    return f"{text}{_IN_STATUS}{report}"


def split_status(text: Any) -> tuple[Any, str | None]:
    """The status text as the app gave it, and the report."""
    if not isinstance(text, str) or _IN_STATUS not in text:
        return text, None
    own, _, report = text.rpartition(_IN_STATUS)
    return own, report


def id_in_error(reason: str | None) -> str | None:
    """The client id at the end of an error's text. An error reply has no content that could carry a report."""
    found = _TAG.findall(reason or "")
    return unquote(found[-1]) if found else None


def _tagged(text: str, client_id: str) -> str:
    return f"{text} [tracekit-id={quote(client_id, safe='')}]"


def tagged_reply(message: Message, reply: Message, client_id: str) -> Message:
    return Message(Error(reply.error.code, _tagged(reply.error.reason or "", client_id)), reply_to=message)


def tagged_exception(error: Exception, client_id: str) -> Exception:
    """`error` with the id in its text, which is all that Flower sends of it."""
    text, arguments, kind = _tagged(str(error), client_id), error.args, type(error)
    error.args = (text,)
    if str(error) == text:
        return error
    # OSError, KeyError and others compose their own text, so a subclass of the same name stands in.
    error.args = arguments
    members = {"__str__": lambda _: text, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    stand_in: Exception = kind.__new__(type(kind.__name__, (kind,), members), *arguments)
    stand_in.args = arguments
    vars(stand_in).update(vars(error))
    return stand_in
