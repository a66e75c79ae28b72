"""A client that does as each message says and tells what it saw, and a server that tries everything once."""

import logging
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from threadpoolctl import threadpool_info

import tracekit_flower
from tracekit_flower import project

# A Ray cluster's machines do not have the tests.
cloudpickle.register_pickle_by_value(sys.modules[__name__])
NODES = 3


def client():
    app, made = ClientApp(), random.SystemRandom().random()

    @app.query()
    def obey(message, context):
        orders = message.content["orders"]
        calls = context.state.setdefault("memory", MetricRecord({"calls": 0}))
        calls["calls"] += 1
        tools = {tool.__name__: tool for tool in (os, sys, time, np, Path, meet, note, wait_for, whereabouts)}
        extra = eval(orders.get("evaluate", "''"), tools)
        time.sleep(orders.get("sleep", 0))
        if "raise" in orders:
            raise ValueError(orders["raise"])
        seen = {
            **context.node_config,
            "node": context.node_id,
            "addressee": message.metadata.dst_node_id,
            "calls": calls["calls"],
            "records": sorted(message.content),
            "marks": list(orders["marks"]),
            "process": os.getpid(),
            "made": made,
            "threads": max((pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"), default=1)
            if "threads" in orders
            else 0,
            "value": extra if isinstance(extra, str | int | float) else "",
        }
        arrays = ArrayRecord([array + context.node_id for array in message.content["arrays"].to_numpy_ndarrays()])
        orders["marks"].append(context.node_id)
        message.content["arrays"]["0"].data = b""
        message.content.clear()
        return Message(RecordDict({"seen": ConfigRecord(seen), "arrays": arrays}), reply_to=message)

    return app


class Maker:
    """`client`, with the attributes that steer the local engine."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __call__(self):
        return client()


def note(text):
    logging.getLogger("tracekit").warning(text)


def whereabouts(folder):
    copy = project.shipped(Path(folder))
    return f"{tracekit_flower.__file__}\n{copy}\n{(copy / 'data' / 'table.csv').read_text()}"


def meet(folder, count):
    """Returns only when `count` processes are here at the same time."""
    Path(folder, str(os.getpid())).touch()
    wait_for(lambda: len(list(Path(folder).iterdir())) >= count)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(0.02)


def content(**orders):
    return RecordDict({"orders": ConfigRecord({"marks": [0], **orders}), "arrays": ArrayRecord([np.arange(3.0)])})


def ask(node, ttl=None, **orders):
    return Message(content(**orders), node, "query", ttl=ttl)


def seen(reply):
    assert not reply.has_error(), reply.error.reason
    return dict(reply.content["seen"])


def exchange(grid, *messages):
    return [seen(reply) for reply in grid.send_and_receive(messages)]


def tour(grid, folder):
    """Everything that the contract promises, in few exchanges, since each is slow on a SuperLink."""
    ids = list(grid.get_node_ids())
    shared = content(threads=True, evaluate="note('every client says this')")
    messages = [Message(shared, node, "query") for node in reversed(ids)]
    replies = list(grid.send_and_receive(messages))

    slow, failing, stray = ask(ids[0], sleep=0.5), ask(ids[1], **{"raise": "no data"}), ask(999)
    mixed = list(grid.send_and_receive([slow, failing, stray, ask(ids[2], evaluate=f"whereabouts({str(folder)!r})")]))

    message = ask(ids[0])
    [key] = grid.push_messages([message])
    message.content["orders"]["marks"].append(-1)
    with ThreadPoolExecutor() as threads:
        threaded = list(threads.map(lambda node: exchange(grid, ask(node))[0], ids[1:]))
    pulled = []
    wait_for(lambda: pulled.extend(grid.pull_messages([key])) or pulled)
    logging.getLogger("tracekit").warning("the server says %s", "this", extra={"round": 7})
    return SimpleNamespace(
        ids=ids,
        first=[seen(reply) for reply in replies],
        sums=[reply.content["arrays"].to_numpy_ndarrays()[0].tolist() for reply in replies],
        reply_records=[sorted(reply.content) for reply in replies],
        sent=[(message.metadata.message_id, message.metadata.dst_node_id) for message in messages],
        answered=[(reply.metadata.reply_to_message_id, reply.metadata.src_node_id) for reply in replies],
        shared=(sorted(shared), shared["orders"]["marks"], shared["arrays"].to_numpy_ndarrays()[0].tolist()),
        errors=[(reply.error.code, reply.error.reason) if reply.has_error() else None for reply in mixed],
        slow_seconds=mixed[0].metadata.created_at - slow.metadata.created_at,
        whereabouts=seen(mixed[3])["value"].split("\n"),
        last=[seen(pulled[0]), *threaded],
        pulled=[reply.metadata.reply_to_message_id == key for reply in pulled],
    )
