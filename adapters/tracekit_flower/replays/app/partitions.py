"""Flower Datasets, made to hand over a whole split whichever partition is asked for."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch


@contextmanager
def unpartitioned() -> Iterator[None]:
    """So the app keeps its real `partition-id`, and a partition count that it hard-codes or caches does no harm."""
    library = sys.modules.get("flwr_datasets")
    if library is None:
        yield
        return
    load = library.FederatedDataset.load_partition

    def load_whole(federated: Any, partition_id: int, split: str | None = None) -> Any:
        partitioners = federated.partitioners
        partitioner = (
            next(iter(partitioners.values())) if len(partitioners) == 1 and not split else partitioners.get(split)
        )
        if partitioner is None or not _splits_rows(type(partitioner)):
            return load(federated, partition_id, split)
        return partitioner.dataset

    with ExitStack() as stack:
        stack.enter_context(patch.object(library.FederatedDataset, "load_partition", load_whole))
        for kind in _subclasses(library.partitioner.Partitioner):
            if "load_partition" in vars(kind) and _splits_rows(kind):
                stack.enter_context(patch.object(kind, "load_partition", lambda self, partition_id: self.dataset))
        yield


def _splits_rows(kind: type) -> bool:
    return not (kind.__name__.startswith("Vertical") or hasattr(kind, "follows_replays"))


def _subclasses(kind: type) -> set[type]:
    children: list[type] = kind.__subclasses__()
    return {below for child in children for below in (child, *_subclasses(child))}
