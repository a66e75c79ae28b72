"""The simulated clock against real deployments, whose clients sleep for their work. It needs a quiet machine."""

import time

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from tracekit import plan
from tracekit_flower import declare, engines, record
from tracekit_flower.recorder.server.recorder import Recorder
from tracekit_flower.recorder.sink import Sink

SECONDS_A_STEP = (0.004, 0.01, 0.025, 0.05)
STEPS_AN_EPOCH = 10


def deployment(epochs, picks):
    def client():
        app = ClientApp()

        @app.train()
        def train(message, context):
            own = int(context.node_config["partition-id"])
            declare(batch_size=8, epochs=epochs[own], volume=8 * STEPS_AN_EPOCH)
            time.sleep(SECONDS_A_STEP[own] * STEPS_AN_EPOCH * epochs[own])
            content = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 80})}
            return Message(RecordDict(content), reply_to=message)

        return record(app)

    def server(grid):
        nodes = sorted(grid.get_node_ids())
        sink = Sink()
        with Recorder(sink) as recorder:
            recorded = recorder.grid(grid)
            for number, clients in enumerate(picks, 1):
                content = {"arrays": ArrayRecord([np.zeros(62_000)]), "config": ConfigRecord({"server-round": number})}
                list(recorded.send_and_receive([Message(RecordDict(content), nodes[k], "train") for k in clients]))
        return sink.trace

    return engines.run("grpc", server, client, len(epochs))


@pytest.mark.slow
def test_one_deployment_predicts_the_rounds_of_another_within_a_tenth():
    first = deployment((4, 4, 2, 1), [[0, 1, 2, 3]] * 3 + [[0, 2], [1, 3]])
    second = deployment((20, 9, 5, 4), [[0, 1, 2, 3], [0], [0, 1], [2], [1, 3], [0, 2]])
    made = plan(second, timing_from=first)
    predicted = [made.simulated_seconds(round.round) for round in second.rounds]
    assert predicted == pytest.approx([round.seconds for round in second.rounds], rel=0.1)
