"""One node, driven by hand with real Flower messages."""

import json

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.app.metadata import Metadata
from flwr.clientapp import ClientApp
from flwr.common import EvaluateIns, FitIns, ndarrays_to_parameters

try:
    from flwr.compat.common import recorddict_compat as legacy
except ImportError:
    from flwr.common import recorddict_compat as legacy

from tracekit.schema import Profile
from tracekit_flower.recorder.client import REPORT_KEY, record_client
from tracekit_flower.recorder.wire import split_status


def instruction(kind, content=None):
    if content is None:
        content = RecordDict({"arrays": ArrayRecord([np.zeros(4, np.float32)]), "config": ConfigRecord()})
    return Message(content=content, metadata=Metadata(1, "message", 1, 7, "", "1", 0.0, 1e12, kind))


def legacy_instruction(kind, config=None):
    parameters = ndarrays_to_parameters([np.zeros(4, np.float32)])
    if kind == "train":
        return instruction(kind, legacy.fitins_to_recorddict(FitIns(parameters, config or {}), True))
    return instruction(kind, legacy.evaluateins_to_recorddict(EvaluateIns(parameters, config or {}), True))


def answer(message, examples=1):
    arrays = ArrayRecord([np.ones(4, np.float32)])
    return Message(
        RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": examples})}), reply_to=message
    )


def app_of(work, examples=1, **options):
    """A ClientApp that calls `work` to train and to evaluate."""
    app = ClientApp(**options)

    def handle(message, context):
        work()
        return answer(message, examples)

    app.train()(handle)
    app.evaluate()(handle)
    return app


def report_in(reply):
    """The report, whose profile must fit the schema."""
    records = reply.content.config_records
    if REPORT_KEY in records:
        text = records[REPORT_KEY]["report"]
    else:
        (text,) = (split_status(record["message"])[1] for key, record in records.items() if key.endswith(".status"))
    report = json.loads(text)
    Profile.model_validate(report.get("profile", {}))
    return report


class Node:
    def __init__(self, app, config=None):
        self.app = app
        self.context = Context(1, 7, {"partition-id": 3} if config is None else config, RecordDict(), {})

    def send(self, message="train"):
        return self.app(instruction(message) if isinstance(message, str) else message, self.context)

    def report(self, message="train"):
        return report_in(self.send(message))

    def profile(self, message="train"):
        return self.report(message)["profile"]


def node_of(work, config=None, examples=1, **options):
    return Node(record_client(app_of(work, examples), **options), config)
