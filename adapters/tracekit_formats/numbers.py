"""Numbers as people write them: with a decimal point or comma, thousands marked in some way, and percent signs."""

import re
from collections.abc import Collection

from tracekit.errors import TracekitError

MISSING = frozenset({"", "-", "–", "—", "na", "n/a", "#n/a", "null", "none"})
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?=\{mark}?[0-9])(?P<whole>[0-9]*|[1-9][0-9]{{0,2}}(?:[{other} '’\xa0\u202f][0-9]{{3}})+)"
        rf"(?:\{mark}(?P<part>[0-9]*))?(?P<power>[eE][+-]?[0-9]+)?\s*%?"
    )
    for mark, other in (".,", ",.")
}


def parse(text: str, mark: str) -> float | None:
    """`text` as a number with this decimal mark. A percentage is the fraction that it stands for.

    >>> parse("1.234,5", ","), parse("1.234,5", "."), parse("12 %", ".")
    (1234.5, None, 0.12)
    """
    text = text.replace("−", "-")
    if _NOT_FINITE.fullmatch(text):
        return float(text)
    if not (match := _PATTERNS[mark].fullmatch(text)):
        return None
    whole = re.sub("[^0-9]", "", match["whole"])
    part = match["part"] or "0"
    if text.endswith("%"):
        # Moving the point keeps 0.9% at 0.009, which a division does not.
        whole, part = whole[:-2], whole[-2:].zfill(2) + part
    return float(f"{'-' * text.startswith('-')}0{whole}.{part}{match['power'] or ''}")


def is_number(text: str) -> bool:
    return any(parse(text, mark) is not None for mark in _PATTERNS)


def is_missing(text: str) -> bool:
    return text.lower() in MISSING


def read_numbers(texts: Collection[str], delimiter: str | None, mark: str | None, *, counts: bool) -> dict[str, float]:
    """The value of each of `texts`, under the one decimal mark that fits them all.

    Where both fit and disagree, as for 1.234, the mark under which they are whole numbers wins if they are `counts`.
    """
    readings = {each: {text: parse(text, each) for text in texts} for each in ([mark] if mark else _PATTERNS)}
    unread = [min((text for text in texts if values[text] is None), default=None) for values in readings.values()]
    fitting = [
        {text: value for text, value in values.items() if value is not None}
        for values, failed in zip(readings.values(), unread, strict=True)
        if failed is None
    ]
    if not fitting and mark:
        raise TracekitError(f"{unread[0]!r} is not a number with --decimal {mark}")
    if not fitting:
        raise TracekitError(f"it mixes decimal marks: {unread[0]!r} and {unread[1]!r}. Write its numbers in one way.")
    doubtful = min((text for text in texts if repr(fitting[0][text]) != repr(fitting[-1][text])), default=None)
    if doubtful is None or (delimiter == "," and not any("," in text for text in texts)):
        return fitting[0]
    whole = [values for values in fitting if all(value % 1 == 0 for value in values.values())]
    if counts and len(whole) == 1:
        return whole[0]
    raise TracekitError(
        f"{doubtful!r} could be {fitting[0][doubtful]:g} or {fitting[1][doubtful]:g}. "
        "Say which mark is the decimal one, with --decimal . or --decimal ,"
    )
