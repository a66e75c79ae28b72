"""Plans that are too large to run, and the memory of those that are not."""

import tracemalloc

import numpy as np
import pytest

from tests.fleets import QUICK, fleet
from tests.flower.replays.app.building import build, replay_app
from tracekit import Trace, TracekitError
from tracekit.planning.assignments import SamplePool
from tracekit_flower import replay
from tracekit_flower.replays import grids
from tracekit_torch import Job, Setup, initial_weights, load_data, train
from tracekit_torch.workload import gpu

TRACE = fleet(["north", "south", "007"])


@pytest.mark.parametrize(
    ("trace", "settings", "reason"),
    [
        (TRACE, {"scale": 1e6}, "hold 60,000,000 samples, and the limit is 10,000,000. Lower --scale"),
        (Trace([{"id": "a", "volume": 10**10}]), {}, "hold 10,000,000,000 samples"),
        (Trace([{"id": "a", "volume": 5, "eval_volume": 10**10}]), {}, "hold 10,000,000,000 samples"),
        (TRACE, {"epochs": 10**9}, "go through 60,000,000,000 samples"),
        (TRACE, {"clients": 102_000}, "A round has 102,000 clients, and the limit is 100,000"),
        (TRACE, {"clients": 30, "rounds": 500_000}, "The replay has 15,000,000 turns"),
    ],
)
def test_a_plan_too_large_to_run_is_refused_before_anything_is_written(trace, settings, reason, tmp_path):
    with pytest.raises(TracekitError, match=reason):
        replay(trace, tmp_path / "out.h5", **settings, **QUICK)
    assert not list(tmp_path.iterdir())


def test_a_dry_run_may_be_larger():
    assert replay(TRACE, scale=1e6, dry_run=True, **QUICK).clients[0].volume == 60_000_000


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "reason"), [(1e6, "the limit is 10,000,000"), (1e5, "6,000,000 copies")])
def test_an_app_is_refused_more_copies_of_its_samples_than_it_could_hold(tmp_path, scale, reason):
    build(tmp_path / "app")
    with pytest.raises(TracekitError, match=reason):
        replay_app(tmp_path, scale=scale)


def test_a_round_whose_models_would_not_fit_this_machine_is_refused(monkeypatch):
    monkeypatch.setattr(grids, "_MEMORY", 150_000)  # The MLP has 51 kB.
    assert replay(fleet(["north", "south"]), **QUICK).run.finished
    with pytest.raises(TracekitError, match="The 3 models of round 1 would take"):
        replay(TRACE, **QUICK)


def peak(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_samples_of_clients_that_sit_out_take_no_memory():
    clients = [{"id": str(number), "label_counts": {"a": 5 * 10**6 if number else 20}} for number in range(5)]
    assert peak(lambda: replay(fleet(["0"], clients=clients), **QUICK)) < 150e6


def test_synthetic_samples_stay_new_and_of_their_class_past_those_that_are_laid_out():
    data = load_data(Setup("synthetic", "mlp"))
    pool = SamplePool(data.train.targets, data.classes, 0, data.train.endless)
    indices = np.concatenate([pool.indices({"3": (start, 300)}) for start in (0, 6_000, 6_000 * 10**6)])
    assert set(data.train.labels(indices).tolist()) == {3}
    assert len({picture.tobytes() for picture in data.train.take(indices)}) > 890


def test_memory_does_not_grow_with_the_epochs():
    setup = Setup("synthetic", "mlp")
    few, many = (Job(initial_weights(setup, 0), np.arange(64), 32, epochs, 0) for epochs in (200, 2000))
    assert peak(lambda: train(setup, [many])) < 1.2 * peak(lambda: train(setup, [few]))


def test_a_long_timetable_is_made_in_parts_and_trains_the_same(monkeypatch):
    setup = Setup("synthetic", "mlp")
    jobs = [Job(initial_weights(setup, 0), np.arange(volume), 4, 2, 0) for volume in (30, 13)]
    whole = gpu.train_together(setup, jobs)
    monkeypatch.setattr(gpu, "_MOST_SAMPLES_A_TIMETABLE", 24)
    for one, other in zip(whole, gpu.train_together(setup, jobs), strict=True):
        assert one.steps == other.steps
        assert all((one.weights[name] == other.weights[name]).all() for name in one.weights)
