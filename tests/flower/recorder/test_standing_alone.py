"""A copy of the server half records with nothing but Flower, and its records are all that a trace needs."""

import ast
import json
import subprocess
import sys

import pytest

from tests.flower.recorder import fleet
from tracekit_flower import record
from tracekit_flower.recorder import bundle
from tracekit_flower.recorder.server.recorder import Recorder, ServerOptions
from tracekit_flower.recorder.sink import Sink

RUN = """
import json
from types import SimpleNamespace
import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from tracekit_flower import compat
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.recorder.client import declare, record_client
from tracekit_flower.recorder.server.recorder import Recorder, ServerOptions

app = ClientApp()

@app.train()
def train(message, context):
    declare(batch_size=context.node_id, label_counts=dict(cat=3, dog=context.node_id))
    arrays = ArrayRecord([message.content["arrays"].to_numpy_ndarrays()[0] + context.node_id / 8])
    metrics = MetricRecord({"num-examples": 3 + context.node_id, "loss": 0.5})
    return Message(RecordDict(dict(arrays=arrays, metrics=metrics)), reply_to=message)

class Direct(GridWrapper):
    def __init__(self):
        self.inner, self.client = SimpleNamespace(pull_messages=None), record_client(app)
        self.contexts = {n: Context(1, n, {"tracekit-id": f"site{n}"}, RecordDict(), {}) for n in (2, 3)}
    def get_node_ids(self):
        return [2, 3]
    def send_and_receive(self, messages, *, timeout=None):
        for message in messages:
            compat.stamp(message)
        return [self.client(message, self.contexts[message.metadata.dst_node_id]) for message in messages]

def run(emit):
    options, config = ServerOptions(), dict(token="s3cret", lr=0.1)
    with compat.server_identity(), Recorder(emit, options.describe(False, config, "app")) as recorder:
        recorder.respect_privacy(options, config)
        central = lambda number, arrays: MetricRecord(dict(score=number / 2))
        FedAvg(fraction_evaluate=0).start(recorder.grid(Direct()), ArrayRecord([np.ones(9)]), 2, evaluate_fn=central)
"""
ONLY_FLOWER = """
import sys
sys.modules.update(dict.fromkeys(["tracekit", "tracekit_flower", "h5py"]))
import flwr.client, flwr.server.workflow, flwr.serverapp.strategy
# Some releases of Flower import pydantic themselves, so it is barred only from here on.
sys.modules.update(dict.fromkeys(["pydantic", *(name for name in sys.modules if name.startswith("pydantic."))]))
"""


@pytest.fixture
def copy(tmp_path):
    """Both halves, as a bundle would hold them."""
    bundle.vendor(["tracekit_flower.recorder.client", Recorder.__module__], tmp_path / "vendored")
    return tmp_path / "vendored"


def without_times(value):
    if isinstance(value, dict):
        times = ("started", "start", "seconds", "round_trip_seconds", "software")
        return {key: without_times(each) for key, each in value.items() if key not in times}
    return list(map(without_times, value)) if isinstance(value, list) else value


def test_records_from_a_server_with_only_flower_give_the_same_trace(copy):
    script = (
        ONLY_FLOWER
        + RUN.replace("from tracekit", "from vendored.tracekit")
        + "run(lambda record: print(json.dumps(record)))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=copy.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "s3cret" not in done.stdout
    remote, local, here = Sink(), Sink(), {}
    for line in done.stdout.splitlines():
        remote(json.loads(line))
    exec(RUN, here)
    here["run"](local)

    assert without_times(remote.trace.to_dict()) == without_times(local.trace.to_dict())
    assert (remote.trace.ids, remote.trace.run.finished, len(remote.trace.rounds)) == (["site2", "site3"], True, 3)
    assert remote.trace.clients[1].label_counts == {"cat": 3, "dog": 3}


def test_the_copy_has_the_syntax_of_python_3_10(copy):
    for file in copy.rglob("*.py"):
        ast.parse(file.read_text(), feature_version=(3, 10))


def test_records_can_be_kept_and_read_later():
    def main(grid):
        late = grid.push_messages(fleet.train_messages([2], group="1"))
        fleet.fedavg(grid, 2)
        grid.pull_messages(late)

    records, at_once, later = [], Sink(), Sink()
    with Recorder(lambda each: (records.append((each, json.dumps(each))), at_once(each))) as recorder:
        fleet.run(lambda grid, _: main(recorder.grid(grid)), record(fleet.message_client()))
    for each, text in records:
        assert each == json.loads(text)
        later(each)
    assert later.trace == at_once.trace


@pytest.mark.parametrize("config", [{"dp-epsilon": 1.0}, {}], ids=["from the start", "in the first round"])
def test_what_is_withheld_is_in_no_record(config):
    def central(number, arrays):
        return fleet.MetricRecord({"epsilon": 2.0}) if number else None

    records = []
    with Recorder(records.append) as recorder:
        recorder.respect_privacy(ServerOptions(), config)
        fleet.run(lambda grid, _: fleet.fedavg(recorder.grid(grid), 2, central), record(fleet.message_client()))
    profiles = [each["profile"] for one in records for sent in one.get("reports", {}).values() for each in sent]
    rounds = [one["round"] for one in records if one["kind"] == "round"]
    assert profiles and not any("label" in name for profile in profiles for name in profile)
    assert {each.get("update_norm") for round in rounds for each in (round, *round["clients"])} == {None}


def test_a_profile_is_emitted_only_when_it_is_new():
    records = []
    with Recorder(records.append) as recorder:
        fleet.run(lambda grid, _: fleet.fedavg(recorder.grid(grid), 5), record(fleet.message_client()))
    reports = [each for one in records for each in one.get("reports", {}).get("0", [])]
    # Round 2's training is the first that also tells what the client declared while it evaluated.
    assert [(each["round"], each["phase"]) for each in reports] == [(1, "train"), (1, "evaluate"), (2, "train")]
    assert "eval_label_counts" in reports[2]["profile"].keys() - reports[0]["profile"].keys()
