"""The hooks into PyTorch, and all of its private names that the client half uses.

The hooks sit on the DataLoader's iterator rather than on the loader. So the app still gets PyTorch's own iterator, one
that it keeps from round to round is seen too, and each batch comes with the positions of its samples.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from ..notes import guarded, report_fault
from .imports import after_import
from .loops import Loop, Source
from .losses import read_loss, reads_scores

_GRAPH_NODES = 64

_loop: ContextVar[Loop | None] = ContextVar("tracekit_loop", default=None)
_drawn: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()
"""For each iterator, the indices of the batches that it has asked for and not yet delivered, by batch number."""


class _Installation:
    """The hooks are in place while at least one thread is in a recorded call."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                if sys.modules.get("torch") is None:
                    self._undo.enter_context(after_import("torch", self._install))
                else:
                    self._install()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _install(self) -> None:
        with self._lock, guarded("hook into PyTorch"):
            if self._users:
                torch, optimizers = sys.modules["torch"], sys.modules["torch.optim.optimizer"]
                iterator = torch.utils.data.dataloader._BaseDataLoaderIter
                self._undo.enter_context(_patched(iterator, "_next_index", _watch_indices))
                self._undo.enter_context(_patched(iterator, "__next__", _watch_batches))
                self._undo.enter_context(_patched(torch.autograd, "backward", _watch_backward))
                self._undo.enter_context(optimizers.register_optimizer_step_pre_hook(_before_step))
                self._undo.enter_context(optimizers.register_optimizer_step_post_hook(_after_step))


_installation = _Installation()


@contextmanager
def watching(loop: Loop) -> Iterator[None]:
    """Tell `loop` of the batches, losses and optimizer steps of this thread."""
    token = _loop.set(loop)
    try:
        with _installation:
            yield
    finally:
        _loop.reset(token)


@contextmanager
def _patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(wrap(original)))
    try:
        yield
    finally:
        setattr(owner, name, original)


def _tell(event: Callable[..., None], *arguments: Any) -> None:
    loop = _loop.get()
    if loop is not None and not loop.broken:
        try:
            event(loop, *arguments)
        except Exception as error:
            loop.broken = True  # Half an observation would give wrong values.
            report_fault("follow the training loop", error)


def _watch_indices(original: Any) -> Any:
    def next_index(iterator: Any) -> Any:
        indices = original(iterator)
        _tell(_on_indices, iterator, indices)
        return indices

    return next_index


def _watch_batches(original: Any) -> Any:
    def next_batch(iterator: Any) -> Any:
        try:
            batch = original(iterator)
        except StopIteration:
            _tell(Loop.on_end, id(iterator))
            raise
        _tell(_on_batch, iterator, batch)
        return batch

    return next_batch


def _watch_backward(original: Any) -> Any:
    def backward(tensors: Any, *arguments: Any, **keywords: Any) -> Any:
        _tell(_on_backward, tensors)
        return original(tensors, *arguments, **keywords)

    return backward


def _before_step(optimizer: Any, *_: Any) -> None:
    if not _compiling():
        _tell(Loop.before_step, optimizer)


def _after_step(optimizer: Any, *_: Any) -> None:
    if not _compiling():
        _tell(Loop.after_step, optimizer)


def _compiling() -> bool:
    """A hook that did its work while torch.compile traces the step would break the app's graph."""
    compiler: Any = getattr(sys.modules["torch"], "compiler", None)
    return hasattr(compiler, "is_compiling") and compiler.is_compiling()


def _on_indices(_: Loop, iterator: Any, indices: Any) -> None:
    # Workers ask ahead of what they deliver. A batch sampler may fill the same list again.
    number = getattr(iterator, "_send_idx", iterator._num_yielded)
    _drawn.setdefault(iterator, {})[number] = list(indices) if isinstance(indices, list) else indices


def _on_batch(loop: Loop, iterator: Any, batch: Any) -> None:
    torch = sys.modules["torch"]
    number = iterator._num_yielded - 1
    indices = _drawn[iterator].pop(number, None) if iterator in _drawn else None
    if number == 0 or not loop.knows(id(iterator)):
        stream = isinstance(iterator._dataset, torch.utils.data.IterableDataset)
        source = Source(iterator._dataset, iterator._index_sampler, iterator._auto_collation, stream)
        loop.on_start(id(iterator), source, from_start=number == 0)
    in_order = getattr(iterator, "_in_order", True)
    loop.on_batch(id(iterator), batch, indices if in_order else None, torch.is_grad_enabled())


def _on_backward(loop: Loop, tensors: Any) -> None:
    if loop.loss is not None:
        return
    roots = tensors if isinstance(tensors, list | tuple) else [tensors]
    pending = deque(getattr(root, "grad_fn", None) for root in roots)
    nodes: list[tuple[str, tuple[int, ...]]] = []
    while pending and len(nodes) < _GRAPH_NODES:
        if (node := pending.popleft()) is not None:
            nodes.append((node.name(), _input_shape(node) if reads_scores(node.name()) else ()))
            pending.extend(parent for parent, _ in node.next_functions)
    loop.loss = read_loss(nodes, loop.largest_batch)


def _input_shape(node: Any) -> tuple[int, ...]:
    """From the graph's metadata. Reading a saved tensor could make a checkpointed model run again."""
    parent, output = node.next_functions[0]
    outputs = getattr(parent, "_input_metadata", None)
    return tuple(outputs[output].shape) if outputs else ()
