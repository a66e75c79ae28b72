import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.flower.replays.app import building
from tracekit import Trace, TracekitError, diff, load, save, synth, validate
from tracekit_flower import replay
from tracekit_flower.replays.preparation import prepare
from tracekit_flower.replays.settings import Settings
from tracekit_flower.studies import study
from tracekit_flower.studies.keys import workload_key

SKEWED = synth(4, 0.01, 320, 4, seed=2)
QUICK = {"workers": 1, "report": False}
APP = """
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from tracekit_flower import assignment

server, client = ServerApp(), ClientApp()

@server.main()
def main(grid, context):
    FedAvg().start(grid, ArrayRecord([np.zeros(3)]), context.run_config["num-server-rounds"])

def work(context):
    labels = np.load(context.run_config["data-path"])
    return labels, assignment(context, labels=labels, eval_labels=labels)

@client.train()
def train(message, context):
    labels, given = work(context)
    if context.run_config["step"] < 0:
        raise ValueError("a negative step")
    mix = np.bincount(labels[given.indices], minlength=3) / len(given.indices)
    old = message.content["arrays"].to_numpy_ndarrays()[0]
    arrays = ArrayRecord([old + context.run_config["step"] * (mix - old)])
    metrics = MetricRecord({"num-examples": len(given.indices)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

@client.evaluate()
def evaluate(message, context):
    labels, given = work(context)
    score = message.content["arrays"].to_numpy_ndarrays()[0][labels[given.eval_indices]]
    metrics = MetricRecord({"num-examples": len(score), "eval_acc": float(score.mean())})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
"""
PROJECT = """
[project]
name = "mixes"
version = "1.0"
[tool.flwr.app.components]
serverapp = "mixes:server"
clientapp = "mixes:client"
[tool.flwr.app.config]
num-server-rounds = 2
step = 0.5
data-path = "{data}"
"""


@pytest.fixture(scope="module", autouse=True)
def steady_seeds():
    """A study's seeds follow its trace's fingerprint, clocks included, so they would differ in each test run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tracekit_flower.studies.design.fingerprint", lambda trace: repr(trace.ids))
        yield


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A run of a very skewed fleet whose clients all have one batch size."""
    clients = [
        client.model_copy(update={"batch_size": 8, "epochs": 1 + k % 2}) for k, client in enumerate(SKEWED.clients)
    ]
    path = tmp_path_factory.mktemp("recorded") / "run.h5"
    replay(Trace(clients), path, model="mlp", rounds=4, workers=1, run_config="learning-rate=0.01", exclude="volume")
    return path


@pytest.fixture(scope="module")
def finished(recorded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("studies") / "study"
    return folder, study(recorded, folder, seeds=3, workers=2)


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished[0], tmp_path / "copy"))


@pytest.fixture
def app(tmp_path):
    np.save(tmp_path / "labels.npy", np.arange(600) % 3)
    (folder := tmp_path / "app").mkdir()
    (folder / "mixes.py").write_text(APP)
    (folder / "pyproject.toml").write_text(PROJECT.format(data=tmp_path / "labels.npy"))
    return folder


def runs_made(*arguments, **options):
    states = []
    found = study(*arguments, on_progress=states.append, **QUICK | options)
    assert states[-1].runs_done == states[-1].runs
    return states[-1].runs, found


def test_a_study_ranks_labels_first_on_a_skewed_fleet(finished):
    folder, found = finished
    assert json.loads((folder / "study.json").read_text()) == found
    assert (found["metric"], found["reference"]["kind"], found["ranking"][0]) == ("central.accuracy", "trace", "labels")
    assert found["arms"]["everything"]["mse_by_run"] < found["arms"]["blind"]["mse_by_run"] / 5
    assert "Record the label counts" in (folder / "report.html").read_text()
    assert (folder / "figures" / "ranking.pdf").is_file()


def test_each_run_is_an_ordinary_trace_with_its_arms_factors_and_its_pairs_seed(finished, recorded):
    folder, found = finished
    source = load(recorded)
    runs = {name: [load(folder / path) for path in arm["runs"]] for name, arm in found["arms"].items()}
    assert runs.pop("reference") == [source]
    assert [finding for each in runs.values() for run in each for finding in validate(run)] == []
    (seeds,) = {tuple(run.run.seed for run in each) for each in runs.values()}
    assert len({*seeds, source.run.seed}) == 4
    for name, each in runs.items():
        assert all((run.run.model_seed == source.run.model_seed) == (name != "fresh-start") for run in each)
    assert runs["blind"][0].run.factors == []
    assert runs["without-labels"][0].run.factors == ["batch-size", "epochs", "volume", "participation"]


def test_the_table_has_each_runs_mse_as_diff_gives_it(finished, recorded):
    folder, found = finished
    rows = list(csv.DictReader((folder / "runs.csv").read_text().splitlines()))
    assert len(rows) == 3 * len(found["arms"])
    for row in rows[::7]:
        assert float(row["mse"]) == diff(recorded, folder / row["run"]).metrics["central.accuracy"].mse


def test_arms_with_the_same_plan_share_their_runs(finished):
    arms, effects = finished[1]["arms"], finished[1]["effects"]
    assert arms["without-batch-size"]["runs"] == arms["everything"]["runs"] != arms["without-epochs"]["runs"]
    assert (effects["batch-size"]["mean"], effects["batch-size"]["within_noise"]) == (0, True)


def test_only_runs_that_are_missing_unfinished_or_damaged_are_made_again(finished, copy, recorded):
    gone, damaged, unfinished = (copy / path for path in finished[1]["arms"]["blind"]["runs"])
    gone.unlink()
    damaged.write_bytes(damaged.read_bytes()[:500])
    whole = load(unfinished)
    save(
        Trace(whole.client_table, whole.rounds[:2], whole.run.model_copy(update={"finished": False})),
        unfinished,
        force=True,
    )
    # The first study had two workers and this has one, and their results are the same.
    assert runs_made(recorded, copy, seeds=3) == (3, finished[1])
    assert not (copy / "earlier").exists()


def test_more_seeds_add_to_the_runs_and_the_earlier_results_are_kept(finished, copy, recorded):
    assert runs_made(recorded, copy, seeds=4, arms="blind")[0] == 1
    assert json.loads((copy / "earlier" / "study.json").read_text()) == finished[1]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"rounds": 2}, None),
        ({"epochs": 3}, None),
        ({"seed": 1}, None),
        ({"scale": 0.5}, "with --scale, the replays are not"),
        ({"run_config": "momentum=0.5"}, "with --run-config"),
        ({"strategy": "fedprox:mu=1"}, "with --strategy"),
        ({"model": "cnn", "rounds": 1, "scale": 0.1}, "the models differ (mlp and cnn)"),
        ({"metric": "evaluate.loss"}, "no curve of evaluate.loss"),
    ],
)
def test_other_settings_reuse_nothing_and_may_need_a_replay_as_reference(copy, recorded, options, reason):
    made, found = runs_made(recorded, copy, seeds=1, arms="blind", **options)
    assert (made, found["reference"]["kind"]) == ((2, "replay") if reason else (1, "trace"))
    if reason:
        assert reason in found["reference"]["reason"]
        reference, blind = (load(copy / found["arms"][name]["runs"][0]).run for name in ("reference", "blind"))
        assert (len(reference.factors), reference.model_seed) == (5, blind.model_seed)
        assert reference.seed != blind.seed


def test_an_interrupted_study_takes_up_the_rest(recorded, tmp_path):
    def interrupt(progress):
        if progress.runs_done == 1 and progress.rounds_done == 6:
            assert progress.seconds_left == pytest.approx(progress.seconds)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        study(recorded, tmp_path, seeds=3, arms="blind", on_progress=interrupt, **QUICK)
    assert runs_made(recorded, tmp_path, seeds=3, arms="blind")[0] == 2
    assert len(list((tmp_path / "runs").iterdir())) == 3


def test_several_traces_make_the_pairs_between_them(tmp_path):
    traces = [synth(3, samples=60, classes=3, seed=seed) for seed in range(3)]
    found = study(traces, tmp_path, arms="without-labels", rounds=1, model="mlp", **QUICK)
    assert (found["effects"]["labels"]["pairs"], len(found["traces"])) == (6, 3)
    assert found["reference"] == {"kind": "replay", "reason": "the trace has no curve of central.accuracy"}


def test_the_command_says_which_setting_wins(cli, recorded):
    varied = ["--vary", "learning-rate=0,0.01", "--seeds", 3, "--fraction", 1, "--workers", 1, "--no-report"]
    ran = cli("study", recorded, "-o", "s", *varied)
    assert ran.code == 0
    assert "Overall, learning-rate=0.01 beats learning-rate=0" in ran.out
    assert "For the worst client" in ran.out
    assert "1 of 6 runs done, about" in ran.err
    found = json.loads(cli("study", recorded, "-o", "s", *varied, "--json").out)
    last = [load(Path("s", path)).rounds[-1].clients for arm in found["arms"].values() for path in arm["runs"]]
    worst = [min(row.metrics["accuracy"] for row in rows if row.phase == "evaluate") for rows in last]
    assert found["vary"]["comparisons"][1]["mean"] == pytest.approx(np.mean(worst[3:]) - np.mean(worst[:3]))


def test_the_command_prints_the_table_and_the_ranking(cli, copy, recorded):
    ran = cli("study", recorded, "-o", copy, "--seeds", 3, "--no-report")
    assert (ran.code, "0 to go" in ran.err) == (0, True)
    assert all(text in ran.out for text in ("Recorded run", "Algorithm 1", "within noise", "Record the label counts"))


def test_strategies_that_are_the_same_show_no_difference(recorded, tmp_path):
    found = study(recorded, tmp_path, vary="strategy=fedavg,fedprox:mu=0", seeds=3, rounds=1, **QUICK)
    assert [(each["mean"], each["detectable"]) for each in found["vary"]["comparisons"]] == [(0, False)] * 2
    assert "no detectable difference" in found["conclusions"][0]
    assert "ran the same thing" in found["conclusions"][0]


@pytest.mark.parametrize(
    "vary",
    ["epochs=none,4", "batch-size=32,none", "strategy=none,FedAvg", "learning-rate=0.01,1e-2", "fraction=0.5,0.51"],
)
def test_values_that_would_all_run_the_same_thing_are_refused(vary, tmp_path):
    fleet = Trace([{"id": name, "label_counts": {"x": 5, "y": 5}} for name in "ab"])
    with pytest.raises(TracekitError, match="would run the same thing"):
        study(fleet, tmp_path / "s", vary=vary, model="mlp", rounds=1, seeds=1, **QUICK)
    assert not (tmp_path / "s").exists()


def with_epochs(app):
    """Let the app's step grow with its epochs, of which it has 1."""
    step = 'context.run_config["step"] * '
    (app / "mixes.py").write_text(APP.replace(step, f'{step}context.run_config["local-epochs"] / 4 * '))
    with (app / "pyproject.toml").open("a") as project:
        project.write("local-epochs = 1\n")
    return app


def test_an_app_that_keeps_its_own_epochs_is_not_taken_to_run_the_default(app, tmp_path):
    fleet = Trace([{"id": name, "label_counts": {"0": 20}} for name in "ab"])
    made, found = runs_made(fleet, tmp_path / "s", app=with_epochs(app), vary="epochs=none,4", seeds=1, rounds=1)
    assert made == 2
    assert found["vary"]["comparisons"][0]["mean"] == pytest.approx(0.5 - 0.125)


def test_a_key_that_the_replay_sets_itself_cannot_be_varied(app, tmp_path):
    with pytest.raises(TracekitError, match="the replay sets that key itself"):
        study(synth(3, 0.1, 90, 3), tmp_path / "s", app=with_epochs(app), vary="local-epochs=1,4", seeds=1, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 0}, "--seeds must be"),
        ({"rounds": 0}, "at least one round"),
        ({"only": "none"}, "no factor to study"),
        ({"deadline": 5, "exclude": "timing"}, "--deadline needs the factor timing"),
        ({"vary": "strategy=fedavg,fedbest"}, "no strategy 'fedbest'"),
        ({"vary": "speed=1,2"}, "no run-config key 'speed'"),
        ({"vary": "epochs=1,many"}, "'many' is not a whole number"),
        ({"vary": "epochs=1,2", "epochs": 3}, "contradict"),
        ({"vary": "epochs=1,2", "arms": "blind"}, "each value is an arm"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_written(recorded, tmp_path, options, message):
    with pytest.raises(TracekitError, match=message):
        study(recorded, tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()


def test_traces_that_cannot_be_averaged_are_refused(recorded, tmp_path):
    with pytest.raises(TracekitError, match="are the same"):
        study([recorded, recorded], tmp_path)
    with pytest.raises(TracekitError, match="cnn on synthetic and mlp on synthetic"):
        study([recorded, SKEWED], tmp_path, seeds=1, arms="blind")


def test_a_folder_that_holds_other_things_is_left_alone(recorded, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(TracekitError, match="holds other things"):
        study(recorded, tmp_path)
    study(recorded, tmp_path, seeds=1, arms="blind", force=True, **QUICK)
    assert (tmp_path / "earlier" / "report.html").read_text() == "mine"


def test_an_app_is_studied_on_its_federated_metric_and_a_change_to_it_or_its_data_is_noticed(app, tmp_path):
    fleet, options = synth(3, 0.1, 90, 3), {"app": app, "seeds": 1, "arms": "blind"}
    made, found = runs_made(fleet, app / "study", workers=2, **options)
    assert (made, found["metric"]) == (2, "evaluate.eval_acc")
    assert runs_made(fleet, app / "study", **options)[0] == 0

    def runs_to_make():
        def stop(progress):
            raise KeyboardInterrupt(progress.runs)

        with pytest.raises(KeyboardInterrupt) as stopped:
            study(fleet, app / "study", on_progress=stop, **options)
        return stopped.value.args[0]

    (app / "mixes.py").write_text(APP.replace("np.zeros", "np.ones"))
    assert runs_to_make() == 1
    (app / "mixes.py").write_text(APP)
    assert runs_to_make() == 0
    np.save(tmp_path / "labels.npy", np.arange(600) // 200)
    assert runs_to_make() == 1


def test_a_change_to_data_that_no_config_names_gives_runs_another_key(tmp_path):
    path, (x, y) = tmp_path / "elsewhere.npz", building.points()
    data = building.edited(building.PLAIN_DATA, 'context.run_config["data-path"]', repr(str(path)))
    settings, keys = Settings(app=building.build(tmp_path / "my-app", data=data)), []
    for samples in (x, x, x / 2):
        np.savez(path, x=samples, y=y)
        keys.append(workload_key(settings, prepare(building.FLEET, settings)))

    assert keys[0] == keys[1] != keys[2]


def test_a_folder_in_which_a_study_is_running_is_refused(recorded, tmp_path):
    def start_another(progress):
        study(recorded, tmp_path / "study", arms="blind")

    with pytest.raises(TracekitError, match="Another study is running"):
        study(recorded, tmp_path / "study", arms="blind", on_progress=start_another)
