from contextlib import nullcontext

import pytest
import torch

from tracekit_torch.steering.proximal import ProximalTerm


def trained(kind, closure, hooked, mu):
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(3, 2).double(), torch.randn(8, 3).double(), torch.randn(8, 2).double()
    start = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = kind(model.parameters(), lr=0.1)

    def backward():
        optimizer.zero_grad()
        distance = sum((now - then).square().sum() for now, then in zip(model.parameters(), start, strict=True))
        loss = (model(x) - y).square().mean() + (0 if hooked else mu / 2 * distance)
        loss.backward()
        return loss

    with ProximalTerm(mu).applied() if hooked else nullcontext():
        for _ in range(5):
            if closure:
                optimizer.step(backward)
            else:
                backward()
                optimizer.step()
    return model.weight.detach()


@pytest.mark.parametrize(
    ("kind", "closure"),
    [(torch.optim.SGD, False), (torch.optim.Adam, False), (torch.optim.SGD, True), (torch.optim.LBFGS, True)],
)
def test_the_term_equals_one_written_into_the_loss_and_is_gone_afterwards(kind, closure):
    before = trained(kind, closure, hooked=False, mu=0)

    hooked = trained(kind, closure, hooked=True, mu=2)

    torch.testing.assert_close(hooked, trained(kind, closure, hooked=False, mu=2))
    assert not torch.allclose(hooked, before, atol=1e-3)
    assert torch.equal(trained(kind, closure, hooked=False, mu=0), before)
