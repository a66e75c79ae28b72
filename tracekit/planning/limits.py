"""The numbers that a caller may pass, and what to say about those that it may not."""

import math
from numbers import Integral, Real

from tracekit.errors import TracekitError
from tracekit.format import limits as trace_limits

# Of any plan, whose dry run must be a trace that can be stored.
MAX_ROUNDS = trace_limits.ROUNDS - 1
MAX_TURNS = trace_limits.CLIENT_ROUNDS
MAX_LABEL_COUNTS = 50_000_000
MAX_SAMPLES = 10**12
MAX_INTEGER = 2**63 - 1
# Of a plan that is run.
MAX_CLIENTS = 1_000_000
"""Also of a fleet that is drawn."""
MAX_RUN_TURNS = 10_000_000
MAX_ROUND_CLIENTS = 100_000
MAX_CLIENT_SAMPLES = 10_000_000
MAX_TURN_SAMPLES = 10**9


def check_size(what: str, amount: float, most: int, advice: str) -> None:
    """Refuse an `amount` past its limit. `what` has a place for it, as in "The fleet has {} clients"."""
    if amount > most:
        raise TracekitError(f"{what.format(f'{amount:,.0f}')}, and the limit is {most:,}. {advice}")


def check_whole(flag: str, value: int | None, least: int = 1, most: int = MAX_INTEGER) -> None:
    """Refuse `value` unless it is missing or a whole number in the range."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise TracekitError(f"{flag} must be a whole number, {least} or more, not {value!r}.")
    if value > most:
        raise TracekitError(f"{flag} can be at most {most:,}, not {value:,}.")


def check_positive(flag: str, value: float | None, most: float = math.inf) -> None:
    """Refuse `value` unless it is missing or a finite number above 0 and up to `most`."""
    if value is not None and not (isinstance(value, Real) and math.isfinite(value) and 0 < value <= most):
        bound = "" if most == math.inf else f" and at most {most:g}"
        raise TracekitError(f"{flag} must be a number above 0{bound}, not {value!r}.")
