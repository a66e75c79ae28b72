import numpy as np
import pytest
import torch

from tests.torch.reference import plain_module
from tracekit.errors import TracekitError
from tracekit_torch import MODELS, Setup, build_module, evaluate, initial_weights, load_data, tensors
from tracekit_torch.workload.modules import score_with_module


@pytest.fixture(params=MODELS)
def setup(request):
    return Setup("synthetic", request.param)


@pytest.fixture
def weights(setup):
    return {name: 3 * value for name, value in initial_weights(setup, 0).items()}


def test_scores_match_a_plain_module(setup, weights):
    indices = np.arange(0, 200 if setup.model == "cnn" else 2000, 3)
    x, y = torch.tensor(load_data(setup).test.take(indices)) / 255, torch.tensor(load_data(setup).test_targets[indices])
    logits = plain_module(setup, weights)(x).detach()
    expected = (logits.argmax(1) == y).float().mean().item(), torch.nn.functional.cross_entropy(logits, y).item()
    score = evaluate(setup, weights, indices)
    assert (score.accuracy, score.loss) == pytest.approx(expected, rel=1e-5)
    assert score.class_counts.tolist() == y.bincount().tolist()
    assert score_with_module(setup, weights, indices)[:2].mean(axis=1) == pytest.approx(expected, rel=1e-5)
    assert score_with_module(setup, weights, indices)[2].tolist() == y.tolist()
    torch.testing.assert_close(build_module(setup, weights)(tensors(setup, indices, test=True)[0]), logits)


def test_scores_are_identical_for_any_number_of_threads(setup, weights):
    indices = np.arange(150 if setup.model == "cnn" else 1900)
    assert len({evaluate(setup, weights, indices, threads)[:2] for threads in (1, 2, 3, 100)}) == 1


def test_no_samples_have_no_score(setup, weights):
    score = evaluate(setup, weights, np.arange(0))
    assert np.isnan(score[:2]).all()
    assert score.class_counts.tolist() == [0] * 10


def test_first_weights_follow_the_seed_and_pytorchs_default_spread(setup):
    first, again, other = (initial_weights(setup, seed) for seed in (0, 0, 1))
    module = plain_module(setup, first)
    for name, layer in module.named_children():
        layer.reset_parameters()
        name = f"{name}.weight"
        assert np.abs(first[name]).max() == pytest.approx(layer.weight.abs().max().item(), rel=0.05)
        assert (first[name] == again[name]).all()
        assert (first[name] != other[name]).any()


def test_an_unknown_model_is_refused():
    with pytest.raises(TracekitError, match="no model 'resnet'"):
        Setup("synthetic", "resnet")
