import json
import logging
import random
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from flwr.app import Error, Message, RecordDict
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters

from tests.flower.recorder.client.nodes import Node, answer, app_of, instruction, legacy_instruction, node_of, report_in
from tracekit_flower.recorder.bundle import vendor
from tracekit_flower.recorder.client import ID_QUERY, REPORT_KEY, attach_report, declare, id_in_error, record_client
from tracekit_flower.recorder.wire import split_status


class Trainer(NumPyClient):
    size = 3

    def fit(self, parameters, config):
        declare(labels=[0, 0, 1])
        return [parameters[0] + 1], 3, {"loss": 0.5}

    def evaluate(self, parameters, config):
        declare(eval_labels=[1, 1])
        return 0.25, 2, {}


def client_fn(context):
    return Trainer().to_client()


LEGACY = {
    "ClientApp": lambda **options: record_client(ClientApp(client_fn), **options),
    "client_fn": lambda **options: ClientApp(record_client(client_fn, **options)),
    "client_fn of a cid": lambda **options: ClientApp(record_client(lambda cid: client_fn(int(cid)), **options)),
    "Client": lambda **options: ClientApp(lambda context: record_client(client_fn(context), **options)),
    "NumPyClient": lambda **options: ClientApp(lambda context: record_client(Trainer(), **options).to_client()),
    "all of them at once": lambda **options: record_client(
        ClientApp(record_client(lambda context: record_client(Trainer(), **options).to_client()))
    ),
}


@pytest.mark.parametrize("kind", LEGACY)
def test_each_kind_of_client_reports_once_and_replies_as_before(kind):
    node = Node(cloudpickle.loads(cloudpickle.dumps(LEGACY[kind]())))
    reply = node.send(legacy_instruction("train"))
    report = report_in(reply)
    assert (report["id"], report["update_norm"], report["profile"]["label_counts"]) == ("3", 2.0, {"0": 2, "1": 1})
    assert report["seconds"] > 0 and not report["failed"] and "update_norm" in report
    status = reply.content["fitres.status"]
    status["message"], in_status = split_status(status["message"])
    assert [reply.content.pop(REPORT_KEY, None), in_status].count(None) == 1
    assert reply.content == Node(ClientApp(client_fn)).send(legacy_instruction("train")).content
    assert node.profile(legacy_instruction("evaluate")).keys() == {"eval_volume", "eval_label_counts", "origins"}


@pytest.mark.parametrize("kind", LEGACY)
def test_each_kind_of_client_obeys_its_options_and_its_node(kind):
    for node in Node(LEGACY[kind](labels="none")), Node(LEGACY[kind](), {"tracekit-labels": "none", "partition-id": 0}):
        assert "label_counts" not in node.profile(legacy_instruction("train"))


@pytest.mark.parametrize("kind", LEGACY)
def test_each_kind_of_client_draws_its_noise_once(kind):
    node = Node(LEGACY[kind](epsilon=0.01, label_list=range(40)))
    first, second = (node.profile(legacy_instruction("train"))["label_counts"] for _ in range(2))
    assert first == second and len(first) > 2


def test_a_client_works_outside_a_client_app_and_shows_its_attributes():
    client = record_client(Trainer(), client_id="clinic")
    result = client.to_client().fit(FitIns(ndarrays_to_parameters([np.zeros(9)]), {}))
    report = json.loads(split_status(result.status.message)[1])
    assert (report["id"], report["update_norm"], client.size) == ("clinic", 3.0, 3)
    assert isinstance(client, NumPyClient) and client.fit([np.zeros(1)], {})[1:] == (3, {"loss": 0.5})


def test_a_method_that_the_client_lacks_fails_as_before():
    reply = Node(ClientApp(lambda context: record_client(Client()))).send(legacy_instruction("train"))
    plain = Node(ClientApp(lambda context: Client())).send(legacy_instruction("train"))
    assert (
        report_in(reply)["failed"] and reply.content["fitres.status"]["code"] == plain.content["fitres.status"]["code"]
    )


def test_functions_mods_and_a_lifespan_may_be_added_after_recording():
    events = []
    app = record_client(ClientApp(mods=[lambda message, context, go: (events.append("mod"), go(message, context))[1]]))

    @app.lifespan()
    def lifespan(context):
        events.append("enter")
        yield
        events.append("leave")

    @app.train("fine_tune")
    def train(message, context):
        declare(epochs=2)
        return answer(message)

    assert Node(app).profile("train.fine_tune")["epochs"] == 2
    assert events == ["enter", "mod", "leave"]


@pytest.mark.parametrize(
    ("config", "option", "expected"),
    [
        ({"tracekit-id": "a", "partition-id": 0}, "b", "a"),
        ({"partition-id": 0}, "b", "b"),
        ({"partition-id": 0}, None, "0"),
        ({}, None, None),
    ],
)
def test_the_id_comes_from_the_node_then_the_option_then_the_partition(config, option, expected):
    assert node_of(lambda: None, config, client_id=option).report()["id"] == expected


def test_the_id_query_is_answered_without_running_the_app():
    assert node_of(lambda: 1 / 0).report(ID_QUERY) == {"id": "3"}


class WordyError(Exception):
    def __init__(self, *, code):
        self.code = code

    def __str__(self):
        return f"code {self.code}"


@pytest.mark.parametrize(
    "error",
    [
        ValueError("boom"),
        KeyError("key"),
        FileNotFoundError(2, "missing", "/data"),
        ImportError("no"),
        WordyError(code=4),
        AssertionError(),
    ],
    ids=repr,
)
def test_a_first_failure_is_the_same_error_with_the_id_at_its_end(error):
    def fail():
        raise error

    text = str(error)
    with pytest.raises(type(error)) as raised:
        node_of(fail, {"tracekit-id": "St. Mary's ]ü"}).send()
    assert str(raised.type) == str(type(error)) and str(raised.value).startswith(text)
    assert id_in_error(f"{raised.type}:<'{raised.value}'>") == "St. Mary's ]ü"


def test_a_failure_after_a_report_is_untouched():
    divisors = iter([1, 0])
    node = node_of(lambda: 1 / next(divisors))
    node.send()
    with pytest.raises(ZeroDivisionError, match=r"^division by zero$"):
        node.send()


def test_an_error_reply_keeps_its_code_and_gains_the_id():
    app = ClientApp()
    app.train()(lambda message, context: Message(Error(6, "no"), reply_to=message))
    error = Node(record_client(app)).send().error
    assert (error.code, error.reason[:2], id_in_error(error.reason), id_in_error("no")) == (6, "no", "3", None)


def test_the_app_never_sees_the_recorder_in_its_state_or_its_content():
    kept, states, app = RecordDict(), [], ClientApp()
    app.train()(lambda message, context: (states.append(len(context.state)), Message(kept, reply_to=message))[1])
    node = Node(record_client(app))
    assert [node.report()["id"] for _ in range(2)] == ["3", "3"]
    assert (states, len(kept)) == ([0, 0], 0)


def test_noise_moves_none_of_the_apps_generators():
    before = random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]
    node_of(lambda: declare(labels=[0, 1]), epsilon=1, label_list="0,1").send()
    assert before == (random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2])


@pytest.mark.parametrize(
    "part",
    [
        "client.calls.true_profile",
        "client.calls.update_norm",
        "client.calls.watching",
        "client.calls.take_memory",
        "client.calls.put_memory",
        "wire.attach",
    ],
)
def test_a_fault_of_the_recorder_does_not_stop_training(part, monkeypatch, caplog):
    monkeypatch.setattr(f"tracekit_flower.recorder.{part}", lambda *_: 1 / 0)
    monkeypatch.setattr("tracekit_flower.recorder.client.log._faults", set())
    node = node_of(lambda: None)
    assert [node.send().content["metrics"]["num-examples"] for _ in range(2)] == [1, 1]
    assert caplog.text.count("Training goes on") == 1


def test_a_node_says_once_what_it_sends_and_what_is_missing_though_each_message_has_a_new_process(caplog):
    caplog.set_level(logging.INFO, "tracekit")
    node = Node(None)
    for _ in range(3):
        node.app = record_client(app_of(lambda: declare(labels=[1, 2], site="north")))
        node.send()
    unknown, sent = (record.message for record in caplog.records if record.name == "tracekit")
    assert "declare(batch_size=..., epochs=...)" in unknown
    assert "sends: id, seconds, update_norm, volume, label_counts (exact), site." in sent


def test_something_that_is_no_client_is_refused():
    with pytest.raises(TypeError, match="expected a ClientApp"):
        record_client(Trainer)


def test_a_report_can_be_attached_by_hand_and_holds_for_that_reply_only():
    context, message = Node(None).context, instruction("train")
    reply = attach_report(message, answer(message), context, seconds=1.5, steps=4, label_counts={"a": 3}, client_id="x")
    report = report_in(reply)
    assert (report["id"], report["seconds"], report["steps"], report["update_norm"]) == ("x", 1.5, 4, 2.0)
    assert (report["profile"]["volume"], report["profile"]["label_counts"]) == (3, {"a": 3})
    assert report_in(attach_report(message, answer(message), context, seconds=1))["profile"] == {"origins": {}}


def test_a_report_attached_inside_a_recorded_app_becomes_the_apps_report():
    app = ClientApp()
    app.train()(lambda message, context: attach_report(message, answer(message), context, seconds=1, steps=4, epochs=2))
    report = Node(record_client(app)).report()
    assert (report["steps"], report["profile"]["epochs"]) == (4, 2)


def test_a_copy_under_another_name_stands_alone_and_hears_the_installed_declare(tmp_path):
    vendor(["tracekit_flower.recorder.client"], tmp_path / "bundled")
    script = """
import sys, bundled.tracekit_flower.recorder.client as bundled
assert not {"tracekit", "tracekit_flower", "torch", "h5py"} & set(sys.modules)
from tests.flower.recorder.client.nodes import Node, app_of
from tracekit_flower.recorder.client import declare, record_client
declare(epochs=2)
app = record_client(app_of(lambda: declare(labels=[5, 5, 6])), labels="distinct")
profile = Node(bundled.record_client(app)).profile()
print(profile["epochs"], profile["distinct_labels"], "label_counts" in profile)
"""
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(tmp_path)!r}){script}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[4], capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["2", "2", "False"], done.stderr
