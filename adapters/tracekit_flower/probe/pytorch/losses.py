"""What the first loss of a round shows about the targets."""

import re
from collections.abc import Sequence
from typing import Any

_CLASSES = re.compile("NllLoss|LogSoftmax|MultiMarginLoss")
_TWO_CLASSES = re.compile("BinaryCrossEntropy|SoftMarginLoss|LogSigmoid")
_DISTANCE = re.compile("MseLoss|L1Loss|HuberLoss|PowBackward|AbsBackward")


def read_loss(nodes: Sequence[tuple[str, tuple[int, ...]]], batch_size: int | None) -> dict[str, Any]:
    """The kind of task, and the number of classes where it shows.

    `nodes` are the names and output shapes of the autograd nodes nearest to the loss. A distance beside a
    classification loss is a regularizer, such as FedProx's.
    """
    names = " ".join(name for name, _ in nodes)
    if _CLASSES.search(names):
        scores = next((shape for name, shape in nodes if "LogSoftmax" in name), ())
        if len(scores) > 2 or (len(scores) == 2 and batch_size and scores[0] > batch_size):
            return {"kind": "sequences"}
        return {"kind": "classes", "width": scores[-1] if scores else None}
    if _TWO_CLASSES.search(names):
        return {"kind": "binary"}
    return {"kind": "regression" if _DISTANCE.search(names) else "unknown"}
