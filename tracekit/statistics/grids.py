"""The label mixes of a fleet of any size, reduced to a grid that can be drawn."""

import re
from dataclasses import dataclass

import numpy as np

from tracekit.format.columns import Ints
from tracekit.statistics.labels import Floats, Mixes, sums


@dataclass(frozen=True)
class MixGrid:
    """A column for each label, or for each run of neighbouring labels when there are too many."""

    columns: list[list[str]]
    pooled: Floats
    shares: Floats
    """A row for each client that was asked for."""


def natural_key(name: str) -> list[tuple[int, str]]:
    """A key that sorts `2` before `10`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [(len(part.lstrip("0")), part.lstrip("0")) if i % 2 else (0, part) for i, part in enumerate(parts)]


def evenly_by_volume(volumes: Floats, count: int) -> Ints:
    """Everyone, in order, if that is no more than `count`; else that many, spaced from the largest to the smallest."""
    if len(volumes) <= count:
        return np.arange(len(volumes))
    return np.argsort(-volumes, kind="stable")[np.linspace(0, len(volumes) - 1, count).round().astype(int)]


def mix_grid(mixes: Mixes, clients: Ints, most_columns: int) -> MixGrid:
    labels = sorted(mixes.ranked.tolist(), key=lambda label: natural_key(mixes.names[label]))
    step = max(-(-len(labels) // most_columns), 1)
    columns = [[mixes.names[label] for label in labels[i : i + step]] for i in range(0, len(labels), step)]
    column_of, row_of = np.full(len(mixes.names), -1), np.full(len(mixes.weights), -1)
    column_of[labels], row_of[clients] = np.arange(len(labels)) // step, np.arange(len(clients))
    rows, places = row_of[mixes.owners], column_of[mixes.labels]
    kept = (rows >= 0) & (places >= 0)
    shares = sums(rows[kept] * len(columns) + places[kept], mixes.shares[kept], len(clients) * len(columns))
    pooled = sums(column_of[labels], mixes.pooled[labels], len(columns))
    return MixGrid(columns, pooled, shares.reshape(len(clients), len(columns)))
