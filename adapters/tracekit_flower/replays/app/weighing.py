"""How the `num-examples` of a reply can follow from a number of samples, in an app that goes by its batches."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

MOST_BATCH = 1024


class Weighing(NamedTuple):
    """`each` for every batch. `rounding` says whether an incomplete last batch counts."""

    batch_size: int
    rounding: Callable[[float], int]
    each: int

    def weight(self, samples: int) -> int:
        return self.rounding(samples / self.batch_size) * self.each

    @property
    def counts_samples(self) -> bool:
        """Whether the weight is the number of samples, but for the last batch."""
        return self.each == self.batch_size


def weighings(samples: int, weight: float, epochs: Iterable[int]) -> list[Weighing]:
    """Those that give this `weight` for so many `samples`, by counting one pass or one of these numbers of `epochs`."""
    possible = (
        Weighing(size, rounding, each * passes)
        for passes in sorted({1, *epochs})
        for size in range(1, min(samples, MOST_BATCH) + 1)
        for rounding in (math.floor, math.ceil)
        for each in (size, 1)
    )
    return [one for one in possible if one.weight(samples) == weight]


def full_batch(possible: Iterable[Weighing]) -> int:
    """The fewest samples that fill a batch, if all of the `possible` ways drop an incomplete one. Otherwise 0."""
    return min((one.batch_size if one.rounding is math.floor else 0 for one in possible), default=0)
