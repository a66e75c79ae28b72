"""The hooks into PyTorch, and the search of an autograd graph. No other module uses PyTorch's private names.

The hooks sit on the DataLoader's iterator rather than on the loader. So the app still gets PyTorch's own iterator, one
that it keeps from round to round is seen too, and each batch comes with the positions of its samples.

Function calls are most of what a batch costs, so each hook does its own work and catches its own faults.
"""

import math
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from types import FrameType
from typing import Any

from tracekit.patches import Shared, after_import, patched
from tracekit_flower.recorder.client.log import guarded, report_fault
from tracekit_flower.recorder.client.pytorch.batches import positions_of
from tracekit_flower.recorder.client.pytorch.loop import BatchSource, Loop, Pass, Target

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
    """Hook batches and steps, as soon as the app has imported torch."""
    wanted = True
    with ExitStack() as stack:

        def install() -> None:
            with guarded("hook into PyTorch"):
                if wanted:  # Another thread's import may outlast the call.
                    stack.enter_context(_watching_batches(sys.modules["torch"]))
                    stack.enter_context(_watching_steps(sys.modules["torch"]))

        if sys.modules.get("torch") is None:
            stack.enter_context(after_import("torch", install, partial(report_fault, "wait for torch")))
        else:
            install()
        try:
            yield
        finally:
            wanted = False


@contextmanager
def _watching_batches(torch: Any) -> Iterator[None]:
    kind = torch.utils.data.dataloader._BaseDataLoaderIter
    gradients = torch.is_grad_enabled
    draw, deliver = kind._next_index, kind.__next__

    @wraps(draw)
    def next_index(iterator: Any) -> Any:
        indices = draw(iterator)
        loop = _loop.get()
        if loop is not None and getattr(iterator, "_tracekit_redundant", None) is not loop.token:
            try:
                # Workers ask ahead of what they deliver, so the positions wait on the iterator, by batch number.
                drawn = getattr(iterator, "_tracekit_drawn", None)
                if drawn is None:
                    drawn = iterator._tracekit_drawn = {}
                number = getattr(iterator, "_send_idx", iterator._num_yielded)
                # A batch sampler may fill the same list again.
                drawn[number] = indices[:] if isinstance(indices, list) else positions_of(indices)
            except Exception as error:
                _give_up(loop, error)
        return indices

    @wraps(deliver)
    def next_batch(iterator: Any) -> Any:
        try:
            batch = deliver(iterator)
        except StopIteration:
            if loop := _loop.get():
                loop.on_end(id(iterator))
            raise
        if loop := _loop.get():
            try:
                number = iterator._num_yielded - 1
                current = loop.open.get(id(iterator))
                if current is None or number == 0:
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
    """Tell `loop` of a pass, and keep the hooks on losses in only while a pass can show something new."""
    stream = isinstance(iterator._dataset, sys.modules["torch"].utils.data.IterableDataset)
    ordered = not stream and getattr(iterator, "_in_order", True)
    source = BatchSource(iterator._dataset, iterator._index_sampler, iterator._auto_collation, stream, ordered)
    begun = loop.on_start(id(iterator), source, from_start)
    if begun.redundant:
        iterator._tracekit_redundant = loop.token
        iterator._tracekit_drawn = {}
    if begun.redundant and all(one.ended or one.source.dataset is source.dataset for one in loop.recent.values()):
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
    """A function that says whether torch.compile is tracing. A hook that worked then would break the app's graph."""
    return getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)


@contextmanager
def _watching_steps(torch: Any) -> Iterator[None]:
    compiling = _compiling(torch)

    def after(optimizer: Any, _arguments: Any, _keywords: Any) -> None:
        loop = None if compiling() else _loop.get()
        if loop is not None:
            try:
                seen = loop.seen(optimizer)
                if not (seen.inherits and _is_inner_step(sys._getframe(1))):
                    loop.on_step(seen)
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
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after),
        patched(torch.amp.GradScaler, "step", scaled_step),
    ):
        yield


def _is_inner_step(step: FrameType) -> bool:
    """Whether this is a subclass's `super().step()`. PyTorch's wrapper of a step fires the hook for both."""
    outer = (frame for frame, _ in traceback.walk_stack(step.f_back) if frame.f_code is step.f_code)
    return any(frame.f_locals["self"] is step.f_locals["self"] for frame in outer)


@contextmanager
def _watching_operators(make_hook: Callable[[Any, str, Any], Any], places: list[tuple[Any, str]]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name in places:
            hook = make_hook(sys.modules["torch"], name, getattr(owner, name))
            stack.enter_context(patched(owner, name, hook))
        # Otherwise torch.compile would compile a loss that it leaves to plain PyTorch, and so change its rounding.
        if dynamo := sys.modules.get("torch._dynamo.eval_frame"):
            dynamo.skip_code(hook.__code__)
        yield


def _watching_losses(names: tuple[str, ...] = _CLASS_LOSSES + _BINARY_LOSSES) -> AbstractContextManager[None]:
    """Hook the operators under `torch.nn.functional`'s losses, which modules and imported names all end in."""
    torch = sys.modules["torch"]
    places = [(torch._C._nn if hasattr(torch._C._nn, name) else torch, name) for name in names]
    return _watching_operators(_loss_hook, places)


@cache  # TorchScript knows an operator by its id, so a hook must live on.
def _loss_hook(torch: Any, name: str, operator: Any) -> Any:
    compiling = _compiling(torch)
    binary = name in _BINARY_LOSSES
    distance = name in _DISTANCES
    real = torch.Tensor.__torch_dispatch__

    def see(scores: Any, target: Any) -> None:
        loop = None if compiling() else _loop.get()
        if loop is None or not loop.recent:
            return
        try:
            # Compilers call a loss on stand-ins for tensors.
            if getattr(type(target), "__torch_dispatch__", None) is not real:
                return
            if not scores.requires_grad and loop.phase == "train":
                return
            shape = scores.shape
            by_sample = binary or len(shape) < 3
            if distance:
                loop.on_other_target(target, 0)
            elif by_sample and loop.on_target(target, 2 if binary else shape[-1]):
                if loop.graphs_left:  # With one of PyTorch's losses there is no need to look for a hand-made one.
                    loop.graphs_left = 0
                    _stop_at_last_graph(loop)
            elif loop.phase != "train" and target.ndim == 1 and by_sample and _all_ended(loop):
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
    return all(one.ended for one in loop.recent.values())


def _stop_at_last_graph(loop: Loop) -> None:
    if not loop.graphs_left and not loop.other_graphs_left:
        loop.graph_hooks.close()


@contextmanager
def _watching_evaluations() -> Iterator[None]:
    """Hook distances and comparisons. An evaluation has no graph and may have no loss, but it checks predictions."""
    torch = sys.modules["torch"]
    places = [*((torch.Tensor, name) for name in _COMPARISONS), (torch, "eq")]
    with _watching_losses(_DISTANCES), _watching_operators(_comparison_hook, places):
        yield


@cache
def _comparison_hook(torch: Any, name: str, operator: Any) -> Any:
    compiling, tensor = _compiling(torch), torch.Tensor

    @wraps(operator)
    def hook(*arguments: Any, **keywords: Any) -> Any:
        result = operator(*arguments, **keywords)
        if compiling() or len(arguments) < 2 or type(arguments[0]) is not tensor or type(arguments[-1]) is not tensor:
            return result
        loop = _loop.get()
        if loop is not None and loop.phase != "train":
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

    if operator is torch.eq:
        torch.jit._builtins._register_builtin(hook, f"aten::{name}")
    return hook


def _watching_graphs() -> AbstractContextManager[None]:
    """Hook `backward`. A hand-made loss calls none of those operators, but its graph shows what it is."""
    torch = sys.modules["torch"]
    original, compiling = torch.autograd.backward, _compiling(torch)

    @wraps(original)
    def backward(tensors: Any, *arguments: Any, **keywords: Any) -> Any:
        loop = None if compiling() else _loop.get()
        if loop is not None and loop.recent:
            try:
                _search_graph(loop, tensors)
            except RuntimeError:
                pass  # A graph that has been freed is for PyTorch to complain of.
            except Exception as error:
                _give_up(loop, error)
        return original(tensors, *arguments, **keywords)

    return patched(torch.autograd, "backward", backward)


def _search_graph(loop: Loop, losses: Any) -> None:
    if loop.graphs_left:
        loop.graphs_left -= 1
        for target, width in _targets_in_graph(losses):
            if loop.on_target(target, width):
                loop.graphs_left = math.inf
    if loop.other_graphs_left:
        loop.other_graphs_left -= 1
        for target, width in _targets_in_graph(losses, others=True):
            loop.on_other_target(target, width)
    _stop_at_last_graph(loop)


_LOOPS = Shared(_watching_loops)
_LOSSES = Shared(_watching_losses)
_GRAPHS = Shared(_watching_graphs)
_EVALUATIONS = Shared(_watching_evaluations)


# The targets of a hand-made loss, found by the names of the nodes in its graph.

_GRAPH_NODES = 64
_CLASSES = re.compile("NllLoss|MultiMarginLoss")
_TWO_CLASSES = re.compile("BinaryCrossEntropy|SoftMarginLoss")
_PROBABILITY = re.compile("(Log)?(Softmax|Sigmoid)")
_ELEMENTWISE = re.compile(r"(Log|Log1P|Neg|Rsub|Add|Pow|Clamp(Min)?|View|Squeeze|Unsqueeze|Select|ToCopy)Backward")
_NORMALIZER = re.compile("Logsumexp|Softplus")
_DISTANCE = re.compile("MseLoss|SmoothL1Loss|HuberLoss")
_POWER = re.compile("PowBackward|AbsBackward")
_MARGIN = re.compile("Rsub|Softplus|LogSigmoid")


def _targets_in_graph(losses: Any, others: bool = False) -> Iterator[Target]:
    """The classes that the nodes nearest to the losses have saved. With `others`, other targets too, of width 0."""
    roots = losses if isinstance(losses, list | tuple) else [losses]
    nodes = [root.grad_fn for root in roots if getattr(root, "grad_fn", None) is not None]
    users: dict[Any, list[str]] = {node: [] for node in nodes}
    for node in nodes:
        name = node.name()
        for parent, _ in node.next_functions:
            if parent in users:
                users[parent].append(name)
            elif parent is not None and len(nodes) < _GRAPH_NODES:
                users[parent] = [name]
                nodes.append(parent)
    # Attention has a softmax too, but only a likelihood takes a logarithm.
    likelihood = any(node.name().startswith(("Log", "Softplus")) for node in nodes)
    for node in nodes:
        target, width = _target_of(node, users, likelihood)
        if target is not None and not (others and _may_be_mask(node, target)):
            yield target, width
        elif others:
            target = _other_target_of(node)
            if target is not None:
                yield target, 0


def _may_be_mask(node: Any, factor: Any) -> bool:
    """Whether a factor may be attention's or a gate's, which multiply probabilities but not their logarithms."""
    return node.name() == "MulBackward0" and factor.ndim > 1 and not _parents(node)[0].name().startswith("Log")


def _other_target_of(node: Any) -> Any:
    """A tensor of the targets' size, if the node belongs to a distance, overlap or survival loss."""
    name, parents = node.name(), _parents(node)
    if len(parents) != 1:
        return None
    if name == "MulBackward0" and _is_probability(parents[0]):  # Dice
        factor = _factor(node)
        return factor if factor is not None and factor.ndim > 3 else None
    if name.startswith("Logcumsumexp"):  # Cox
        return _saved(node, "self")
    if _POWER.match(name) and parents[0].name().startswith("SubBackward"):
        parents = _parents(parents[0])
    elif not _DISTANCE.match(name):
        return None
    # A distance between weights is a regularizer, such as FedProx's.
    if len(parents) != 1 or not _parents(parents[0]):
        return None
    return _saved(node, "target" if _DISTANCE.match(name) else "self")


def _parents(node: Any) -> list[Any]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def _factor(product: Any) -> Any:
    """The side of a product that needs no gradient."""
    return _saved(product, "self" if product.next_functions[0][0] is None else "other")


def _target_of(node: Any, users: dict[Any, list[str]], likelihood: bool) -> Target:
    """The classes that a node has saved, if it belongs to a classification loss. `users` are the nodes after each."""
    name = node.name()
    if _CLASSES.match(name):
        return _saved(node, "target"), _width(node)
    if _TWO_CLASSES.match(name):
        return _saved(node, "target"), 2
    if name == "WhereBackward0" and likelihood and _are_complements(_parents(node)):
        condition = _saved(node, "condition")
        return (None, None) if condition is None else (condition.float(), 2)
    if name not in ("GatherBackward0", "IndexBackward0", "MulBackward0"):
        return None, None
    parents = _parents(node)
    if len(parents) != 1:
        return None, None
    scored = likelihood and (_is_probability(parents[0]) or any(map(_NORMALIZER.match, users.get(parents[0], ()))))
    if name == "GatherBackward0":
        return (_saved(node, "index"), _width(node)) if scored and node._saved_dim != 0 else (None, None)
    if name == "IndexBackward0":
        rows_and_classes = node._raw_saved_indices if scored else []
        return (_unpacked(rows_and_classes[1]), _width(node)) if len(rows_and_classes) == 2 else (None, None)
    if not scored and not any(map(_MARGIN.match, users[node])):
        return None, None
    factor = _factor(node)
    if factor is None or not factor.ndim or not (scored or bool((factor.abs() == 1).all())):
        return None, None
    return factor if factor.is_floating_point() else factor.float(), 2


def _are_complements(branches: list[Any]) -> bool:
    """Whether one branch comes from a sigmoid, and the other from one minus it."""
    ends = []
    for node in branches:
        flipped = False
        while _ELEMENTWISE.match(node.name()) or node.name() == "MulBackward0":
            flipped ^= node.name().startswith("Rsub")
            parents = _parents(node)
            node = next((parent for parent in parents if parent.name().startswith("Log")), parents[0])
        ends.append((node, flipped))
    if len(ends) != 2 or not ends[0][0].name().startswith("Sigmoid"):
        return False
    return ends[0][0] is ends[1][0] and ends[0][1] != ends[1][1]


def _is_probability(node: Any) -> bool:
    while node is not None and _ELEMENTWISE.match(node.name()):
        node = node.next_functions[0][0]
    return node is not None and bool(_PROBABILITY.match(node.name()))


def _width(node: Any) -> int | None:
    parent, output = node.next_functions[0]
    outputs = getattr(parent, "_input_metadata", None)  # torch 2.4 has none.
    return outputs[output].shape[-1] if outputs and outputs[output].shape else None


def _saved(node: Any, name: str) -> Any:
    saved = getattr(node, f"_raw_saved_{name}", None)
    return None if saved is None else _unpacked(saved)


def _unpacked(saved: Any) -> Any:
    """A saved tensor, unless hooks have packed it: unpacking would make a checkpointed model run again."""
    if hasattr(saved, "unpack_hook"):
        return saved.data if saved.unpack_hook is None else None
    # An older torch shows the tensor to a new hook, and refuses the hook if there is one already.
    shown: list[Any] = []

    def pack(tensor: Any) -> Any:
        shown.append(tensor)
        return tensor

    with suppress(RuntimeError):
        saved.register_hooks(pack, lambda tensor: tensor)
    return shown.pop() if shown else None
