"""Format versions: which ones open, and which may have fields that this one lacks."""

import re

from tracekit.format.findings import broken, quote
from tracekit.schema import FORMAT_VERSION

_MAJOR, _MINOR = map(int, FORMAT_VERSION.split("."))


def is_later(version: object) -> bool:
    """Whether `version` is a later minor version. Other major versions are refused."""
    match = re.fullmatch(r"([0-9]{1,6})\.([0-9]{1,6})", version) if isinstance(version, str) else None
    if not match or int(match[1]) < _MAJOR:
        raise broken("version", "format_version", f"is {quote(version)}, which is not a version of the format")
    if int(match[1]) > _MAJOR:
        raise broken("newer-major", "format_version", f"is {version}, and this tracekit reads only {_MAJOR}.x")
    return int(match[2]) > _MINOR
