"""Giving an app's DataLoaders one client's samples and batch size, for the length of one call."""

from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from tracekit.schema import Phase
from tracekit_torch.steering.datasets import Rows, narrow
from tracekit_torch.steering.marks import Mark
from tracekit_torch.steering.sites import Loaders, Origin

_WRITTEN_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE: a list's or an array's length cannot be patched.


class Steering:
    """Steers the loaders that `marks` describe, and leaves others, such as one of public data, alone.

    `samples(role)` is the whole data set of a role, and the client's indices in it.
    With no `batch_size`, the training loader keeps its own.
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
    ) -> None:
        self._loaders, self._marks, self._phase = loaders, marks, phase
        self._batch_size, self._samples, self._on_pass = batch_size, samples, on_pass
        self._parts: dict[Phase, Any] = {}
        self._trained: list[DataLoader] = []
        self._stands_for: list[tuple[Phase, Any]] = []
        self._lengths: dict[int, int] = {}
        self._kinds: set[type] = set()
        self._undo = ExitStack()
        self.resized: dict[int, int] = {}
        """For this phase's data: the client's number of samples, by the number that the app had loaded."""

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._undo, self._loaders.watched(self._steer, self._started):
            for loader in list(self._loaders.origins):
                self._steer(loader)
            yield

    def _started(self, loader: DataLoader) -> None:
        self._on_pass()
        if self._phase == "train" and torch.is_grad_enabled() and loader not in self._trained:
            self._trained.append(loader)
        self._steer(loader, running=True)

    def _steer(self, loader: DataLoader, running: bool = False) -> None:
        origin = self._loaders.origins[loader]
        if origin.batch_size is None:
            return
        trains = loader in self._trained if running else self._phase == "train"
        role = self._role(origin, trains)
        size = self._batch_size or origin.batch_size
        if role is None:
            if "train" not in self._marks and trains and (running or origin.shuffled):
                _refit(loader, size)
            return
        dataset = self._part(role, origin)
        shuffled = origin.shuffled and len(dataset) > 0
        sampler = data.RandomSampler(dataset) if shuffled else data.SequentialSampler(dataset)
        if loader.dataset is not dataset:
            # A generator or workers that the app keeps would carry one client's state over to the next.
            vars(loader).update(dataset=dataset, sampler=sampler, generator=None, _iterator=None)
        _refit(loader, size if role == "train" else origin.batch_size)

    def _role(self, origin: Origin, trains: bool) -> Phase | None:
        marks = self._marks
        if not isinstance(origin.dataset, Sized) or isinstance(origin.dataset, data.IterableDataset):
            return None
        roles = [role for role, mark in marks.items() if mark.site == origin.site]
        if not roles:  # Another loader over the same data, as for fine-tuning or for the training accuracy.
            roles = [role for role, dataset in self._stands_for if dataset is origin.dataset][:1]
        if not roles:
            with self._true_lengths():
                roles = [role for role, mark in marks.items() if mark.size == len(origin.dataset)]
        if len(roles) == 2:
            if marks["train"].shuffled != marks["evaluate"].shuffled:
                return "train" if origin.shuffled == marks["train"].shuffled else "evaluate"
            return "train" if trains else "evaluate"
        if roles:
            return roles[0]
        functions = {mark.site[:2] for mark in marks.values() if mark.site}
        validates = origin.site is not None and origin.site[:2] in functions and not origin.shuffled
        return "evaluate" if validates and "evaluate" in marks else None

    def _part(self, role: Phase, origin: Origin) -> Any:
        with self._true_lengths():
            loaded, whole = len(origin.sampler), len(origin.dataset)
            if role not in self._parts:
                self._parts[role] = narrow(*self._samples(role), like=origin.dataset)
                self._stands_for.append((role, self._parts[role]))
        part = self._parts[role]
        if all(origin.dataset is not other for other in self._parts.values()):
            self._stands_for.append((role, origin.dataset))
            if role == self._phase:
                self.resized[loaded] = len(part)
            if loaded == whole:
                self._pretend(origin.dataset, len(part))
        return part

    def _pretend(self, dataset: Any, length: int) -> None:
        """Apps divide by `len(train_set)` as often as by `len(loader.dataset)`, so both must be the client's."""
        kind, lengths = type(dataset), self._lengths
        if not kind.__flags__ & _WRITTEN_IN_PYTHON:
            return
        if kind not in self._kinds:
            measure = kind.__len__
            pretending = patch.object(kind, "__len__", lambda it: lengths[id(it)] if id(it) in lengths else measure(it))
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


def _refit(loader: DataLoader, batch_size: int) -> None:
    """DataLoader refuses assignments to these attributes, because they must change together."""
    batches = data.BatchSampler(loader.sampler, batch_size, loader.drop_last)
    if loader.batch_size != batch_size:
        vars(loader)["_iterator"] = None
    if loader._iterator is None:
        vars(loader).update(batch_size=batch_size, batch_sampler=batches)
