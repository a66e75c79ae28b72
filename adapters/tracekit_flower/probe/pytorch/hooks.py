"""The hooks into PyTorch, and all of its private names that the client half uses.

The hooks sit on the DataLoader's iterator rather than on the loader. So the app still gets PyTorch's own iterator, one
that it keeps from round to round is seen too, and each batch comes with the positions of its samples.

Function calls are most of what a batch costs, so each hook does its own work and catches its own faults.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from ..notes import guarded, report_fault
from ..patches import Shared, patched
from .batches import positions_of
from .imports import after_import
from .loops import Loop, Pass, Source
from .losses import Node, read_loss, reads_scores

_GRAPH_NODES = 64

_loop: ContextVar[Loop | None] = ContextVar("tracekit_loop", default=None)


@contextmanager
def watching(loop: Loop) -> Iterator[None]:
    """Tell `loop` of the batches, losses and optimizer steps of this thread."""
    token = _loop.set(loop)
    try:
        with _LOOPS.held(), loop.until_loss:
            yield
    finally:
        _loop.reset(token)


def _give_up(loop: Loop, error: Exception) -> None:
    loop.broken = True  # Half an observation would give wrong values.
    _loop.set(None)
    report_fault("follow the training loop", error)


@contextmanager
def _watching_loops() -> Iterator[None]:
    wanted = True
    with ExitStack() as stack:

        def install() -> None:
            with guarded("hook into PyTorch"):
                if wanted:  # Another thread's import may outlast the call.
                    stack.enter_context(_watching_batches(sys.modules["torch"]))
                    stack.enter_context(_watching_steps(sys.modules["torch"]))

        if sys.modules.get("torch") is None:
            stack.enter_context(after_import("torch", install))
        else:
            install()
        try:
            yield
        finally:
            wanted = False


@contextmanager
def _watching_batches(torch: Any) -> Iterator[None]:
    kind, gradients = torch.utils.data.dataloader._BaseDataLoaderIter, torch.is_grad_enabled
    draw, deliver = kind._next_index, kind.__next__

    @wraps(draw)
    def next_index(iterator: Any) -> Any:
        indices = draw(iterator)
        if (loop := _loop.get()) is not None:
            try:
                # Workers ask ahead of what they deliver, so the positions wait on the iterator, by batch number.
                if (drawn := getattr(iterator, "_tracekit_drawn", None)) is None:
                    drawn = iterator._tracekit_drawn = {}
                # A batch sampler may fill the same list again.
                number = getattr(iterator, "_send_idx", iterator._num_yielded)
                drawn[number] = indices[:] if isinstance(indices, list) else positions_of(indices)
            except Exception as error:
                _give_up(loop, error)
        return indices

    @wraps(deliver)
    def next_batch(iterator: Any) -> Any:
        try:
            batch = deliver(iterator)
        except StopIteration:
            if (loop := _loop.get()) is not None:
                loop.on_end(id(iterator))
            raise
        if (loop := _loop.get()) is not None:
            try:
                number, drawn = iterator._num_yielded - 1, getattr(iterator, "_tracekit_drawn", None)
                indices = drawn.pop(number, None) if drawn else None
                if number == 0 or (current := loop.open.get(id(iterator))) is None:
                    current = _begin_pass(loop, iterator, from_start=number == 0)
                loop.on_batch(current, batch, indices if current.source.ordered else None, gradients())
            except Exception as error:
                _give_up(loop, error)
        return batch

    with patched(kind, "_next_index", next_index), patched(kind, "__next__", next_batch):
        yield


def _begin_pass(loop: Loop, iterator: Any, from_start: bool) -> Pass:
    if not loop.passes:
        loop.until_loss.enter_context(_LOSSES.held())
        if loop.wants_scores:
            loop.until_loss.enter_context(_SCORES.held())
    stream = isinstance(iterator._dataset, sys.modules["torch"].utils.data.IterableDataset)
    ordered = not stream and getattr(iterator, "_in_order", True)
    source = Source(iterator._dataset, iterator._index_sampler, iterator._auto_collation, stream, ordered)
    return loop.on_start(id(iterator), source, from_start)


def _compiling(torch: Any) -> Any:
    """A hook that did its work while torch.compile traces it would break the app's graph."""
    return getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)


@contextmanager
def _watching_steps(torch: Any) -> Iterator[None]:
    optimizers, compiling = sys.modules["torch.optim.optimizer"], _compiling(torch)

    def before(optimizer: Any, _arguments: Any, _keywords: Any) -> None:
        if not compiling() and (loop := _loop.get()) is not None:
            try:
                loop.before_step(optimizer)
            except Exception as error:
                _give_up(loop, error)

    def after(optimizer: Any, _arguments: Any, _keywords: Any) -> None:
        if not compiling() and (loop := _loop.get()) is not None:
            loop.after_step(id(optimizer))

    with optimizers.register_optimizer_step_pre_hook(before), optimizers.register_optimizer_step_post_hook(after):
        yield


def _watching_losses() -> AbstractContextManager[None]:
    autograd = sys.modules["torch"].autograd
    original = autograd.backward

    @wraps(original)
    def backward(tensors: Any, *arguments: Any, **keywords: Any) -> Any:
        if (loop := _loop.get()) is not None and loop.passes:
            _see_loss(loop, lambda: _nodes_near(tensors))
        return original(tensors, *arguments, **keywords)

    return patched(autograd, "backward", backward)


def _nodes_near(losses: Any) -> list[Node]:
    roots = losses if isinstance(losses, list | tuple) else [losses]
    pending = deque(getattr(root, "grad_fn", None) for root in roots)
    nodes: list[Node] = []
    while pending and len(nodes) < _GRAPH_NODES:
        if (node := pending.popleft()) is not None:
            nodes.append((node.name(), _input_shape(node) if reads_scores(node.name()) else ()))
            pending.extend(parent for parent, _ in node.next_functions)
    return nodes


def _input_shape(node: Any) -> tuple[int, ...]:
    """From the graph's metadata. Reading a saved tensor could make a checkpointed model run again."""
    parent, output = node.next_functions[0]
    outputs = getattr(parent, "_input_metadata", None)
    return tuple(outputs[output].shape) if outputs else ()


def _watching_scores() -> Any:
    """Evaluation builds no graph, so its loss is seen as it is called.

    Only modules can be: a patch on `F.cross_entropy` breaks torch.compile and TorchScript.
    """
    nn, compiling = sys.modules["torch.nn"], _compiling(sys.modules["torch"])

    def called(module: Any, inputs: Any, _output: Any) -> None:
        if compiling() or not isinstance(module, (nn.CrossEntropyLoss, nn.NLLLoss)) or len(inputs) != 2:
            return
        if (loop := _loop.get()) is not None and loop.wants_scores and loop.passes:
            _see_loss(loop, lambda: _nodes_of(*inputs))

    return nn.modules.module.register_module_forward_hook(called)


def _nodes_of(scores: Any, target: Any) -> list[Node]:
    """The node that a graph would have. Targets with the shape of the scores are probabilities."""
    return [("LogSoftmax" if target.shape == scores.shape else "NllLoss", tuple(scores.shape))]


def _see_loss(loop: Loop, nodes: Callable[[], list[Node]]) -> None:
    try:
        if loop.loss is None:
            loop.loss = read_loss(nodes(), loop.largest_batch)
            loop.until_loss.close()
    except Exception as error:
        _give_up(loop, error)


_LOOPS, _LOSSES, _SCORES = Shared(_watching_loops), Shared(_watching_losses), Shared(_watching_scores)
