"""FedProx's proximal term (Li et al., 2020), added to training code that does not have it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook


class ProximalTerm:
    """Adds μ/2·‖w − w₀‖² to what every optimizer minimizes, where w₀ is a parameter before its first step."""

    def __init__(self, mu: float) -> None:
        self.mu = mu
        self.steps = 0
        self._anchors: dict[torch.Tensor, torch.Tensor] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(self._before_step):
            yield

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self.steps += 1
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._pull(parameters)
            return args, kwargs

        # Lightning and L-BFGS compute their gradients inside the step.
        def pulled() -> Any:
            loss = closure()
            self._pull(parameters)
            if loss is None:
                return None
            moves = ((p.detach() - self._anchors[p]).square().sum() for p in parameters if p in self._anchors)
            return loss + self.mu / 2 * sum(moves)

        return args[:1], {**kwargs, "closure": pulled}

    @torch.no_grad()
    def _pull(self, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            if parameter in self._anchors:
                pull = self.mu * (parameter - self._anchors[parameter])
                parameter.grad = pull if parameter.grad is None else pull.add_(parameter.grad)
            elif parameter.grad is not None:
                self._anchors[parameter] = parameter.detach().clone()
