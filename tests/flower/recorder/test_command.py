"""`tracekit record`, against Flower's real simulation and a real SuperLink."""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import tomli_w

from tests.flower.recorder import fleet
from tests.format.test_writer import files_of_at_most
from tracekit import load
from tracekit_flower.engines.superlink import local_superlink
from tracekit_flower.recorder import bundle, command
from tracekit_flower.recorder.flwr_run import Followed
from tracekit_flower.recorder.status import MARK, Status, reporting

EXAMPLE = Path(__file__).parents[3] / "examples" / "sklearn"
HAS_CONFIG_FILE = find_spec("flwr.cli.flower_config") is not None

APP = """
import os, time
from pathlib import Path
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from tracekit_flower import declare

client, server = ClientApp(), ServerApp()

@client.train()
def train(message, context):
    role = context.node_config.get("tracekit-id")
    declare(batch_size=7, labels=[1, 1, 2])
    if role == "raises":
        raise ValueError("/secret/path")
    if role in ("slow", "killed"):
        Path(context.run_config["folder"], role).touch()
        time.sleep(600)
    content = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 3})}
    return Message(RecordDict(content), reply_to=message)

@server.main()
def main(grid, context):
    config = context.run_config
    if config["crash"]:
        raise ValueError("the app's own fault")
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=config["nodes"], min_available_nodes=config["nodes"])
    strategy.start(grid, ArrayRecord([np.zeros(2)]), config["rounds"], timeout=config["timeout"])
"""


def make_app(folder, **settings):
    folder.mkdir()
    (folder / "small.py").write_text(APP)
    config = {"folder": str(folder.parent), "crash": False, "nodes": 2, "rounds": 1, "timeout": 100}
    components = {"serverapp": "small:server", "clientapp": "small:client"}
    app = {"publisher": "tests", "components": components, "config": config, **settings}
    project = {"project": {"name": "small", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project))
    return folder


def connect(app, connection):
    """Older releases read connections from the app."""
    if not HAS_CONFIG_FILE:
        with (app / "pyproject.toml").open("a") as file:
            file.write(
                tomli_w.dumps({"tool": {"flwr": {"federations": {"default": "tracekit", "tracekit": connection}}}})
            )


def simulated(app, nodes):
    connect(app, {"options": {"num-supernodes": nodes}})
    return ["--federation-config", f"num-supernodes={nodes}"] if HAS_CONFIG_FILE else []


def start(folder, environment, *arguments):
    command = [sys.executable, "-m", "tracekit", "record", *arguments]
    with (folder / "log").open("w") as log:
        environment = {**environment, "STARTED_BY": str(folder)}
        return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=log, text=True)


def finish(process, folder):
    """The exit status, the result and the log, once nothing that the command started is left."""
    try:
        out = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    wait_until(lambda: not any(started_by(path, folder) for path in Path("/proc").glob("[0-9]*")), 20)
    return process.returncode, out, (folder / "log").read_text()


def started_by(process, folder):
    try:
        return f"STARTED_BY={folder}\0".encode() in (process / "environ").read_bytes()
    except OSError:
        return False


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_simulation_is_recorded_and_leaves_nothing_behind(tmp_path, environment):
    app = Path(shutil.copytree(EXAMPLE, tmp_path / "my app", ignore=shutil.ignore_patterns("__pycache__")))
    arguments = [*simulated(app, 2), "-c", "num-server-rounds=2 batch-size=50", "--labels", "distinct", "--force"]
    before = contents(app)
    (tmp_path / "out.h5").write_text("an earlier trace")

    code, out, log = finish(start(tmp_path, environment, "my app", "-o", "out.h5", *arguments), tmp_path)

    assert (code, out) == (0, "Recorded 2 rounds of 2 clients in out.h5.\n"), log
    assert contents(app) == before
    assert {path.name for path in tmp_path.iterdir()} == {"my app", "log", "out.h5", "final_model.npz"}
    trace = load(tmp_path / "out.h5")
    found = [(each.id, each.batch_size, each.epochs, each.volume, each.label_counts) for each in trace.clients]
    assert found == [("0", 50, 2, 700, None), ("1", 50, 2, 700, None)]
    assert trace.clients[0].distinct_labels == 5
    assert (trace.run.source, trace.run.finished, trace.run.config["batch-size"]) == ("simulation", True, 50)
    assert trace.curves["central.accuracy"].values[-1] > 0.5


@pytest.mark.slow
def test_a_run_that_fails_is_an_error_and_replaces_nothing(tmp_path, environment):
    app = make_app(tmp_path / "app")
    (tmp_path / "out.h5").write_text("an earlier trace")
    arguments = [*simulated(app, 2), "-c", "crash=true", "-o", "out.h5", "--force"]
    code, out, log = finish(start(tmp_path, environment, "app", *arguments), tmp_path)
    assert (code, out) == (1, ""), log
    assert "the app's own fault" in log and "The run did not finish" in log
    assert (tmp_path / "out.h5").read_text() == "an earlier trace"


@pytest.mark.slow
def test_ctrl_c_ends_a_simulation_and_keeps_its_rounds(tmp_path, environment):
    app = make_app(tmp_path / "app")
    process = start(tmp_path, environment, "app", *simulated(app, 2), "-c", "rounds=100000")
    wait_until(lambda: "[ROUND 3/" in (tmp_path / "log").read_text() or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    code, _, log = finish(process, tmp_path)
    assert code not in (0, None) and re.search(r"trace.h5 holds \d+ round", log)
    trace = load(tmp_path / "trace.h5")
    assert len(trace.rounds) >= 2 and trace.run.finished is False
    assert not list(tmp_path.glob("*.journal"))


@pytest.mark.slow
def test_on_a_real_superlink_each_failure_has_its_status_and_its_id(tmp_path):
    roles = ["fine", "killed", "raises", "slow"]
    app = make_app(tmp_path / "app")
    with local_superlink([{"tracekit-id": role} for role in roles]) as link:
        connect(app, link.connection)
        process = start(tmp_path, link.environment, "app", link.name, "-c", "nodes=4")
        wait_until(lambda: (tmp_path / "killed").exists() or process.poll() is not None)
        os.kill(link.nodes[1].pid, signal.SIGKILL)
        code, _, log = finish(process, tmp_path)

    assert code == 0, log
    trace = load(tmp_path / "trace.h5")
    assert fleet.statuses(trace) == {1: {"fine": "ok", "killed": "lost", "raises": "error", "slow": "timeout"}}
    assert (trace.run.source, trace.ids, trace.clients[0].label_counts) == ("deployment", roles, {"1": 2, "2": 1})
    entry = trace.rounds[0].clients[0]
    assert entry.seconds < entry.round_trip_seconds < trace.rounds[0].seconds - 3
    assert not any(text in str(trace.to_dict()) for text in ("secret", str(tmp_path)))


def test_the_bundle_runs_on_a_node_that_has_only_flower(tmp_path):
    from flwr.cli.build import build

    app = make_app(tmp_path / "app", **{"fab-include": ["small.py"]})
    (app / ".gitignore").write_text("tracekit*\nprobe/\nscratch/\nprivate.py")
    (app / "private.py").touch()
    (app / "data").mkdir()
    (app / "data" / "big.npz").write_text("samples")
    connect(app, {"options": {"num-supernodes": 1}})
    bundle.build(app, tmp_path / "scratch" / "app", {"labels": "distinct"}, {})
    assert (tmp_path / "scratch" / "app" / "data").is_symlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        build(tmp_path / "scratch" / "app")
    zipfile.ZipFile(next(tmp_path.glob("*.fab"))).extractall(tmp_path / "node")
    assert not (tmp_path / "node" / "private.py").exists()

    script = """if True:
        import importlib.util, sys
        sys.path[:] = [path for path in sys.path if not path.endswith("adapters")]
        sys.modules["tracekit"] = None
        assert importlib.util.find_spec("tracekit_flower") is None
        from flwr.app import Context, Message, Metadata, RecordDict, ArrayRecord
        from tracekit_bundle.clientapp import app
        metadata = Metadata(1, "m", 1, 2, "", "", 0.0, 1e10, "train")
        message = Message(metadata=metadata, content=RecordDict({"arrays": ArrayRecord()}))
        print(app(message, Context(1, 2, {"tracekit-id": "n"}, RecordDict(), {})).content["tracekit"]["report"])
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "node", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["id"], report["profile"]["batch_size"], report["profile"]["distinct_labels"]) == ("n", 7, 2)


def test_a_server_on_another_machine_tells_where_the_trace_is(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    app = fleet.server(lambda grid, context: fleet.fedavg(grid, 1))
    fleet.run(reporting(app, path="out.h5", folder=str(tmp_path / "not here")), fleet.message_client())
    last = capsys.readouterr().out.splitlines()[-1]
    assert Status.parse(last.removeprefix(MARK)) == Status(str(tmp_path / "out.h5"), True, None, True, 1, False)
    assert load("out.h5").run.finished


@pytest.fixture
def record_here(cli, tmp_path, monkeypatch):
    """`tracekit record`, with the server's `main` run on the local engine in place of a SuperLink."""
    make_app(tmp_path / "app")

    def record(main, *arguments, client=None):
        def run(app, arguments, scratch):
            server, log = reporting(fleet.server(main), path="", folder=str(scratch)), io.StringIO()
            with contextlib.redirect_stdout(log):
                fleet.run(server, client or fleet.message_client())
            return Followed(status=Status.parse(log.getvalue().rpartition(MARK)[2]))

        monkeypatch.setattr(command, "flwr_run", run)
        return cli("record", "app", *arguments)

    return record


def test_an_unwritable_output_fails_before_the_app_starts(record_here, tmp_path):
    (tmp_path / "file").touch()
    started = []
    outcome = record_here(lambda grid, context: started.append(fleet.fedavg(grid, 1)), "-o", "file/out.h5")
    assert (outcome.code, outcome.out, started) == (1, "", [])
    assert "out.h5: Not a directory. No round was saved." in outcome.err


@pytest.mark.parametrize("case", ["nobody is asked", "only evaluation works"])
def test_a_run_in_which_no_client_trained_is_an_error_and_replaces_nothing(case, record_here, tmp_path):
    (tmp_path / "out.h5").write_text("an earlier trace")
    client = fleet.message_client(lambda *_: 1 / 0)

    def main(grid, context):
        fleet.fedavg(grid, 0 if case == "nobody is asked" else 1)

    outcome = record_here(main, "-o", "out.h5", "--force", client=client)
    assert (outcome.code, outcome.out) == (1, "") and "Error: No client trained" in outcome.err
    assert ("the server asked none to" in outcome.err) == (case == "nobody is asked")
    assert ("Flower's output says why" in outcome.err) != (case == "nobody is asked")
    assert (tmp_path / "out.h5").read_text() == "an earlier trace"


def test_on_a_full_disk_only_the_rounds_that_were_saved_are_counted(record_here, tmp_path, monkeypatch):
    with contextlib.ExitStack() as full:

        def fill(number, arrays):
            if number == 3:
                full.enter_context(files_of_at_most(1))

        complain = command._complain
        monkeypatch.setattr(command, "_complain", lambda *given: (full.close(), complain(*given)))
        outcome = record_here(lambda grid, context: fleet.fedavg(grid, 5, fill))
    assert (outcome.code, outcome.out) == (1, "") and "beside it hold 2 rounds" in outcome.err
    assert [each.round for each in load(tmp_path / "trace.h5").rounds] == [1, 2]


def test_the_default_name_is_the_next_free_one(record_here, tmp_path):
    (tmp_path / "trace.h5").write_text("an earlier trace")
    outcome = record_here(lambda grid, context: fleet.fedavg(grid, 1), "--force")
    assert outcome.out == "Recorded 1 round of 3 clients in trace-2.h5.\n"
    assert (tmp_path / "trace.h5").read_text() == "an earlier trace"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "has no pyproject.toml"),
        (["bare"], "[tool.flwr.app.components]"),
        ([EXAMPLE, "-o", "taken.h5"], "already exists"),
        (["app", "-o", "app/small.py", "--force"], "is an input"),
        ([EXAMPLE, "--labels", "some"], "must be one of"),
        ([EXAMPLE, "--epsilon", "1"], "label list"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_runs(arguments, message, cli, tmp_path):
    (tmp_path / "taken.h5").touch()
    make_app(tmp_path / "app")
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "pyproject.toml").write_text("[project]")
    outcome = cli("record", *arguments)
    assert outcome.code == 2 and message in outcome.err
