import itertools
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from flwr.clientapp import ClientApp

import tracekit
import tracekit_flower
from tests.fleets import CLIENTS, QUICK, fleet, holdings, participants
from tracekit import Trace, TracekitError
from tracekit.errors import ReplayError
from tracekit_flower import deploy, replay
from tracekit_flower.replays import builtin

EVERYONE = ["north", "south", "007"]
EVENTFUL = fleet(["north"], {"north": "error", "south": "ok"}, [], {"south": "timeout", "007": "lost"}, EVERYONE)


def loss(trace):
    return trace.curves["central.loss"].values.tolist()


def test_every_factor_is_met_exactly_through_failures_and_empty_rounds():
    result = replay(EVENTFUL, **QUICK)
    assert holdings(result) == holdings(EVENTFUL)
    assert participants(result) == participants(EVENTFUL)
    assert result.run.factors == ["batch-size", "epochs", "volume", "labels", "participation"]
    assert (result.run.source, result.run.finished, result.run.unverified_factors) == ("replay", True, [])
    assert tracekit.validate(result) == []
    assert loss(result)[2] == loss(result)[3] == loss(result)[4] != loss(result)[5]
    assert {entry.id: entry.steps for entry in result.rounds[5].clients} == {"north": 8, "south": 9, "007": 2}


@pytest.mark.parametrize(
    "only", [names for size in range(4) for names in itertools.combinations(["epochs", "volume", "labels"], size)]
)
def test_clients_do_what_the_dry_run_says(only):
    settings = {"only": only, "rounds": 1, "fraction": 1.0, **QUICK}
    assert holdings(replay(EVENTFUL, **settings)) == holdings(replay(EVENTFUL, dry_run=True, **settings))


def test_one_seed_gives_one_trace_with_any_number_of_workers():
    one, two = (replay(EVENTFUL, **{**QUICK, "workers": workers}) for workers in (1, 2))
    assert tracekit.diff(one, two).same
    assert not tracekit.diff(one, replay(EVENTFUL, seed=7, **QUICK)).same


def test_a_runs_own_seed_reproduces_it_and_the_default_seed_does_not():
    first = replay(fleet(), rounds=3, seed=5, strategy="fedavgm:server_momentum=0.5", **QUICK)
    assert loss(replay(first, seed=5, workers=1)) == loss(first)
    other = replay(first, workers=1)
    assert loss(other)[0] == loss(first)[0]
    assert loss(other)[1:] != loss(first)[1:]


def test_values_that_change_between_rounds_are_followed():
    later = {**CLIENTS[0], "epochs": 2, "volume": 5, "label_counts": {"dog": 5}, "round": 2}
    del later["id"]
    result = replay(fleet(["north"], ["north"], clients=[{**CLIENTS[0], "changes": [later]}]), **QUICK)
    (change,) = result.clients[0].changes
    assert (change.round, change.epochs, change.label_counts) == (2, 2, {"dog": 5})


def test_a_client_without_samples_takes_part_and_leaves_the_model_alone():
    empty = {"id": "empty", "batch_size": 4, "epochs": 1, "volume": 0, "label_counts": {}}
    trace = fleet(["empty"], ["empty", "north"], clients=[CLIENTS[0], empty])
    result = replay(trace, **QUICK)
    assert (holdings(result), participants(result)) == (holdings(trace), participants(trace))
    assert loss(result)[0] == loss(result)[1] != loss(result)[2]
    assert np.isfinite(loss(result)).all()


def test_a_factor_that_no_client_got_to_show_is_unverified(caplog):
    result = replay(fleet({"north": "error"}), only="epochs,participation", **QUICK)
    assert (result.run.factors, result.run.unverified_factors) == (["participation"], ["epochs"])
    assert "No client with samples got to train, so these are unverified: epochs." in caplog.text


def test_a_strategy_that_needs_more_clients_than_a_round_has_says_so(caplog):
    result = replay(fleet(["north"], ["south"]), strategy="bulyan", **QUICK)
    assert len(set(loss(result))) == 1
    assert caplog.text.count("bulyan leaves the model as it is in rounds such as 1, with only 1 client.") == 1


def test_a_trainer_that_ignores_the_plan_is_caught_in_the_first_round(monkeypatch, tmp_path):
    train = builtin.train
    monkeypatch.setattr(builtin, "train", lambda setup, jobs: train(setup, [replace(job, epochs=5) for job in jobs]))
    with pytest.raises(ReplayError, match="epochs did not take effect: in round 1, client north"):
        replay(EVENTFUL, tmp_path / "out.h5", **QUICK)
    run = tracekit.load(tmp_path / "out.h5").run
    assert run.finished is False
    assert "epochs" not in run.factors


def test_clients_evaluate_on_their_own_mix_when_asked():
    result = replay(fleet(EVERYONE), run_config="fraction-evaluate=1", **QUICK)
    assert participants(result, "evaluate") == [dict.fromkeys(EVERYONE, "ok")]
    assert set(result.clients[0].eval_label_counts) == {"cat", "dog"}
    assert 0 <= result.rounds[1].metrics.evaluate["accuracy"] <= 1


def test_the_clock_follows_recorded_speeds_and_a_deadline_drops_stragglers():
    seconds = {"north": 1.0, "south": 30.0, "007": 2.0}
    rows = [{"id": name, "seconds": time, "round_trip_seconds": time} for name, time in seconds.items()]
    trace = Trace(CLIENTS, [{"round": 1, "clients": rows}])
    timed = replay(trace, **QUICK).rounds[1]
    assert {entry.id: entry.simulated_seconds for entry in timed.clients} == pytest.approx(seconds)
    assert timed.simulated_seconds == pytest.approx(30)
    hurried = replay(trace, deadline=5, **QUICK)
    assert participants(hurried) == [{"north": "ok", "south": "timeout", "007": "ok"}]
    assert hurried.rounds[1].simulated_seconds == pytest.approx(5)


def test_fedprox_is_fedavg_at_zero_and_pulls_back_above():
    plain, zero, strong = (
        replay(fleet(EVERYONE), strategy=name, **QUICK) for name in ("fedavg", "fedprox:mu=0", "fedprox:mu=50")
    )
    assert loss(zero) == loss(plain)
    assert strong.rounds[1].update_norm < plain.rounds[1].update_norm


@pytest.mark.parametrize(
    "name",
    [
        "fedadam",
        "fedadagrad",
        "fedyogi",
        "fedavgm",
        "fedmedian",
        "fedtrimmedavg",
        "krum",
        "multikrum",
        "bulyan",
        "qfedavg",
    ],
)
def test_flowers_strategies_follow_the_recorded_participation(name):
    result = replay(EVENTFUL, strategy=name, **QUICK)
    assert participants(result) == participants(EVENTFUL)
    assert result.run.strategy.lower() == name
    assert loss(result)[-1] != loss(result)[0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"strategy": "fedbest"}, "no strategy 'fedbest'"),
        ({"strategy": "fedprox"}, "fedprox:mu=0.1"),
        ({"strategy": "fedadam:eta=fast"}, "eta: Input should be a valid number"),
        ({"strategy": "fedavg:fraction_train=0.1"}, "no option 'fraction_train'"),
        ({"run_config": "lr=0.1"}, "no run-config key 'lr'"),
        ({"run_config": "momentum=-1"}, "from 0 to 1"),
        ({"node_config": "a=1"}, "needs --app"),
        ({"engine": "grpc"}, "local or flower"),
        ({"only": "timing"}, "the trace has no"),
    ],
)
def test_a_wrong_call_names_its_cause_and_leaves_the_old_output(settings, cause, tmp_path):
    (tmp_path / "out.h5").write_text("precious")
    with pytest.raises(TracekitError, match=cause):
        replay(EVENTFUL, tmp_path / "out.h5", force=True, **QUICK, **settings)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_an_existing_output_is_replaced_only_by_force(tmp_path):
    path = tmp_path / "out.h5"
    path.write_text("precious")
    with pytest.raises(TracekitError, match="--force"):
        replay(EVENTFUL, path, **QUICK)
    result = replay(EVENTFUL, path, force=True, **QUICK)
    assert list(tmp_path.iterdir()) == [path]
    assert tracekit.load(path) == result


def test_a_second_round_takes_no_more_memory_than_the_first():
    crowd = tracekit.synth(clients=200, samples=400)

    def peak(rounds):
        tracemalloc.start()
        try:
            replay(crowd, rounds=rounds, fraction=1.0, epochs=1, **QUICK)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    replay(crowd, rounds=0, **QUICK)
    assert peak(2) < 1.4 * peak(1)


def test_a_file_that_takes_the_outputs_name_during_the_start_is_kept(tmp_path):
    path = tmp_path / "out.h5"

    result = replay(EVENTFUL, path, on_start=lambda _: path.write_text("another's"), **QUICK)

    assert path.read_text() == "another's"
    assert tracekit.load(tmp_path / "out-2.h5").run == result.run


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replay(EVENTFUL, round=3), "no argument 'round'. Did you mean 'rounds'"),
        (lambda: replay(EVENTFUL, rounds="3"), "rounds must be a whole number"),
        (lambda: replay(EVENTFUL, run_config=3), "run_config must be"),
        (lambda: replay(EVENTFUL, allow_write="."), "--allow-write is for an app"),
        (lambda: replay(3), "trace must be"),
        (lambda: replay("missing.h5"), "missing.h5"),
        (lambda: replay(EVENTFUL, "/dev/null/out.h5"), "Cannot write /dev/null/out.h5"),
        (lambda: deploy(EVENTFUL, app="my-app"), "no argument 'app'"),
        (lambda: tracekit_flower.record(3), "Cannot record 3"),
        (lambda: tracekit_flower.record(ClientApp(), labels="all"), "labels"),
        (lambda: tracekit_flower.assignment(None), "takes the Context"),
        (lambda: tracekit.plan(EVENTFUL).assignment(99, 1), "position can be at most"),
        (lambda: tracekit.plan(EVENTFUL).turns(1, "training"), "not 'training'"),
        (lambda: tracekit.load(3), "path must be"),
        (lambda: tracekit.save(EVENTFUL, "/dev/null/out.h5"), "Not a directory"),
        (lambda: tracekit.report(EVENTFUL, figure="plots"), "Did you mean 'figures'"),
    ],
)
def test_a_wrong_call_is_a_tracekit_error(call, message):
    with pytest.raises(TracekitError, match=message):
        call()
