"""The targets of a classification loss: as PyTorch's own are given them, or in the graph of a hand-made one."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tracekit_flower.recorder.client.pytorch.batches import copy_of

Found = tuple[Any, int | None]
"""A tensor of targets, and the number of classes if the loss shows it."""

_GRAPH_NODES = 64
_CLASSES = re.compile("NllLoss|MultiMarginLoss")
_TWO_CLASSES = re.compile("BinaryCrossEntropy|SoftMarginLoss")
_PROBABILITY = re.compile("(Log)?(Softmax|Sigmoid)")
_ELEMENTWISE = re.compile(r"(Log|Log1P|Neg|Rsub|Add|Pow|Clamp(Min)?|View|Squeeze|Unsqueeze|Select|ToCopy)Backward")
_NORMALIZER = re.compile("Logsumexp|Softplus")
_DISTANCE = re.compile("MseLoss|SmoothL1Loss|HuberLoss")
_POWER = re.compile("PowBackward|AbsBackward")
_MARGIN = re.compile("Rsub|Softplus|LogSigmoid")


def classes_in(target: Any, width: int | None, most: int) -> tuple[Any, int | None] | None:
    """A copy of the class of each sample, and the number of classes. More than `most` are tokens or pixels."""
    shape = target.shape
    if len(shape) > 2 or (shape and shape[0] > most):
        return None
    if len(shape) == 1 and target.is_cpu:
        return target.tolist(), width
    if len(shape) < 2 or shape[1] == 1:
        return copy_of(target), width
    # Rows hold one class each only if they are one-hot or probabilities.
    rows = target.detach() if target.is_floating_point() else target.float()
    if bool((rows.sum(1) - 1).abs().max() < 0.02):
        return copy_of(rows.argmax(1)), shape[1]
    return None


def targets_in_graph(losses: Any, others: bool = False) -> Iterator[Found]:
    """The targets that the autograd nodes nearest to the losses have saved.

    With `others`, also a tensor of the targets' size for each distance, overlap or survival loss, with a width of 0.
    """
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
        elif others and (target := _other_target_of(node)) is not None:
            yield target, 0


def _may_be_mask(node: Any, factor: Any) -> bool:
    """Attention and gates multiply probabilities by rows too, but not their logarithms."""
    return node.name() == "MulBackward0" and factor.ndim > 1 and not _parents(node)[0].name().startswith("Log")


def _other_target_of(node: Any) -> Any:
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
    return _saved(product, "self" if product.next_functions[0][0] is None else "other")


def _target_of(node: Any, users: dict[Any, list[str]], likelihood: bool) -> Found:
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
