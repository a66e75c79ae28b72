"""Numbers and lists as people read them, for messages, tables and pages."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any


def counted(count: int, noun: str) -> str:
    """
    >>> counted(1, "round"), counted(1200, "client")
    ('1 round', '1,200 clients')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def squeezed(name: str) -> str:
    """What names are compared by, whatever their style.

    >>> squeezed("Local_Epochs"), squeezed("local-epochs")
    ('localepochs', 'localepochs')
    """
    return re.sub(r"[-_ ]", "", name.lower())


def shortened(text: str, width: int) -> str:
    """`text` with its middle cut out if it is longer than `width`. Ids tend to differ at one end or the other."""
    return text if len(text) <= width else f"{text[: width // 2]}…{text[len(text) - (width - 1) // 2 :]}"


def listed(names: Sequence[str], limit: int) -> str:
    """The first `limit` of `names`, and an ellipsis if there are more."""
    shown = [shortened(name, 40) for name in names[:limit]]
    return ", ".join([*shown, "…"] if len(names) > limit else shown)


def number(value: float | None, *, signed: bool = False) -> str:
    """Four significant digits, or every digit of a moderate whole part. Unknown is a dash.

    >>> number(2105.4), number(0.123456), number(32.0), number(None)
    ('2,105', '0.1235', '32', '-')
    """
    if value is None:
        return "-"
    if math.isnan(value):
        return "NaN"
    return format(value, ("+" if signed and value else "") + (",.0f" if 1000 <= abs(value) < 1e10 else ".4g"))


def rough(value: float, digits: int = 3, *, signed: bool = False) -> str:
    """An estimate, to fewer digits. NaN, an estimate that could not be made, is a dash."""
    return number(None if math.isnan(value) else float(f"{value:.{digits}g}"), signed=signed)


def duration(seconds: float | None) -> str:
    """
    >>> duration(0.25), duration(754), duration(9000)
    ('0.25 s', '12 min 34 s', '2 h 30 min')
    """
    if seconds is None or not math.isfinite(seconds):
        return "-"
    if seconds < 100:
        return f"{seconds:.3g} s"
    if round(seconds) < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{:,} h {} min".format(*divmod(round(seconds / 60), 60))


def spelled(value: Any) -> Any:
    """`value` with NaN and the infinities as strings, since strict JSON has no such numbers."""
    if isinstance(value, dict):
        return {key: spelled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spelled(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
