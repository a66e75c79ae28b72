from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch

from tracekit_torch.steering.proximal import ProximalTerm


class Subclassed(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Evaluating(torch.optim.SGD):
    def step(self, closure):
        loss = closure()
        super().step()
        return loss


class Forwarding(torch.optim.SGD):
    def step(self, closure):
        return super().step(closure=lambda: closure())


class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        self.inner = torch.optim.SGD(parameters, lr=lr)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


def trained(kind, closure, hooked, mu, scaler=None, unscale=False):
    torch.optim.SGD([torch.zeros(1)])  # From now on the base class's step fires the hooks too.
    torch.manual_seed(0)
    dtype = torch.float32 if scaler else torch.float64
    model, x, y = torch.nn.Linear(3, 2).to(dtype), torch.randn(8, 3).to(dtype), torch.randn(8, 2).to(dtype)
    start = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = kind(model.parameters(), lr=0.1)

    def backward():
        optimizer.zero_grad()
        distance = sum((now - then).square().sum() for now, then in zip(model.parameters(), start, strict=True))
        loss = (model(x) - y).square().mean() + (0 if hooked else mu / 2 * distance)
        (scaler.scale(loss) if scaler else loss).backward()
        return loss

    with ProximalTerm(mu).applied() if hooked else nullcontext():
        for _ in range(5):
            if closure:
                optimizer.step(backward)
            elif scaler:
                backward()
                if unscale:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
            else:
                backward()
                optimizer.step()
    return model.weight.detach()


@pytest.mark.parametrize(
    ("kind", "closure"),
    [
        (torch.optim.SGD, False),
        (torch.optim.Adam, False),
        (torch.optim.SGD, True),
        (torch.optim.LBFGS, True),
        (Subclassed, False),
        (Subclassed, True),
        (Evaluating, True),
        (Forwarding, True),
        (Wrapping, False),
    ],
)
def test_the_term_equals_one_written_into_the_loss_and_is_gone_afterwards(kind, closure):
    before = trained(kind, closure, hooked=False, mu=0)

    hooked = trained(kind, closure, hooked=True, mu=2)

    torch.testing.assert_close(hooked, trained(kind, closure, hooked=False, mu=2))
    assert not torch.allclose(hooked, before, atol=1e-3)
    assert torch.equal(trained(kind, closure, hooked=False, mu=0), before)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, Subclassed])
def test_the_term_is_the_same_under_a_scaler(kind, fused, unscale):
    def weights(hooked):
        return trained(partial(kind, fused=fused), False, hooked, 2, torch.amp.GradScaler("cpu"), unscale)

    torch.testing.assert_close(weights(hooked=True), weights(hooked=False))


def test_a_step_that_the_scaler_skips_still_shows_that_the_app_has_an_optimizer():
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
    with (term := ProximalTerm(1)).applied():
        scaler.scale(weight * torch.inf).backward()
        scaler.step(torch.optim.SGD([weight]))
    assert (term.steps, weight.item()) == (1, 1)


def test_a_step_may_take_other_arguments_and_may_have_failed_before():
    class Corrected(torch.optim.SGD):
        def step(self, corrections):
            weight.grad += corrections[0]
            super().step()

    weight = torch.zeros(1, requires_grad=True)
    optimizer = Corrected([weight], lr=1)
    with ProximalTerm(0.5).applied():
        for corrections in ([1.0], [], [1.0]):
            weight.grad = torch.zeros(1)
            with suppress(IndexError):
                optimizer.step(corrections)
    assert weight.item() == -1 - (1 + 0.5 * -1)


def test_a_parameter_that_is_frozen_stays_where_it_is():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    with ProximalTerm(0.5).applied():
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        weight.requires_grad_(False)
        optimizer.step()
    assert weight.item() == -1
