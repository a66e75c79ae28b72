"""An app's DataLoaders: noting where it makes them, finding those it trains and evaluates on, and steering those."""

import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from tracekit.patches import patched
from tracekit.schema import Phase
from tracekit_torch.steering.datasets import LoaderData, Rows, narrow
from tracekit_torch.steering.loops import running_loops
from tracekit_torch.steering.marks import Mark, RunningLoops, Site

_WHOLE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
_WRITTEN_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE: a list's or an array's length cannot be patched.


class _Original(NamedTuple):
    """A loader as the app made it."""

    site: Site | None
    dataset: Any
    sampler: Any
    batch_size: int | None
    shuffled: bool

    @property
    def streams(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset) or not isinstance(self.dataset, Sized)


class Loaders:
    """The live DataLoaders of the code in `folder`. Apps keep them between messages, so this outlives one."""

    def __init__(self, folder: Path) -> None:
        self.prefix = f"{folder}{os.sep}"
        self.originals: WeakKeyDictionary[DataLoader, _Original] = WeakKeyDictionary()

    @contextmanager
    def watched(
        self,
        made: Callable[[DataLoader], object] = lambda loader: None,
        started: Callable[[DataLoader], object] = lambda loader: None,
    ) -> Iterator[None]:
        """Call `made` with each new loader, and `started` before each pass over one."""
        initialize, iterate = DataLoader.__init__, DataLoader.__iter__

        @wraps(initialize)  # Lightning reads the signature.
        def noted_initialize(loader: DataLoader, *args: Any, **kwargs: Any) -> None:
            initialize(loader, *args, **kwargs)
            if _is_of_keras(loader):
                return
            self._note(loader, self._calling_site())
            made(loader)

        def noted_iterate(loader: DataLoader) -> Any:
            if _is_of_keras(loader):
                return iterate(loader)
            if loader not in self.originals:  # A copy, or one read from a file.
                self._note(loader, None)
            started(loader)
            return iterate(loader)

        with patched(DataLoader, "__init__", noted_initialize), patched(DataLoader, "__iter__", noted_iterate):
            yield

    def _note(self, loader: DataLoader, site: Site | None) -> None:
        sampler = loader.sampler
        own_batches = loader.batch_size is None and loader.batch_sampler is not None
        ordered = isinstance(sampler, data.SequentialSampler | list | range) or getattr(sampler, "shuffle", 1) is False
        self.originals[loader] = _Original(site, loader.dataset, sampler, loader.batch_size, own_batches or not ordered)

    def _calling_site(self) -> Site | None:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            if code.co_filename.startswith(self.prefix):
                return Site(code.co_filename.removeprefix(self.prefix), code.co_qualname, frame.f_lasti)
        return None


def _is_of_keras(loader: DataLoader) -> bool:
    """Keras reads the app's arrays through loaders of its own, which are not the app's."""
    return type(loader.dataset).__module__.startswith("keras.")


class LoaderFinder:
    """Watches one call of an app, and calls `stop` when the loader of that phase begins its first pass.

    `training` is the training loader, if that is known already.
    """

    def __init__(self, loaders: Loaders, phase: Phase, stop: Callable[[], None], training: Mark | None) -> None:
        self._loaders, self._phase, self._stop, self._training = loaders, phase, stop, training
        self._made: list[DataLoader] = []
        self._found: dict[Phase, DataLoader] = {}
        self._loops = RunningLoops()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._loaders.watched(self._made.append, self._started), same_splits():
            yield

    def sources(self) -> dict[Phase, LoaderData | str]:
        """What was found or, as text, why it cannot be steered."""
        return {role: self._data(loader) for role, loader in self._found.items()}

    def _started(self, loader: DataLoader) -> None:
        originals = self._loaders.originals
        others = [other for other in self._made if other is not loader]
        if self._phase == "train" and not torch.is_grad_enabled():
            return
        self._found[self._phase] = loader
        if self._phase == "train":
            self._loops = running_loops(self._loaders.prefix)
        elif others and self._is_training(loader):
            return  # The training accuracy, or fine-tuning, may come before the evaluation.
        # Training data is shuffled and evaluation data is not, unless the app makes no such difference.
        expected = self._phase == "train"
        if originals[loader].shuffled != expected and any(originals[other].shuffled == expected for other in others):
            return
        ordered = [other for other in others if not originals[other].shuffled]
        if self._phase == "train" and ordered:
            self._found["evaluate"] = ordered[0]
        self._stop()

    def _is_training(self, loader: DataLoader) -> bool:
        found = self._data(loader)
        if isinstance(found, str) or self._training is None:
            return False
        return found.mark._replace(loops=self._training.loops) == self._training

    def _data(self, loader: DataLoader) -> LoaderData | str:
        originals = self._loaders.originals
        if loader.batch_size is None:  # Opacus builds its own loader over the data set of the app's.
            loader = next((made for made in self._made if made.dataset is loader.dataset), loader)
        original = originals[loader]
        if problem := _problem(original):
            return problem
        dataset = original.dataset
        if not isinstance(original.sampler, _WHOLE):
            dataset = data.Subset(dataset, [int(row) for row in getattr(original.sampler, "indices", original.sampler)])
        mark = Mark(original.site, original.shuffled, len(original.dataset), self._loops)
        return LoaderData(dataset, loader.collate_fn, mark, original.batch_size, loader.drop_last)


def _problem(original: _Original) -> str | None:
    """Why a loader cannot be steered, if it cannot."""
    if original.streams:
        return "its DataLoader reads a stream, whose samples cannot be picked"
    if original.batch_size is None:
        return "its DataLoader makes batches in its own way (batch_sampler, or batch_size=None)"
    if not isinstance(original.sampler, (*_WHOLE, data.SubsetRandomSampler, list, range)):
        return f"its DataLoader picks samples with a {type(original.sampler).__name__}"
    return None


@contextmanager
def same_splits() -> Iterator[None]:
    """Make an unseeded split the same in training and evaluation, even if one of them built a model first."""
    permute = torch.randperm

    def fixed(count: int, **options: Any) -> torch.Tensor:
        if options.get("generator") in (None, torch.default_generator) and options.get("device") in (None, "cpu"):
            options["generator"] = torch.Generator().manual_seed(torch.initial_seed())
        return permute(count, **options)

    with patched(torch, "randperm", fixed), patched(data.dataset, "randperm", fixed):
        yield


class _ClientSamples(NamedTuple):
    """A client's samples for one role, with the transform of the app's data set `like`."""

    role: Phase
    like: Any
    samples: Any


class Steering:
    """Steers the loaders that `marks` describe, and leaves others, such as one of public data, alone.

    `samples(role)` is the whole data set of a role, and the client's indices in it.
    With no `batch_size`, the training loader keeps its own.
    With `batches`, it gets the size beside `batch_size` that makes that many, since Opacus goes by their number.
    `on_pass` is called before each pass over any loader.
    """

    def __init__(
        self,
        loaders: Loaders,
        marks: Mapping[Phase, Mark],
        phase: Phase,
        batch_size: int | None,
        samples: Callable[[Phase], tuple[Any, Rows]],
        on_pass: Callable[[], None],
        batches: int | None = None,
    ) -> None:
        self._batches = batches
        self._loaders, self._marks, self._phase = loaders, marks, phase
        self._batch_size, self._samples, self._on_pass = batch_size, samples, on_pass
        self._parts: list[_ClientSamples] = []
        self._trained: list[DataLoader] = []
        self._unsteered: list[_Original] = []
        self._stands_for: list[tuple[Phase, Any]] = []
        self._lengths: dict[int, int] = {}
        self._kinds: set[type] = set()
        self._undo = ExitStack()
        self.resized: dict[int, int] = {}
        """For this phase's data: the client's number of samples, by the number that the app had loaded."""

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._undo, self._loaders.watched(self._steer, self._started):
            for loader in list(self._loaders.originals):
                self._steer(loader)
            yield

    def is_training(self, mark: Mark | None, loader: DataLoader) -> bool:
        """Whether `loader` gives the client's training samples. If those are not steered, `mark` tells."""
        if "train" in self._marks:
            return any(part.role == "train" and part.samples is loader.dataset for part in self._parts)
        same_data = (each for each in self._unsteered if each.dataset is loader.dataset)
        return mark is not None and any((each.site, each.shuffled) == (mark.site, mark.shuffled) for each in same_data)

    def _started(self, loader: DataLoader) -> None:
        self._on_pass()
        if self._phase == "train" and torch.is_grad_enabled() and loader not in self._trained:
            self._trained.append(loader)
        self._steer(loader, running=True)

    def _steer(self, loader: DataLoader, running: bool = False) -> None:
        original = self._loaders.originals[loader]
        if original.batch_size is None:
            return
        trains = loader in self._trained if running else self._phase == "train"
        role = self._role(original, trains)
        size = self._batch_size or original.batch_size
        if role is None:
            if not running:
                self._unsteered.append(original)
            if "train" not in self._marks and trains and (running or original.shuffled):
                _give_batch_size(loader, size)
            return
        dataset = self._part(role, original, running)
        if loader.dataset is not dataset:
            _give_samples(loader, dataset, original.shuffled)
        if role == "train" and self._batches:
            size = _size_for(self._batches, size, len(dataset), loader.drop_last)
        _give_batch_size(loader, size if role == "train" else original.batch_size)

    def _role(self, original: _Original, trains: bool) -> Phase | None:
        """Which of the client's data a loader is to give: known by its site, or else by its data set or size."""
        marks = self._marks
        if original.streams:
            return None
        roles = [role for role, mark in marks.items() if mark.site == original.site]
        if not roles:  # Another loader over the same data, as for fine-tuning or for the training accuracy.
            roles = [role for role, dataset in self._stands_for if dataset is original.dataset][:1]
        if not roles:
            with self._true_lengths():
                roles = [role for role, mark in marks.items() if mark.size == len(original.dataset)]
        if len(roles) == 2:
            if marks["train"].shuffled != marks["evaluate"].shuffled:
                return "train" if original.shuffled == marks["train"].shuffled else "evaluate"
            return "train" if trains else "evaluate"
        if roles:
            return roles[0]
        functions = {mark.site[:2] for mark in marks.values() if mark.site}
        validates = original.site is not None and original.site[:2] in functions and not original.shuffled
        return "evaluate" if validates and "evaluate" in marks else None

    def _part(self, role: Phase, original: _Original, running: bool) -> Any:
        """The client's samples for a role, which from now on stand for the loader's own data set.

        An app may make every site's loaders, each with its own transform. So one that runs gets samples of its own.
        """
        parts = [part for part in self._parts if part.role == role]
        if running:
            parts = [part for part in parts if original.dataset is part.like or original.dataset is part.samples]
        with self._true_lengths():
            loaded, whole = len(original.sampler), len(original.dataset)
            part = parts[0].samples if parts else narrow(*self._samples(role), like=original.dataset)
        if not parts:
            self._parts.append(_ClientSamples(role, original.dataset, part))
            self._stands_for.append((role, part))
        if all(original.dataset is not other.samples for other in self._parts):
            self._stands_for.append((role, original.dataset))
            if role == self._phase:
                self.resized[loaded] = len(part)
            if loaded == whole:
                self._pretend(original.dataset, len(part))
        return part

    def _pretend(self, dataset: Any, length: int) -> None:
        """Give a data set the client's length: apps divide by `len(train_set)` as often as by the loader's."""
        kind, lengths = type(dataset), self._lengths
        if not kind.__flags__ & _WRITTEN_IN_PYTHON:
            return
        if kind not in self._kinds:
            measure = kind.__len__
            pretending = patched(kind, "__len__", lambda it: lengths[id(it)] if id(it) in lengths else measure(it))
            self._undo.enter_context(pretending)
            self._kinds.add(kind)
        lengths[id(dataset)] = length

    @contextmanager
    def _true_lengths(self) -> Iterator[None]:
        pretended = dict(self._lengths)
        self._lengths.clear()
        try:
            yield
        finally:
            self._lengths.update(pretended)


def _size_for(batches: int, mean_size: int, volume: int, drop_last: bool) -> int:
    """The batch size that cuts `volume` into `batches`, whose rounded mean size is known."""
    whole = math.floor if drop_last else math.ceil
    sizes = (mean_size, mean_size + 1, max(mean_size - 1, 1))
    return next((size for size in sizes if whole(volume / size) == batches), mean_size)


def _give_samples(loader: DataLoader, dataset: Any, shuffled: bool) -> None:
    """Make a loader read `dataset`. This and the batch size bypass DataLoader's refusal to be changed."""
    sampler = data.RandomSampler(dataset) if shuffled and len(dataset) else data.SequentialSampler(dataset)
    # A generator or workers that the app keeps would carry one client's state over to the next.
    vars(loader).update(dataset=dataset, sampler=sampler, generator=None, _iterator=None)


def _give_batch_size(loader: DataLoader, batch_size: int) -> None:
    """Make a loader batch what its sampler gives. Persistent workers are kept only if nothing changes."""
    if loader.batch_size != batch_size or loader._iterator is None:
        batches = data.BatchSampler(loader.sampler, batch_size, loader.drop_last)
        vars(loader).update(batch_size=batch_size, batch_sampler=batches, _iterator=None)
