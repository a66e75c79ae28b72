"""Exact discrete Laplace noise, after Canonne, Kamath and Steinke (2020), Algorithms 1 and 2.

Only integers are used, because floating-point samplers leak through their rounding. The randomness is the system's, so
that no seed reveals the noise and no generator of the app's moves.
"""

from fractions import Fraction
from secrets import randbelow


def _coin(numerator: int, denominator: int) -> bool:
    """True with probability exp(-numerator / denominator), for a ratio of at most 1."""
    tosses = 1
    while randbelow(denominator * tosses) < numerator:
        tosses += 1
    return tosses % 2 == 1


def discrete_laplace(scale: Fraction) -> int:
    """An integer k with probability proportional to exp(-|k| / scale)."""
    while True:
        remainder = randbelow(scale.numerator)
        if not _coin(remainder, scale.numerator):
            continue
        multiples = 0
        while _coin(1, 1):
            multiples += 1
        size = (remainder + scale.numerator * multiples) // scale.denominator
        negative = randbelow(2)
        if size or not negative:  # Zero would otherwise be drawn under both signs.
            return -size if negative else size
