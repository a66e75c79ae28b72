import numpy as np
import pytest
import torch

from tracekit_torch import Setup, build_module, initial_weights, tensors
from tracekit_torch.workload.modules import sample_gradients
from tracekit_torch.workload.variance import variances

RANDOM = np.random.default_rng(0)
IID = RANDOM.normal(1, 2, (4000, 30)).astype(np.float32)


def skewed(sizes):
    """Each client's samples lie around a mean of its own."""
    holdings = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    centres = np.random.default_rng(1).normal(0, 1, (len(sizes), 30)).repeat(sizes, 0)
    return (IID[: sum(sizes)] + centres).astype(np.float32), holdings


def test_disjoint_iid_clients_are_as_good_as_one_place():
    found = variances(IID.__getitem__, np.split(np.arange(4000), 8), 8)
    assert found.centralized == pytest.approx(30 * 4 / 4000, rel=0.02)
    assert found.federated / found.centralized == pytest.approx(1, abs=0.01)
    assert (found.covariance, found.participation) == (0, 0)


@pytest.mark.parametrize("clients", [2, 7])
def test_clients_with_the_same_samples_reach_the_bound(clients):
    found = variances(IID.__getitem__, [np.arange(300)] * clients, 1)
    assert found.federated / found.centralized == pytest.approx(clients, rel=1e-4)
    assert found.participation == pytest.approx(0, abs=1e-9)


def test_the_federated_variance_matches_redrawing_the_samples():
    holdings = [np.arange(0, 2000), np.arange(1000, 2500), np.arange(1500, 4000), np.arange(0), np.array([5, 5])]
    held = np.bincount(np.concatenate(holdings))
    generator = np.random.default_rng(2)
    redrawn = [held @ generator.normal(1, 2, (4000, 30)) / held.sum() for _ in range(300)]
    found = variances(IID.__getitem__, holdings, 4)
    assert found.federated == pytest.approx(np.var(redrawn, axis=0, ddof=1).sum(), rel=0.05)
    assert (found.clients, found.samples, found.shared_samples) == (4, 6002, 1501)


@pytest.mark.parametrize(("sizes", "picked"), [([900, 30, 200, 5], 1), ([20 + 9 * n for n in range(24)], 8)])
def test_the_variance_from_picking_matches_picking(sizes, picked):
    rows, holdings = skewed(sizes)
    generator, sums = np.random.default_rng(3), np.array([rows[indices].sum(0) for indices in holdings])
    picks = [generator.choice(len(sizes), picked, replace=False) for _ in range(4000)]
    errors = [sums[pick].sum(0) / np.take(sizes, pick).sum() - rows.mean(0) for pick in picks]
    found = variances(rows.__getitem__, holdings, picked)
    assert found.participation == pytest.approx(np.square(errors).sum(1).mean(), rel=0.04)
    assert found.federated < found.centralized


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_sample_gradients_are_those_of_a_backward_pass_each(model):
    setup = Setup("synthetic", model)
    weights = initial_weights(setup, 0)
    module = build_module(setup, weights)
    inputs, targets = tensors(setup, [7])
    torch.nn.functional.cross_entropy(module(inputs), targets).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in module.parameters()])
    np.testing.assert_allclose(sample_gradients(setup, weights)(np.array([3, 7]))[1], expected, atol=1e-6)


@pytest.mark.parametrize(("clients", "times"), [(1, 2), (3, 4)])
def test_the_bound_holds_and_is_reached_when_clients_repeat_their_samples(clients, times):
    found = variances(IID.__getitem__, [np.tile(np.arange(100), times)] * clients, 1)
    assert found.bound == clients * times
    assert found.federated / found.centralized == pytest.approx(found.bound, rel=1e-4)
