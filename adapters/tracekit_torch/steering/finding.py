"""Finding the loader that an app trains on, or evaluates on, by watching it start."""

from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from tracekit.schema import Phase
from tracekit_torch.steering.marks import Mark
from tracekit_torch.steering.sites import Loaders, Origin

_DIGESTED = 32
_WHOLE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


@dataclass(frozen=True)
class Source:
    """All the samples behind one of an app's loaders, with the app's transforms."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    mark: Mark

    def digest(self) -> str:
        """A hash of the tensors in a batch of evenly spaced samples, which tells other data of the same size."""
        size, digest = len(self.dataset), blake2b(digest_size=8)
        rows = range(0, size, max(size // _DIGESTED, 1))
        for tensor in _tensors(self.collate([self.dataset[row] for row in rows]) if size else ()):
            digest.update(tensor.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _tensors(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors(part)


class Finder:
    """Watches one call of an app, and calls `stop` when the loader of that phase begins its first pass.

    `training` is the training loader, if that is known already.
    """

    def __init__(self, loaders: Loaders, phase: Phase, stop: Callable[[], None], training: Mark | None) -> None:
        self._loaders, self._phase, self._stop, self._training = loaders, phase, stop, training
        self._made: list[DataLoader] = []
        self._found: dict[Phase, DataLoader] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._loaders.watched(self._made.append, self._started), same_splits():
            yield

    def sources(self) -> dict[Phase, Source | str]:
        """What was found or, as text, why it cannot be steered."""
        return {role: self._source(loader) for role, loader in self._found.items()}

    def _started(self, loader: DataLoader) -> None:
        origins = self._loaders.origins
        others = [other for other in self._made if other is not loader]
        if self._phase == "train" and not torch.is_grad_enabled():
            return
        self._found[self._phase] = loader
        if self._phase == "evaluate" and others and getattr(self._source(loader), "mark", ()) == self._training:
            return  # The training accuracy, or fine-tuning, may come before the evaluation.
        # Training data is shuffled and evaluation data is not, unless the app makes no such difference.
        expected = self._phase == "train"
        if origins[loader].shuffled != expected and any(origins[other].shuffled == expected for other in others):
            return
        if self._phase == "train" and (rest := [other for other in others if not origins[other].shuffled]):
            self._found["evaluate"] = rest[0]
        self._stop()

    def _source(self, loader: DataLoader) -> Source | str:
        origins = self._loaders.origins
        if loader.batch_size is None:  # Opacus builds its own loader over the data set of the app's.
            loader = next((made for made in self._made if made.dataset is loader.dataset), loader)
        origin = origins[loader]
        if problem := _problem(origin):
            return problem
        dataset = origin.dataset
        if not isinstance(origin.sampler, _WHOLE):
            dataset = data.Subset(dataset, [int(row) for row in getattr(origin.sampler, "indices", origin.sampler)])
        return Source(dataset, loader.collate_fn, Mark(origin.site, origin.shuffled, len(origin.dataset)))


def _problem(origin: Origin) -> str | None:
    if isinstance(origin.dataset, data.IterableDataset) or not isinstance(origin.dataset, Sized):
        return "its DataLoader reads a stream, whose samples cannot be picked"
    if origin.batch_size is None:
        return "its DataLoader makes batches in its own way (batch_sampler, or batch_size=None)"
    if not isinstance(origin.sampler, (*_WHOLE, data.SubsetRandomSampler, list, range)):
        return f"its DataLoader picks samples with a {type(origin.sampler).__name__}"
    return None


@contextmanager
def same_splits() -> Iterator[None]:
    """An unseeded split comes out the same in training and evaluation, even if one of them built a model first."""
    permute = torch.randperm

    def fixed(count: int, **options: Any) -> torch.Tensor:
        if options.get("generator") in (None, torch.default_generator) and options.get("device") in (None, "cpu"):
            options["generator"] = torch.Generator().manual_seed(torch.initial_seed())
        return permute(count, **options)

    with patch.object(torch, "randperm", fixed), patch.object(data.dataset, "randperm", fixed):
        yield
