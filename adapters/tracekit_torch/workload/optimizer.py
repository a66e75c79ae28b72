"""The one update rule: `torch.optim.SGD` with momentum, on the loss plus FedProx's mu/2 |w - sent|^2."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Sgd:
    """Works in place on one client's flat numpy arrays, or on tensors with a row for each client."""

    weights: Any
    sent: Any
    velocity: Any
    learning_rate: Any
    momentum: Any
    proximal_mu: Any | None
    steps: Any = 0
    """How many were taken. A tensor here goes on counting inside a CUDA graph."""

    def step(self, gradient: Any) -> None:
        """`gradient` may be changed."""
        if self.proximal_mu is not None:
            gradient += self.proximal_mu * (self.weights - self.sent)
        self.velocity *= self.momentum
        self.velocity += gradient
        self.weights -= self.learning_rate * self.velocity
        self.steps += 1
