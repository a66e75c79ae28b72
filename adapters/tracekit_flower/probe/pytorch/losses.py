"""What the first loss of a round shows about the targets."""

import math
import re
from collections.abc import Sequence
from typing import Any

Node = tuple[str, tuple[int, ...]]

_CLASSES = re.compile("NllLoss|MultiMarginLoss")
_TWO_CLASSES = re.compile("BinaryCrossEntropy|SoftMarginLoss")
_SOFT = re.compile("LogSoftmax|LogSigmoid")
_SCORES = re.compile("(Log)?Softmax|Logsumexp")
_DISTANCE = re.compile("MseLoss|L1Loss|HuberLoss|PowBackward|AbsBackward")


def reads_scores(name: str) -> bool:
    return bool(_CLASSES.match(name) or _TWO_CLASSES.match(name) or _SCORES.match(name))


def read_loss(nodes: Sequence[Node], batch_size: int) -> dict[str, Any]:
    """The kind of task: "classes", "many" a sample, "regression" or "unknown", and the number of classes as "width".

    A hand-made loss on a row of scores is only probably one of classes, and its kind is "scores".

    `nodes` are the autograd nodes nearest to the loss, by name, with the shape of the scores that they read. A distance
    beside a classification loss is a regularizer, such as FedProx's.
    """
    for name, shape in nodes:
        if _CLASSES.match(name):
            # Two rows a sample are two views of it, and more are its tokens.
            if len(shape) > 2 or (len(shape) == 2 and shape[0] > 2 * batch_size):
                return {"kind": "many"}
            return {"kind": "classes", "width": shape[-1]} if shape else {"kind": "unknown"}
    for name, shape in nodes:
        if _TWO_CLASSES.match(name):
            return {"kind": "many"} if math.prod(shape) > batch_size else {"kind": "classes", "width": 2}
    names = " ".join(name for name, _ in nodes)
    if _DISTANCE.search(names) and not _SOFT.search(names):
        return {"kind": "regression"}
    # Attention has a softmax too, but only a likelihood takes its logarithm.
    shape = next((shape for name, shape in nodes if _SCORES.match(name) and "Log" in names), ())
    if len(shape) == 2 and shape[0] <= 2 * batch_size:
        return {"kind": "scores", "width": shape[1]}
    return {"kind": "unknown"}
