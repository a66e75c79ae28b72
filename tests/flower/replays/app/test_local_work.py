"""Loops other than `for epoch: for batch`, judged by the app's own log of its steps."""

import json
from collections import defaultdict
from textwrap import dedent, indent

import pytest

from tests.flower.replays.app.building import CLIENTS, CONFIG, FLEET, build, replay_app
from tests.flower.replays.app.test_trial import forecast
from tracekit import Trace
from tracekit.errors import ReplayError

CLIENT = """
import copy, itertools, random

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from .task import *

app = ClientApp()
kept = {}

@app.train()
def train(message, context):
    model, config, steps, notes = Net(), context.run_config, [], {}
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    loader, validation = load_data(context)
    weight, site = len(loader.dataset), context.node_config["partition-id"]
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(batch, optimizer=sgd, model=model, name="shared"):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0][:, 1:]), batch[1]).backward()
        optimizer.step()
        steps.append((name, batch[0][:, 0].long().tolist()))

LOOP
    with open("log.jsonl", "a") as file:
        print(json.dumps([message.content["config"]["server-round"], site, steps, notes]), file=file)
    metrics = MetricRecord({"num-examples": weight})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)
"""
LOOPS = {
    "plain": """
        for _ in range(config["local-epochs"]):
            for batch in loader:
                step(batch)
    """,
    "ditto": """
        personal = copy.deepcopy(model)
        own = torch.optim.SGD(personal.parameters(), lr=0.1)
        for arguments in ((), (own, personal, "personal")):
            for _ in range(config["local-epochs"]):
                for batch in loader:
                    step(batch, *arguments)
    """,
    "apfl": """
        personal = copy.deepcopy(model)
        own = torch.optim.SGD(personal.parameters(), lr=0.1)
        for _ in range(config["local-epochs"]):
            for batch in loader:
                step(batch)
                step(batch, own, personal, "personal")
    """,
    "head and body": """
        for name, part, key in (("head", model.bias, "head-epochs"), ("body", model.weight, "local-epochs")):
            optimizer = torch.optim.SGD([part], lr=0.1)
            for _ in range(config[key]):
                for batch in loader:
                    step(batch, optimizer, name=name)
    """,
    "head and body, one optimizer": """
        for epoch in range(config["head-epochs"] + config["local-epochs"]):
            for batch in loader:
                step(batch, name="head" if epoch < config["head-epochs"] else "body")
    """,
    "gan": """
        generator = Net()
        own = torch.optim.Adam(generator.parameters())
        for _ in range(config["local-epochs"]):
            for number, batch in enumerate(loader):
                step(batch)
                if number % 2:
                    step(batch, own, generator, "generator")
    """,
    "steps an epoch": """
        for _ in range(config["local-epochs"]):
            for number, batch in enumerate(loader):
                if number == 2:
                    break
                step(batch)
    """,
    "cycle": """
        for batch in itertools.islice(itertools.cycle(loader), 9):
            step(batch)
    """,
    "kept iterator": """
        batches = kept.setdefault(site, (batch for _ in itertools.count() for batch in loader))
        for _ in range(3):
            step(next(batches))
    """,
    "own epochs": """
        for _ in range(1 + site):
            for batch in loader:
                step(batch)
    """,
    "early stopping": """
        notes["limit"] = config["local-epochs"]
        for _ in range(config["local-epochs"]):
            for batch in loader:
                step(batch)
            if random.random() < 0.5:
                break
    """,
    "stragglers": """
        notes["limit"] = config["local-epochs"]
        epochs = random.randint(1, config["local-epochs"])
        for _ in range(epochs):
            for batch in loader:
                step(batch)
    """,
    "one pass": """
        next(iter(loader))
        weight = 0
        for batch in loader:
            step(batch)
            weight += len(batch[1])
        notes["lengths"] = [len(loader)]
        with torch.no_grad():
            notes["scored"] = [sum(1 for _ in loader), len(loader)]
    """,
    "two passes": """
        notes["lengths"] = []
        for _ in range(2):
            weight = 0
            for batch in loader:
                step(batch)
                weight += len(batch[1])
            notes["lengths"].append(len(loader))
    """,
}
SITES = [
    {"id": "0", "batch_size": 8, "volume": 37, "label_counts": {"0": 27, "1": 10}},
    {"id": "1", "batch_size": 8, "volume": 22, "label_counts": {"1": 2, "2": 20}},
]
BATCHES = [8, 3, 4]
"""Of a pass of each of `CLIENTS`."""
SETTINGS = {**CONFIG, "local-epochs": 2, "head-epochs": 3, "batch-size": 8}


def build_loop(tmp_path, loop, **config):
    client = CLIENT.replace("LOOP", indent(dedent(LOOPS.get(loop, loop)), "    "))
    return build(tmp_path / "app", client=client, config={**SETTINGS, **config})


def turns(files):
    """By round and site: the steps, each a name and its samples, and the app's notes."""
    entries = sorted(map(json.loads, (files / "log.jsonl").read_text().splitlines()), key=lambda entry: entry[:2])
    return [entry[2:] for entry in entries]


def work(files):
    """For each turn, the steps of each model."""
    counts = []
    for steps, _ in turns(files):
        counts.append(defaultdict(int))
        for name, _ in steps:
            counts[-1][name] += 1
    return counts


def record(tmp_path, rounds=2, **config):
    """A run in which the app decides all but its samples, as the recording of a deployment."""
    run, files = replay_app(tmp_path, Trace(SITES), name="recorded", rounds=rounds)
    about = {"source": "deployment", "workload": "my-app", "config": {**SETTINGS, **config}}
    return Trace(list(run.clients), list(run.rounds), about), files


def slow(*loops):
    return [pytest.param(loop, marks=pytest.mark.slow) for loop in loops]


@pytest.mark.parametrize(
    "loop",
    [
        "head and body",
        *slow("steps an epoch"),
        *slow("ditto", "apfl", "head and body, one optimizer", "gan", "cycle", "kept iterator", "own epochs"),
    ],
)
def test_an_app_takes_the_steps_of_its_own_recording(tmp_path, loop):
    build_loop(tmp_path, loop)
    trace, recorded = record(tmp_path)

    result, files = replay_app(tmp_path, trace)

    assert work(files) == work(recorded)
    assert "epochs" in result.run.factors


@pytest.mark.slow
def test_a_trace_that_counts_both_models_passes_is_not_replayed_twice_over(tmp_path):
    build_loop(tmp_path, "ditto")
    clients = [{**site, "epochs": 4, "origins": {"epochs": "inferred"}} for site in SITES]
    rounds = [{"round": 1, "clients": [{"id": "0", "steps": 10}, {"id": "1", "steps": 6}]}]

    _, files = replay_app(tmp_path, Trace(clients, rounds))

    assert work(files) == [{"shared": 10, "personal": 10}, {"shared": 6, "personal": 6}]


@pytest.mark.parametrize("loop", slow("early stopping", "stragglers"))
def test_an_app_that_decides_keeps_its_recorded_limit_and_that_is_said_once(tmp_path, loop, caplog):
    app = build_loop(tmp_path, loop, **{"local-epochs": 5})
    trace, _ = record(tmp_path, rounds=3, **{"local-epochs": 5})
    (app / "pyproject.toml").write_text((app / "pyproject.toml").read_text().replace("epochs = 5", "epochs = 1"))
    caplog.clear()

    result, files = replay_app(tmp_path, trace, seed=7)

    assert [notes["limit"] for _, notes in turns(files)] == [5] * 6
    assert result.run.finished
    assert "epochs" in result.run.unverified_factors
    assert caplog.text.count("The app itself decides how long it trains") == 1


@pytest.mark.parametrize("loop", slow("early stopping", "stragglers"))
def test_a_tables_epochs_are_the_limit_of_an_app_that_decides(tmp_path, loop):
    build_loop(tmp_path, loop)

    result, files = replay_app(tmp_path, rounds=4)

    assert [notes["limit"] for _, notes in turns(files)] == [1, 3, 2] * 4
    assert "epochs" in result.run.unverified_factors


@pytest.mark.parametrize("loop", ["one pass", "two passes"])
def test_an_app_without_an_epochs_key_follows_a_tables_epochs(tmp_path, loop):
    build_loop(tmp_path, loop)

    result, files = replay_app(tmp_path, FLEET)

    for client, batches, (steps, notes) in zip(CLIENTS * 2, BATCHES * 2, turns(files), strict=True):
        samples = [sample for _, batch in steps for sample in batch]
        assert len(steps) == client["epochs"] * batches == sum(notes["lengths"])
        assert {samples.count(sample) for sample in samples} == {client["epochs"]}
        assert notes.get("scored", [batches] * 2) == [batches] * 2
    assert [turn.weight for turn in result.rounds[-1].clients if turn.phase == "train"] == [60, 41, 19]
    assert {"epochs", "volume", "labels", "batch-size"} <= set(result.run.factors)


@pytest.mark.slow
def test_finding_the_number_of_passes_leaves_nothing_at_an_allowed_path(tmp_path):
    outside = tmp_path / "state"
    outside.mkdir()
    build_loop(tmp_path, LOOPS["one pass"] + f"\n        Path({str(outside)!r}, f'{{site}}-{{len(steps)}}').touch()\n")

    replay_app(tmp_path, rounds=1, allow_write=[outside])

    assert sorted(path.name for path in outside.iterdir()) == ["0-8", "1-9", "2-8"]


@pytest.mark.slow
def test_a_tables_epochs_are_never_verified_in_an_app_with_a_fixed_number_of_steps(tmp_path):
    build_loop(tmp_path, "cycle")

    result, files = replay_app(tmp_path)

    assert work(files) == [{"shared": 9}] * 6
    assert "epochs" in result.run.unverified_factors


@pytest.mark.parametrize("loop", slow("plain", "two passes"))
def test_an_app_that_goes_by_epochs_follows_another_apps_caps(tmp_path, loop):
    build_loop(tmp_path, loop)
    clients = [{**site, "epochs": 1, "origins": {"epochs": "partial"}} for site in SITES]
    rounds = [{"round": 1, "clients": [{"id": "0", "steps": 2}, {"id": "1", "steps": 7}]}]

    result, files = replay_app(tmp_path, Trace(clients, rounds))

    assert work(files) == [{"shared": 2}, {"shared": 7}]
    assert "epochs" in result.run.factors


OPACUS = """
    from opacus import PrivacyEngine
    private, optimizer, loader = PrivacyEngine().make_private(
        module=model, optimizer=sgd, data_loader=loader, noise_multiplier=1.0, max_grad_norm=1.0
    )
    notes["rate"] = loader.sample_rate
    for _ in range(EPOCHS):
        for batch in loader:
            step(batch, optimizer, private)
"""


@pytest.mark.slow
@pytest.mark.parametrize("epochs", ['config["local-epochs"]', "1"])
def test_opacus_keeps_its_steps_and_its_sampling_rate(tmp_path, epochs):
    build_loop(tmp_path, OPACUS.replace("EPOCHS", epochs))
    # At batch size 16, 37 samples are 3 batches of 12 on average. At batch size 12 they would be 4.
    clients = [{**SITES[0], "batch_size": 12, "epochs": 2}]

    result, files = replay_app(tmp_path, Trace(clients, [{"round": 1, "clients": [{"id": "0", "steps": 6}]}]))

    assert [(len(steps), notes["rate"]) for steps, notes in turns(files)] == [(6, 1 / 3)]
    assert {"batch-size", "epochs"} <= set(result.run.factors)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "result", "words"),
    [("one pass", "follows", "the passes over the DataLoader"), ("cycle", "cannot be observed", "itself decides")],
)
def test_a_dry_run_tells_the_means(tmp_path, loop, result, words):
    build_loop(tmp_path, loop)

    found = forecast(tmp_path)["epochs"]

    assert (found.result, words in str(found)) == (result, True)


@pytest.mark.slow
def test_an_app_that_has_no_way_to_stop_early_must_follow_its_key(tmp_path):
    build_loop(tmp_path, LOOPS["plain"].replace('config["local-epochs"]', 'min(config["local-epochs"], 2)'))

    with pytest.raises(ReplayError, match="epochs did not take effect"):
        replay_app(tmp_path)


@pytest.mark.slow
def test_passes_are_steered_in_an_app_that_keeps_its_own_data(tmp_path):
    build_loop(tmp_path, "one pass")

    result, files = replay_app(tmp_path, Trace([{"id": "0", "epochs": 1}, {"id": "1", "epochs": 3}]), rounds=1)

    assert work(files) == [{"shared": 45}, {"shared": 135}]
    assert result.run.factors == ["epochs"]
