"""Fitting a plan to an app: to its own partitions, to the classes that each site has, and to batch normalization."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from tracekit.format.columns import Ints, Mask
from tracekit.planning.factors import BATCH_SIZE
from tracekit.planning.fleet import Fleet, Roster, label_order
from tracekit.planning.mixes import LabelWeights
from tracekit.planning.participation import PHASES
from tracekit.planning.rounding import Floats, row_sums
from tracekit.schema import Phase
from tracekit.wording import counted

ClassCounts = Mapping[Phase, Mapping[str, int]]
"""Samples by class name. Samples without classes have the empty name."""


@dataclass(frozen=True)
class AppSamples:
    """What rehearsals showed of an app's data. Clients are in the plan's order."""

    partitions: Sequence[ClassCounts] | None = None
    """What each client loads by itself, if the plan needs that."""
    sites: Sequence[ClassCounts] | None = None
    """What each client draws from, unless that is the same for all."""
    batch_norm: bool = False
    """Whether the app trains with batch normalization, and keeps a short last batch."""
    batch_size: int | None = None
    """That of its training loader."""


class AppFit:
    """Fits the parts of one plan, as the planner makes them. `factors` are on, and others are `left` to the app."""

    def __init__(
        self, app: AppSamples, recorded: Fleet, factors: Collection[str], left: Collection[str], seed: int
    ) -> None:
        self._app, self._recorded, self._factors, self._left, self._seed = app, recorded, factors, left, seed
        self.keeps_partitions = keeps_partitions(left)
        self.notes: list[str] = []
        self.taken: set[str] = set()
        """The factors whose values are taken from the app's partitions."""
        self.fleet = recorded if app.partitions is None else self._with_partitions(app.partitions)
        self.has_volumes = "volume" in (*factors, *self.taken)
        """Whether each client has a volume of its own."""
        if self.keeps_partitions:
            self.notes.append("Each client keeps the partition that the app gives it.")
        elif self.taken:
            what = "as many samples as" if "volume" in self.taken else "the label mix of"
            self.notes.append(f"Each client has {what} the partition that the app gives it.")

    def without_batches_of_one(self, sizes: Ints, batches: Floats, fixed: Collection[str]) -> tuple[Ints, Floats]:
        """Volumes and batch sizes with no last batch of one, which batch normalization refuses.

        One of the two changes, and only for a client that was not recorded with that very pair.
        """
        app_batches = BATCH_SIZE.name in self._left
        if not self._app.batch_norm or (app_batches and "volume" in self._left):
            return sizes, batches
        recorded, roster = self._recorded.values, self._recorded.roster
        used = np.full(len(sizes), self._app.batch_size, np.float64) if app_batches else batches
        changed = _end_in_one(sizes, used) & ((sizes != recorded["volume"]) | (used != recorded[BATCH_SIZE.field]))
        is_free = BATCH_SIZE.name not in (*self._factors, *self._left, *fixed)
        if self.keeps_partitions or (is_free and self.has_volumes):
            how, changed = "batch sizes are raised a little", changed & (sizes > 1)
            while (rows := changed & _end_in_one(sizes, batches)).any():
                batches = batches + rows
        else:
            how, sizes = "volumes are changed by one sample", sizes + changed * np.where(sizes > 1, -1, 1)
        if changed.any():
            self.notes.append(
                "The app has batch normalization, which cannot train on a last batch of one sample. So some clients' "
                f"{how} ({roster.clients_among(changed):,} of {len(roster.ids):,})."
            )
        return sizes, batches

    def within_sites(self, counts: csr_array, classes: Sequence[str], phase: Phase, *, exact: bool) -> csr_array:
        """`counts`, with what a client's own data lacks spread over the classes that it has.

        `exact` counts give up only a class that the client holds out for evaluation, as a random split may have done.
        """
        sites, roster = self._app.sites, self.fleet.roster
        if sites is None or self.keeps_partitions:
            return counts
        there = _matrix(roster, sites, phase, classes)
        lacking = csr_array(counts - counts.multiply(there > 0))
        if exact:
            lacking = csr_array(lacking.multiply(_matrix(roster, sites, "evaluate", classes) > 0))
        rows = (row_sums(lacking) > 0) & (row_sums(there) > 0)
        if not rows.any():
            return counts
        lacking = csr_array(lacking.multiply(rows[:, None]))
        weights = counts - lacking
        weights = csr_array(weights + there.multiply((rows & (row_sums(weights) == 0))[:, None]))
        weights.eliminate_zeros()
        self.notes.append(
            f"Clients whose own {'training' if phase == 'train' else 'evaluation'} data lacks a planned class "
            f"({roster.clients_among(rows):,} of {len(roster.ids):,}) get their other classes in its place, for "
            f"{counted(int(lacking.sum()), 'sample')} in all."
        )
        sizes = row_sums(counts).astype(np.int64)
        return LabelWeights(weights, np.zeros(len(classes))).counts(sizes, roster.owner, self._seed)

    def _with_partitions(self, partitions: Sequence[ClassCounts]) -> Fleet:
        fleet, values = self._recorded, dict(self._recorded.values)
        names = label_order({name for counts in partitions for each in counts.values() for name in each})
        train, evaluate = (_matrix(fleet.roster, partitions, phase, names) for phase in PHASES)
        if "volume" in self._left:
            self.taken.add("volume")
            values["volume"] = row_sums(train).astype(np.float64)
            values["eval_volume"] = row_sums(evaluate) * (1.0 if evaluate.nnz else np.nan)
        if "labels" in self._left and "" not in names:
            self.taken.add("labels")
            values |= dict.fromkeys(("inexact", "suppressed"), np.zeros(len(fleet.roster.owner)))
            values["distinct_labels"] = np.full(len(fleet.roster.owner), np.nan)
            fleet = replace(fleet, labels=names, counts=train, eval_counts=evaluate)
        return replace(fleet, values=values)


def keeps_partitions(left: Collection[str]) -> bool:
    """Whether so much is `left` to an app that its clients' samples are not chosen at all."""
    return "volume" in left and "labels" in left


def _end_in_one(sizes: Ints, batches: Floats) -> Mask:
    ends: Mask = sizes % batches == 1
    return ends


def _matrix(roster: Roster, clients: Sequence[ClassCounts], phase: Phase, classes: Sequence[str]) -> csr_array:
    """The clients' counts of these classes, for each row of the fleet."""
    columns = {name: column for column, name in enumerate(classes)}
    entries = [
        (rank, columns[name], count)
        for rank, counts in zip(roster.rank.tolist(), clients, strict=True)
        for name, count in counts.get(phase, {}).items()
        if count and name in columns
    ]
    ranks, places, values = np.array(entries, np.int64).reshape(-1, 3).T
    return csr_array((values, (ranks, places)), shape=(len(clients), len(classes)))[roster.owner]
