import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from tests.flower.recorder.client.nodes import report_in
from tracekit_flower import engines
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.recorder.client import declare, record_client


class Adder(NumPyClient):
    def fit(self, parameters, config):
        declare(labels=[0, 1, 1])
        return [parameters[0] + 1], 3, {}


class Listener(GridWrapper):
    replies = ()

    def send_and_receive(self, messages, **options):
        replies = list(super().send_and_receive(messages, **options))
        self.replies += tuple(replies)
        return replies


def serve(inner):
    grid = Listener(inner)
    strategy = FedAvg(fraction_evaluate=0, initial_parameters=ndarrays_to_parameters([np.zeros(2)]))
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(2), strategy)
    DefaultWorkflow(SecAggPlusWorkflow(3, 2))(grid, context)
    (model,) = context.state.array_records.values()
    return model.to_numpy_ndarrays()[0], [report_in(reply) for reply in grid.replies]


@pytest.mark.parametrize(("labels", "counts"), [(None, None), ("exact", {"0": 1, "1": 2})])
def test_secure_aggregation_succeeds_and_labels_are_sent_only_when_asked_for(labels, counts):
    def client():
        return record_client(ClientApp(lambda context: Adder().to_client(), mods=[secaggplus_mod]), labels=labels)

    model, reports = engines.run("local", serve, client, 3, workers=1)
    trained = [report for report in reports if report.keys() != {"id"}]
    assert model == pytest.approx([2, 2], abs=1e-2)
    assert (len(reports), len(trained)) == (24, 6)
    assert all("update_norm" not in report for report in trained)
    assert [report["profile"].get("label_counts") for report in trained] == [counts] * 6
