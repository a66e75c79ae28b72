import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from tests.torch.reference import odd_jobs, plain_training
from tracekit.errors import TracekitError
from tracekit_torch import MODELS, Job, Setup, check_device, default_device, initial_weights, load_data, train
from tracekit_torch.workload import gpu
from tracekit_torch.workload.gpu import train_together
from tracekit_torch.workload.sources import DEBIAN_FASHION

THREE_CLASSES = (("a", 0, 0), ("b", 0, 0), ("c", 0, 0))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def on_gpu(setup, jobs):
    return train(replace(setup, device="cuda"), jobs)


TRAINERS = [train, train_together, pytest.param(on_gpu, marks=needs_gpu)]


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module", params=MODELS)
def setup(request):
    return Setup("synthetic", request.param, synthetic=THREE_CLASSES)


def assert_plain(setup, jobs, outcomes):
    for job, outcome in zip(jobs, outcomes, strict=True):
        weights, loss, steps = plain_training(setup, job)
        assert list(outcome.weights) == list(weights)
        for name, value in weights.items():
            assert outcome.weights[name].dtype == np.float32
            np.testing.assert_allclose(outcome.weights[name], value, rtol=0, atol=2e-6, err_msg=name)
            assert (np.abs(value - job.weights[name]).max() > 1e-4) == bool(steps)
        assert outcome.loss == pytest.approx(loss, rel=1e-5, nan_ok=True)
        assert (outcome.steps, outcome.batch_size, outcome.epochs) == (steps, job.batch_size, job.epochs)
        targets = load_data(setup).train_targets[job.indices]
        assert outcome.class_counts.tolist() == np.bincount(targets, minlength=len(load_data(setup).classes)).tolist()


def same_bits(a, b):
    return all(a[name].tobytes() == b[name].tobytes() for name in a)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_fast_paths_match_a_plain_pytorch_loop(setup, trainer):
    jobs = odd_jobs(setup)
    assert_plain(setup, jobs, trainer(setup, jobs))


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_long_run_matches_a_plain_pytorch_loop(trainer):
    setup = Setup("synthetic", "mlp")
    jobs = [Job(initial_weights(setup, 0), np.arange(volume), 4, 3, 0) for volume in (200, 70)]
    assert_plain(setup, jobs, trainer(setup, jobs))


@pytest.mark.skipif(not DEBIAN_FASHION.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_ties_in_pooling_a_black_background_are_broken_as_in_pytorch():
    setup = Setup("fashion-mnist", "cnn")
    jobs = odd_jobs(setup)[:1]
    assert_plain(setup, jobs, train(setup, jobs))


def test_more_clients_than_one_cohort_holds_come_back_in_order(monkeypatch):
    monkeypatch.setattr(gpu, "_MOST_CLIENTS", 2)
    setup = Setup("synthetic", "mlp")
    assert_plain(setup, odd_jobs(setup), train_together(setup, odd_jobs(setup)))


@pytest.mark.parametrize("trainer", TRAINERS)
def test_no_samples_or_no_epochs_return_the_weights_unchanged(setup, trainer):
    weights = initial_weights(setup, 0)
    outcomes = trainer(setup, [Job(weights, [], 8, 2, 0), Job(weights, [1, 2], 8, 0, 0)])
    assert [same_bits(weights, outcome.weights) for outcome in outcomes] == [True, True]
    assert trainer(setup, []) == []


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_proximal_term_holds_a_client_near_what_it_was_sent(trainer):
    setup = Setup("synthetic", "mlp")
    job = Job(initial_weights(setup, 0), np.arange(100), 4, 2, 0)
    outcomes = trainer(setup, [job, replace(job, proximal_mu=10)])
    free, held = (np.linalg.norm(outcome.weights["fc1.weight"] - job.weights["fc1.weight"]) for outcome in outcomes)
    assert held < free / 2


def test_a_result_does_not_depend_on_other_jobs_or_threads(setup):
    jobs = odd_jobs(setup)
    together = train(setup, jobs)
    with ThreadPoolExecutor(3) as pool:
        alone = list(pool.map(lambda job: train(setup, [job])[0], jobs[::-1]))[::-1]
    assert all(same_bits(a.weights, b.weights) for a, b in zip(together, alone, strict=True))


def test_a_client_too_large_to_hold_in_memory_trains_the_same(setup, monkeypatch):
    job = odd_jobs(setup)[0]
    (held,) = train(setup, [job])
    monkeypatch.setattr("tracekit_torch.workload.training._MOST_VALUES_HELD", 0)
    assert same_bits(held.weights, train(setup, [job])[0].weights)


def test_the_seed_decides_the_result(setup):
    job = odd_jobs(setup)[0]
    first, again, other = train(setup, [job, job, replace(job, seed=job.seed + 1)])
    assert same_bits(first.weights, again.weights)
    assert not same_bits(first.weights, other.weights)


@pytest.mark.parametrize("trainer", [train, train_together])
def test_the_callers_weights_and_global_state_are_left_alone(setup, trainer):
    def state():
        cudnn, threads = torch.backends.cudnn, [pool["num_threads"] for pool in threadpool_info()]
        random = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return (
            random,
            threads,
            np.geterr(),
            np.getbufsize(),
            cudnn.allow_tf32,
            cudnn.deterministic,
            torch.is_grad_enabled(),
        )

    job = odd_jobs(setup)[0]
    sent = {name: value.copy() for name, value in job.weights.items()}
    with threadpool_limits(2, "blas"), torch.no_grad():
        before = state()
        trainer(setup, [job])
        assert state() == before
    assert same_bits(sent, job.weights)


@pytest.mark.parametrize("trainer", [train, train_together])
def test_a_client_that_diverges_does_not_spoil_the_others(setup, trainer):
    job = odd_jobs(setup)[0]
    wild, tame = trainer(setup, [replace(job, learning_rate=1e30), job])
    assert not np.isfinite(wild.loss)
    assert_plain(setup, [job], [tame])


def test_the_cpu_needs_no_import_of_torch():
    script = """
import sys, tracekit_torch as t
for setup in (t.Setup("synthetic", model) for model in t.MODELS):
    t.evaluate(setup, t.train(setup, [t.Job(t.initial_weights(setup, 0), [0, 1], 2, 1, 0)])[0].weights, [0])
print("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


def test_weights_of_another_model_are_refused():
    weights = initial_weights(Setup("synthetic", "cnn"), 0)
    with pytest.raises(TracekitError, match="another model or data set"):
        train(Setup("synthetic", "mlp"), [Job(weights, [0], 1, 1, 0)])


@pytest.mark.parametrize(("batch_size", "epochs"), [(0, 1), (1, -1)])
def test_impossible_settings_are_refused(batch_size, epochs):
    with pytest.raises(TracekitError, match="at least"):
        Job({}, [0], batch_size, epochs, 0)


def test_the_default_device_is_a_gpu_only_if_there_is_one():
    assert default_device() == ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(("device", "message"), [("cuda:99", "Use --device cpu"), ("gpu", "no device 'gpu'")])
def test_a_missing_device_is_a_clear_error(device, message):
    with pytest.raises(TracekitError, match=message):
        check_device(device)
    with pytest.raises(TracekitError, match=message):
        train(Setup("synthetic", "mlp", device), [])
