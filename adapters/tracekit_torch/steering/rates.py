"""Two ways to multiply the learning rates of code that has them hard-coded."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tracekit.patches import patched

Group = dict[str, Any]


@contextmanager
def scaled_when_made(multiple: float) -> Iterator[None]:
    """Multiply the rate that each new optimizer is given. The app sees that rate, and its schedulers start from it."""
    add = Optimizer.add_param_group
    scaled: dict[int, Group] = {}

    @wraps(add)
    def add_scaled(optimizer: Optimizer, param_group: Group) -> None:
        add(optimizer, param_group)
        # An optimizer may hand its groups on to another one.
        if param_group.get("lr") is not None and id(param_group) not in scaled:
            scaled[id(param_group)] = param_group
            param_group["lr"] = param_group["lr"] * multiple

    with patched(Optimizer, "add_param_group", add_scaled):
        yield


@contextmanager
def scaled_in_steps(multiple: float) -> Iterator[None]:
    """Multiply the rate for the length of each step. That works whoever has set it, but only the step sees it."""
    # A step may call its base class's, or that of an optimizer with the same groups.
    open_steps: list[list[tuple[Group, Any]]] = []

    def before(optimizer: Optimizer, *_: Any) -> None:
        scaled = {id(group) for step in open_steps for group, _ in step}
        groups = [group for group in optimizer.param_groups if group.get("lr") is not None and id(group) not in scaled]
        open_steps.append([(group, group["lr"]) for group in groups])
        for group in groups:
            group["lr"] = group["lr"] * multiple

    def after(*_: Any) -> None:
        for group, rate in open_steps.pop():
            group["lr"] = rate

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        try:
            yield
        finally:
            while open_steps:
                after()
