"""Grows a few trees on the global model and sends only those."""

import numpy as np
import xgboost as xgb
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from xgboost_bagging.task import booster_params, load_data, record

app = ClientApp()


def global_booster(msg, params):
    booster = xgb.Booster(params=params)
    booster.load_model(bytearray(msg.content["arrays"]["0"].numpy().tobytes()))
    return booster


@app.train()
def train(msg, context):
    matrix, _ = load_data(context.node_config["partition-id"])
    params, trees = booster_params(context.run_config), context.run_config["local-epochs"]
    server_round = msg.content["config"]["server-round"]
    if server_round == 1:
        fresh = xgb.train(params, matrix, num_boost_round=trees)
    else:
        booster = global_booster(msg, params)
        known = booster.num_boosted_rounds()
        for iteration in range(known, known + trees):
            booster.update(matrix, iteration)
        fresh = booster[known:]
    x, y = matrix.get_data().toarray(), matrix.get_label()
    record(context, "train", server_round, x, y, steps=fresh.num_boosted_rounds(), lr=params["eta"])
    arrays = ArrayRecord([np.frombuffer(fresh.save_raw("json"), dtype=np.uint8)])
    metrics = MetricRecord({"num-examples": matrix.num_row()})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=msg)


@app.evaluate()
def evaluate(msg, context):
    _, matrix = load_data(context.node_config["partition-id"])
    report = global_booster(msg, booster_params(context.run_config)).eval_set([(matrix, "valid")])
    record(context, "evaluate", msg.content["config"]["server-round"], matrix.get_data().toarray(), matrix.get_label())
    metrics = MetricRecord({"logloss": float(report.rsplit(":", 1)[1]), "num-examples": matrix.num_row()})
    return Message(RecordDict({"metrics": metrics}), reply_to=msg)
