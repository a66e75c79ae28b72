"""Recording without a Grid: `start_server` and `start_simulation` call a proxy for each client."""

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from flwr.common import Code
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy

from tracekit.patches import patched
from tracekit.schema import Phase, Status
from tracekit_flower.recorder.server import reports, values
from tracekit_flower.recorder.server.exchanges import Answer, Exchange, Request
from tracekit_flower.recorder.server.grid import is_simulated
from tracekit_flower.recorder.server.messages import size_of
from tracekit_flower.recorder.server.recorder import Recorder
from tracekit_flower.recorder.server.roster import Node
from tracekit_flower.recorder.updates import legacy_model
from tracekit_flower.recorder.wire import id_in_error, split_status


def watch_proxies(recorder: Recorder, manager: ClientManager) -> None:
    """Record the calls on each proxy of `manager` that the strategy picks."""
    watched: set[ClientProxy] = set()
    grids: dict[int, Any] = {}

    def online() -> list[Node]:
        proxies = list(manager.all().values())
        for proxy in proxies:
            if hasattr(proxy, "partition_id"):
                recorder.book.identify(_node(proxy), str(proxy.partition_id))
        return [_node(proxy) for proxy in proxies]

    def watch(instructions: list[tuple[ClientProxy, Any]]) -> None:
        for proxy, _ in instructions:
            if proxy in watched:
                continue
            watched.add(proxy)
            if (grid := getattr(proxy, "grid", None)) is not None:
                if id(grid) not in grids:
                    grids[id(grid)] = recorder.grid(grid)
                recorder.patches.enter_context(patched(proxy, "grid", grids[id(grid)]))
            else:
                recorder.patches.enter_context(
                    patched(proxy, "fit", partial(_call, recorder, proxy, "train", proxy.fit))
                )
                evaluate = partial(_call, recorder, proxy, "evaluate", proxy.evaluate)
                recorder.patches.enter_context(patched(proxy, "evaluate", evaluate))

    recorder.book.list_nodes, recorder.watcher.on_instructions = online, watch


def is_simulation(manager: ClientManager) -> bool:
    """`start_simulation` registers its clients before the server starts, and a Grid's are there when asked for."""
    proxy: Any = next(iter(manager.all().values()), None)
    return is_simulated(proxy.grid) if hasattr(proxy, "grid") else hasattr(proxy, "partition_id")


def _node(proxy: ClientProxy) -> Node:
    return getattr(proxy, "node_id", proxy.cid)


def _call(
    recorder: Recorder,
    proxy: ClientProxy,
    phase: Phase,
    method: Callable[..., Any],
    ins: Any,
    timeout: float | None,
    group_id: int | None,
) -> Any:
    exchange = recorder.guard(_send, recorder, proxy, phase, ins, group_id)
    try:
        result = method(ins, timeout=timeout, group_id=group_id)
    except Exception as error:
        if exchange is not None:
            late = timeout is not None and monotonic() - exchange.sent >= timeout
            name = id_in_error(str(error))
            answer = Answer(_status(error, late), None if name is None else reports.of_failure(name))
            recorder.guard(recorder.book.answer, exchange, answer, monotonic())
        raise
    recorder.guard(_receive, recorder, exchange, result, monotonic())
    return result


def _status(error: Exception, late: bool) -> Status:
    # gRPC closes the connection both of a client that is late and of one that died.
    if late:
        return "timeout"
    return "lost" if type(error).__name__ == "GrpcBridgeClosed" else "error"


def _send(recorder: Recorder, proxy: ClientProxy, phase: Phase, ins: Any, number: int | None) -> Exchange:
    recorder.book.look_for_privacy(ins.config)
    model = legacy_model(ins)
    request = Request(_node(proxy), phase, number, sum(map(len, model.values())) + size_of(ins.config), model)
    return recorder.book.send([request])[0]


def _receive(recorder: Recorder, exchange: Exchange | None, result: Any, arrived: float) -> None:
    result.status.message, text = split_status(result.status.message)
    report = reports.parse(text)
    recorder.book.look_for_privacy({"metrics": result.metrics})
    if exchange is not None:
        model, loss = legacy_model(result), {"loss": result.loss} if hasattr(result, "loss") else {}
        status: Status = "ok" if result.status.code == Code.OK and not (report and report.failed) else "error"
        size = sum(map(len, model.values())) + size_of(result.metrics)
        metrics = values.metrics({**result.metrics, **loss})
        recorder.book.answer(
            exchange, Answer(status, report, size, values.amount(result.num_examples), metrics, model), arrived
        )
