"""Each factor, with the trainer itself broken. The plan and the report are left as they are."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import tracekit
from tests.fleets import CLIENTS, QUICK
from tracekit import Trace
from tracekit.errors import ReplayError
from tracekit_flower import replay
from tracekit_flower.engines.grid import JobGrid
from tracekit_flower.replays import builtin, server
from tracekit_torch.workload import gpu, training
from tracekit_torch.workload.cpu import Network
from tracekit_torch.workload.jobs import Sgd, batches
from tracekit_torch.workload.samples import Split

TURNS = [{"id": own["id"], "seconds": 2.0, "round_trip_seconds": 3.0} for own in CLIENTS]
SITES = [{**own, "learning_rate": 0.01 * 2**number} for number, own in enumerate(CLIENTS)]
TIMED = Trace(SITES, [{"round": number, "seconds": 3.5, "clients": TURNS} for number in (1, 2)])


@pytest.fixture(params=["kernels", "batched"])
def break_loop(request, monkeypatch):
    """Makes one of the two trainers go through the batches of another job than the one that it was given."""
    module = training if request.param == "kernels" else gpu
    if module is gpu:
        monkeypatch.setattr(builtin, "train", gpu.train_together)

    def change(altered):
        monkeypatch.setattr(module, "batches", lambda job, augmented: batches(altered(job), augmented))
        count = gpu.count_steps
        monkeypatch.setattr(gpu, "count_steps", lambda job: count(altered(job)))
        monkeypatch.setattr(gpu, "_widest", lambda jobs: 64)

    return change


def test_an_unbroken_trainer_has_every_factor_verified(break_loop):
    break_loop(lambda job: job)
    run = replay(TIMED, **QUICK).run
    assert (run.factors, run.unverified_factors) == (list(tracekit.planning.FACTORS), [])


@pytest.mark.parametrize(
    ("altered", "reason"),
    [
        (
            lambda job: replace(job, batch_size=64),
            "batch-size did not.*had batch size 60, and the plan has batch size 8",
        ),
        (lambda job: replace(job, batch_size=4), "batch-size did not.*had batch size 4,"),
        (lambda job: replace(job, epochs=2), "epochs did not.*had 2 as its epochs, and the plan has 1"),
        (lambda job: replace(job, epochs=0), "epochs did not.*had 0 as its epochs"),
        (lambda job: replace(job, indices=job.indices[:-1]), "volume did not.*had 59 samples, and the plan has 60"),
    ],
)
def test_a_loop_that_ignores_a_setting_stops_the_replay(break_loop, altered, reason):
    break_loop(altered)
    with pytest.raises(ReplayError, match=reason):
        replay(TIMED, **QUICK)


def test_training_on_other_labels_stops_the_replay(break_loop, monkeypatch):
    monkeypatch.setattr(Split, "labels", lambda split, indices: np.zeros(len(indices), np.int64))
    with pytest.raises(ReplayError, match=r"labels did not take effect.*had the label counts cat: 60,"):
        replay(TIMED, **QUICK)


def test_an_optimizer_that_does_not_step_stops_the_replay(break_loop, monkeypatch):
    monkeypatch.setattr(Sgd, "step", lambda sgd, gradient: None)
    with pytest.raises(ReplayError, match=r"took 0 optimizer steps, and 1 epoch of 60 samples .* would take 8"):
        replay(TIMED, **QUICK)


def test_a_kernel_that_takes_part_of_each_batch_stops_the_replay(monkeypatch):
    backward = Network.backward
    monkeypatch.setattr(Network, "backward", lambda it, x, rows, crops, y: backward(it, x, rows[:5], crops, y[:5]))
    with pytest.raises(ReplayError, match=r"(?s)had batch size 5,.*had 39 samples"):
        replay(TIMED, **QUICK)


def test_batches_that_shrink_after_the_first_are_caught_by_their_steps(monkeypatch):
    def shrinking(job, augmented):
        schedule = batches(job, augmented)
        yield from islice(schedule, 1)
        yield from ((half, None) for rows, _ in schedule for half in np.array_split(rows, 2))

    monkeypatch.setattr(training, "batches", shrinking)
    with pytest.raises(ReplayError, match=r"factors batch-size, .* did not take effect.*took 15 optimizer steps"):
        replay(TIMED, **QUICK)


def test_an_evaluation_that_skips_samples_stops_the_replay(monkeypatch):
    score = training._score
    monkeypatch.setattr(training, "_score", lambda *given: score(*given)[:, :10])
    with pytest.raises(ReplayError, match="evaluated on 10 samples, and the plan has 15"):
        replay(TIMED, run_config="fraction-evaluate=1", **QUICK)


def test_a_factor_that_fails_in_a_later_round_is_not_stored_as_verified(monkeypatch, tmp_path):
    def break_now(round):
        if round.round:
            monkeypatch.setattr(training, "batches", lambda job, crop: batches(replace(job, epochs=9), crop))

    with pytest.raises(ReplayError, match="in round 2"):
        replay(TIMED, tmp_path / "out.h5", on_round=break_now, **QUICK)
    assert "epochs" in tracekit.load(tmp_path / "out.h5").run.unverified_factors


def test_timing_is_unverified_when_clients_do_other_work_than_the_clock_counts(break_loop, caplog):
    assert replay(TIMED, only="timing", **QUICK).run.factors == ["timing"]
    break_loop(lambda job: replace(job, epochs=7))
    run = replay(TIMED, only="timing", **QUICK).run
    assert (run.factors, run.unverified_factors) == ([], ["timing"])
    assert "not every client was seen to do that much work" in caplog.text


def test_timing_is_unverified_when_the_stored_rounds_lack_its_times(monkeypatch):
    monkeypatch.setattr(server, "_on_the_clock", lambda plan, round: round)
    assert replay(TIMED, **QUICK).run.unverified_factors == ["timing"]


@pytest.mark.parametrize("settings", [{"deadline": 2.8, "epochs": 2}, {"scale": 2, "rounds": 3}, {"clients": 5}])
def test_timing_is_verified_through_what_ifs_and_evaluation(settings):
    clients = [{**own, "eval_volume": 7} for own in CLIENTS]
    turns = TURNS + [{**turn, "phase": "evaluate"} for turn in TURNS]
    assert "timing" in replay(Trace(clients, [{"round": 1, "clients": turns}]), **settings, **QUICK).run.factors


def test_a_client_that_answers_for_another_stops_the_replay(monkeypatch):
    take_assignment = builtin.take_assignment
    monkeypatch.setattr(builtin, "take_assignment", lambda message: replace(take_assignment(message), id="south"))
    with pytest.raises(ReplayError, match=r"participation did not.*client south answered in place of client"):
        replay(TIMED, only="participation", **QUICK)


def test_a_client_that_never_answers_stops_the_replay(monkeypatch):
    send = JobGrid.send_and_receive
    monkeypatch.setattr(JobGrid, "send_and_receive", lambda grid, messages, timeout: send(grid, messages)[1:])
    with pytest.raises(ReplayError, match=r"participation did not.*ended as 'timeout', and the plan has 'ok'"):
        replay(TIMED, **QUICK)


def test_replies_that_no_client_is_seen_to_have_made_verify_nothing(monkeypatch):
    monkeypatch.setattr(builtin, "attach_report", lambda message, reply, context, **values: reply)
    assert replay(TIMED, **QUICK).run.factors == []


def test_each_clients_optimizer_gets_its_multiple_of_the_rate(monkeypatch):
    rates, step = set(), Sgd.step
    monkeypatch.setattr(Sgd, "step", lambda sgd, *given: rates.add(float(sgd.learning_rate)) or step(sgd, *given))
    result = replay(TIMED, **QUICK, run_config="learning-rate=0.004")
    median = np.median([site["learning_rate"] for site in SITES])
    expected = [0.004 * site["learning_rate"] / median for site in SITES]
    assert sorted(rates) == pytest.approx(expected)
    assert [client.learning_rate for client in result.clients] == pytest.approx(expected)


@pytest.mark.parametrize("follows", [True, False])
def test_rates_are_verified_from_round_to_round_when_clients_train_alone(monkeypatch, follows):
    if not follows:
        job = builtin.Job
        monkeypatch.setattr(builtin, "Job", lambda **fields: job(**{**fields, "learning_rate": 0.001}))
    trace = Trace(SITES, [{"round": n, "clients": [{"id": SITES[n % 3]["id"]}]} for n in range(1, 7)])
    run = replay(trace, **QUICK).run
    assert ("learning-rate" in run.factors, "learning-rate" in run.unverified_factors) == (follows, not follows)
