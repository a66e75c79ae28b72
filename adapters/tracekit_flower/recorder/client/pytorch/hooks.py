"""The hooks into PyTorch, and with `losses` all of its private names that the client half uses.

The hooks sit on the DataLoader's iterator rather than on the loader. So the app still gets PyTorch's own iterator, one
that it keeps from round to round is seen too, and each batch comes with the positions of its samples.

Function calls are most of what a batch costs, so each hook does its own work and catches its own faults.
"""

import math
import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from types import FrameType
from typing import Any

from tracekit.patches import Shared, patched
from tracekit_flower.recorder.client.notes import guarded, report_fault
from tracekit_flower.recorder.client.pytorch.batches import positions_of
from tracekit_flower.recorder.client.pytorch.imports import after_import
from tracekit_flower.recorder.client.pytorch.loops import Loop, Pass, Source
from tracekit_flower.recorder.client.pytorch.losses import targets_in_graph

_CLASS_LOSSES = ("cross_entropy_loss", "nll_loss_nd", "multi_margin_loss")
_BINARY_LOSSES = ("binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss")
_DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_COMPARISONS = ("__eq__", "__ne__", "eq", "ne", "gather")

_loop: ContextVar[Loop | None] = ContextVar("tracekit_loop", default=None)


@contextmanager
def watching(loop: Loop) -> Iterator[None]:
    """Tell `loop` of the batches, losses and optimizer steps of this thread."""
    token = _loop.set(loop)
    try:
        with _LOOPS.held(), loop.loss_hooks, loop.graph_hooks:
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
        if (loop := _loop.get()) is not None and getattr(iterator, "_tracekit_redundant", None) is not loop.token:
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
                number = iterator._num_yielded - 1
                if number == 0 or (current := loop.open.get(id(iterator))) is None:
                    current = _begin_pass(loop, iterator, from_start=number == 0)
                drawn = None if current.redundant else getattr(iterator, "_tracekit_drawn", None)
                indices = drawn.pop(number, None) if drawn else None
                loop.on_batch(current, batch, indices if current.source.ordered else None, gradients())
            except Exception as error:
                _give_up(loop, error)
        return batch

    with patched(kind, "_next_index", next_index), patched(kind, "__next__", next_batch):
        yield


def _begin_pass(loop: Loop, iterator: Any, from_start: bool) -> Pass:
    stream = isinstance(iterator._dataset, sys.modules["torch"].utils.data.IterableDataset)
    ordered = not stream and getattr(iterator, "_in_order", True)
    source = Source(iterator._dataset, iterator._index_sampler, iterator._auto_collation, stream, ordered)
    begun = loop.on_start(id(iterator), source, from_start)
    if begun.redundant:
        iterator._tracekit_redundant, iterator._tracekit_drawn = loop.token, {}
    if begun.redundant and all(one.ended or one.source.dataset is source.dataset for one in loop.listening.values()):
        loop.loss_hooks.close()
        loop.graph_hooks.close()
        loop.hooked = False
    elif not loop.hooked:
        loop.loss_hooks.enter_context(_LOSSES.held())
        loop.graph_hooks.enter_context(_GRAPHS.held())
        if loop.phase != "train":
            loop.loss_hooks.enter_context(_EVALUATIONS.held())
        loop.hooked = True
    return begun


def _compiling(torch: Any) -> Any:
    """A hook that did its work while torch.compile traces it would break the app's graph."""
    return getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)


@contextmanager
def _watching_steps(torch: Any) -> Iterator[None]:
    optimizers, compiling = sys.modules["torch.optim.optimizer"], _compiling(torch)

    def after(optimizer: Any, _arguments: Any, _keywords: Any) -> None:
        if not compiling() and (loop := _loop.get()) is not None:
            try:
                stepper = loop.stepper_of(optimizer)
                if not (stepper.inherits and _is_inner_step(sys._getframe(1))):
                    loop.on_step(stepper)
            except Exception as error:
                _give_up(loop, error)

    scale_and_step = torch.amp.GradScaler.step

    @wraps(scale_and_step)
    def scaled_step(scaler: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        loop = None if compiling() else _loop.get()
        steps = loop.steps if loop else 0
        result = scale_and_step(scaler, optimizer, *arguments, **keywords)
        if loop is not None and loop.steps == steps:
            try:
                loop.on_skipped_step(optimizer)
            except Exception as error:
                _give_up(loop, error)
        return result

    with (
        optimizers.register_optimizer_step_post_hook(after),
        patched(torch.amp.GradScaler, "step", scaled_step),
    ):
        yield


def _is_inner_step(step: FrameType) -> bool:
    """A subclass that calls `super().step()` fires the hooks twice, both times from PyTorch's wrapper of a step."""
    outer = (frame for frame, _ in traceback.walk_stack(step.f_back) if frame.f_code is step.f_code)
    return any(frame.f_locals["self"] is step.f_locals["self"] for frame in outer)


@contextmanager
def _watching_losses(names: tuple[str, ...] = _CLASS_LOSSES + _BINARY_LOSSES) -> Iterator[None]:
    """Hook the operators under `torch.nn.functional`'s losses, which modules and imported names all end in."""
    torch = sys.modules["torch"]
    with ExitStack() as stack:
        for name in names:
            owner = torch._C._nn if hasattr(torch._C._nn, name) else torch
            hook = _loss_hook(torch, name, getattr(owner, name))
            stack.enter_context(patched(owner, name, hook))
        # Otherwise torch.compile would compile a loss that it leaves to plain PyTorch, and so change its rounding.
        if frames := sys.modules.get("torch._dynamo.eval_frame"):
            frames.skip_code(hook.__code__)
        yield


@cache  # TorchScript knows an operator by its id, so a hook must live on.
def _loss_hook(torch: Any, name: str, operator: Any) -> Any:
    compiling, binary, distance = _compiling(torch), name in _BINARY_LOSSES, name in _DISTANCES
    real = torch.Tensor.__torch_dispatch__

    def see(scores: Any, target: Any) -> None:
        if compiling() or (loop := _loop.get()) is None or not loop.listening:
            return
        try:
            # Compilers call a loss on stand-ins for tensors.
            if getattr(type(target), "__torch_dispatch__", None) is not real:
                return
            if not scores.requires_grad and loop.phase == "train":
                return
            shape = scores.shape
            if distance:
                loop.on_other_target(target, 0)
            elif (binary or len(shape) < 3) and loop.on_target(target, 2 if binary else shape[-1]):
                if loop.graphs_left:
                    loop.graphs_left = 0
                    _stop_at_last_graph(loop)
            elif loop.phase != "train" and target.ndim == 1 and (binary or len(shape) < 3) and _all_ended(loop):
                loop.on_compared(name, target)  # The loss of a whole pass at once.
            elif binary:
                loop.on_other_target(target, 0)
            elif not target.is_floating_point():
                loop.on_dense_target()
        except RuntimeError:
            pass  # A tensor inside `vmap` has no values to read.
        except Exception as error:
            _give_up(loop, error)

    def hook(*arguments: Any, **keywords: Any) -> Any:
        loss = operator(*arguments, **keywords)
        if len(arguments) > 1:
            see(arguments[0], arguments[1])
        return loss

    torch.jit._builtins._register_builtin(hook, f"aten::{name}")
    return wraps(operator)(hook)


def _all_ended(loop: Loop) -> bool:
    return all(one.ended for one in loop.listening.values())


def _stop_at_last_graph(loop: Loop) -> None:
    if not loop.graphs_left and not loop.rival_graphs_left:
        loop.graph_hooks.close()


@contextmanager
def _watching_evaluations() -> Iterator[None]:
    """An evaluation has no graph and may have no loss, but it compares its predictions with the labels."""
    torch = sys.modules["torch"]
    with _watching_losses(_DISTANCES), ExitStack() as stack:
        for owner, name in [*((torch.Tensor, name) for name in _COMPARISONS), (torch, "eq")]:
            hook = _comparison_hook(torch, getattr(owner, name))
            stack.enter_context(patched(owner, name, hook))
        torch.jit._builtins._register_builtin(hook, "aten::eq")
        if frames := sys.modules.get("torch._dynamo.eval_frame"):
            frames.skip_code(hook.__code__)
        yield


@cache
def _comparison_hook(torch: Any, operator: Any) -> Any:
    compiling, tensor = _compiling(torch), torch.Tensor

    @wraps(operator)
    def hook(*arguments: Any, **keywords: Any) -> Any:
        result = operator(*arguments, **keywords)
        if compiling() or len(arguments) < 2 or type(arguments[0]) is not tensor or type(arguments[-1]) is not tensor:
            return result
        if (loop := _loop.get()) is not None and loop.phase != "train":
            try:
                # A column that is compared with all its own values, or with one, only picks samples.
                if result.numel() == max(arguments[0].numel(), arguments[-1].numel()) or len(arguments) > 2:
                    caller = sys._getframe(1)
                    for side in (0, -1) if arguments[0].ndim == arguments[-1].ndim else ():
                        loop.on_compared((caller.f_code, caller.f_lasti, side), arguments[side])
            except RuntimeError:
                pass  # A tensor inside `vmap` has no values to read.
            except Exception as error:
                _give_up(loop, error)
        return result

    return hook


def _watching_graphs() -> AbstractContextManager[None]:
    """A hand-made loss calls none of those operators, but its graph shows what it is."""
    torch = sys.modules["torch"]
    original, compiling = torch.autograd.backward, _compiling(torch)

    @wraps(original)
    def backward(tensors: Any, *arguments: Any, **keywords: Any) -> Any:
        if not compiling() and (loop := _loop.get()) is not None and loop.listening:
            try:
                with suppress(RuntimeError):  # A graph that has been freed is for PyTorch to complain of.
                    _search_graph(loop, tensors)
            except Exception as error:
                _give_up(loop, error)
        return original(tensors, *arguments, **keywords)

    return patched(torch.autograd, "backward", backward)


def _search_graph(loop: Loop, losses: Any) -> None:
    if loop.graphs_left:
        loop.graphs_left -= 1
        for target, width in targets_in_graph(losses):
            if loop.on_target(target, width):
                loop.graphs_left = math.inf
    if loop.rival_graphs_left:
        loop.rival_graphs_left -= 1
        for target, width in targets_in_graph(losses, others=True):
            loop.on_other_target(target, width)
    _stop_at_last_graph(loop)


_LOOPS, _LOSSES, _GRAPHS = Shared(_watching_loops), Shared(_watching_losses), Shared(_watching_graphs)
_EVALUATIONS = Shared(_watching_evaluations)
