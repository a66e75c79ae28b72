"""FedProx's proximal term (Li et al., 2020), added to training code that does not have it."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tracekit.patches import patched


class ProximalTerm:
    """Adds μ/2·‖w − w₀‖² to what every optimizer minimizes, where w₀ is a parameter before its first step."""

    def __init__(self, mu: float) -> None:
        self.mu = mu
        self.steps = 0
        """The steps that the app asked for, even if a GradScaler skipped them."""
        self._anchors: dict[torch.Tensor, torch.Tensor] = {}
        self._pulled: set[torch.Tensor] = set()
        """The parameters whose present gradient has the term."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        scale_and_step = GradScaler.step

        @wraps(scale_and_step)
        def counted(*args: Any, **kwargs: Any) -> Any:
            steps = self.steps
            result = scale_and_step(*args, **kwargs)
            self.steps = steps + 1
            return result

        with patched(GradScaler, "step", counted), register_optimizer_step_pre_hook(self._before_step):
            yield

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # A step may call its base class's, or another optimizer's. A count of open steps would go wrong if one raised.
        step = sys._getframe(1)
        if not any(frame.f_code is step.f_code for frame, _ in traceback.walk_stack(step.f_back)):
            self.steps += 1
            self._pulled.clear()
        # Lightning and L-BFGS compute their gradients inside the step.
        if kwargs.get("closure") is not None:
            return args, {**kwargs, "closure": partial(self._evaluate, optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]) and not isinstance(args[1], torch.nn.Module):
            return (args[0], partial(self._evaluate, optimizer, args[1]), *args[2:]), kwargs
        self._pull(optimizer)
        return args, kwargs

    def _evaluate(self, optimizer: Optimizer, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._pulled.clear()
        loss = closure(*args, **kwargs)
        pulled = self._pull(optimizer)
        if loss is None:
            return None
        return loss + self.mu / 2 * sum((one.detach() - self._anchors[one]).square().sum() for one in pulled)

    @torch.no_grad()
    def _pull(self, optimizer: Optimizer) -> list[torch.Tensor]:
        """Add the term to the gradients that lack it, and return their parameters."""
        # A fused optimizer is given gradients that are still scaled, and divides them itself.
        scale = getattr(optimizer, "grad_scale", None)
        pulled = []
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if parameter in self._pulled or not parameter.requires_grad:
                continue
            self._pulled.add(parameter)
            if parameter in self._anchors:
                pull = self.mu * (parameter - self._anchors[parameter])
                if scale is not None:
                    pull *= scale.to(pull.device)
                parameter.grad = pull if parameter.grad is None else pull.add_(parameter.grad)
                pulled.append(parameter)
            elif parameter.grad is not None:
                self._anchors[parameter] = parameter.detach().clone()
        return pulled
