"""Watching a server's traffic: through its Grid, or through the proxies of `start_server` and `start_simulation`.

Both send and wait exactly as the app asked.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from time import monotonic, time
from typing import Any

from flwr.app import Message, Metadata, RecordDict
from flwr.common import Code
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid

from tracekit.patches import patched
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.recorder.server import values
from tracekit_flower.recorder.server.guard import Guard
from tracekit_flower.recorder.server.messages import (
    Answer,
    Node,
    Phase,
    Request,
    Status,
    answer_in,
    parse_report,
    report_in_error,
    requests_in,
    size_of,
    take_report,
)
from tracekit_flower.recorder.server.rounds import Exchange, Rounds
from tracekit_flower.recorder.updates import legacy_model
from tracekit_flower.recorder.wire import ID_QUERY, split_status

Sent = list[tuple[Metadata, Exchange]]
_ROLL_CALL_SECONDS = 60.0
# Simulated nodes answer one after another, and none of them dies.
_SIMULATED_ROLL_CALL_NODES = 500


class RecordingGrid(GridWrapper):
    """Tells the rounds about every request and reply, and takes the client half's reports out of the replies."""

    def __init__(self, inner: Grid, rounds: Rounds, guard: Guard, roll_call: bool) -> None:
        super().__init__(inner)
        self._rounds, self._guard, self._roll_call = rounds, guard, roll_call
        self._arrivals = _Arrivals()
        self._unanswered: dict[str, Exchange] = {}

    def watch_polls(self) -> AbstractContextManager[None]:
        grid = _innermost(self.inner)
        return patched(grid, "pull_messages", self._arrivals.watching(grid.pull_messages))

    def get_node_ids(self) -> Iterable[int]:
        nodes = self.inner.get_node_ids()
        nodes = nodes if isinstance(nodes, list | set | tuple) else list(nodes)
        self._guard(self._rounds.see, nodes)
        return nodes

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        sent = self._guard(self._send, messages) or []
        ids = self.inner.push_messages(messages)
        self._guard(self._await, sent)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        replies = list(self.inner.pull_messages(message_ids))
        self._receive(replies, [])
        if replies and self._rounds.current and not self._rounds.current.waiting:
            self._guard(self._rounds.checkpoint)
        return replies

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        messages = list(messages)
        sent = self._guard(self._send, messages) or []
        replies = list(self.inner.send_and_receive(messages, timeout=timeout))
        self._receive(replies, sent)
        for _, exchange in sent:
            if exchange.entry["status"] == "timeout":
                self._guard(self._rounds.give_up, exchange)
        if sent:
            self._guard(self._rounds.checkpoint)
        return replies

    def collect_late_names(self) -> None:
        """Once the app is done, read the replies that it gave up on, from clients that have never said who they are."""
        nameless = {
            exchange.member: message_id
            for message_id, exchange in reversed(self._unanswered.items())
            if exchange.member.current.claim is None
        }
        for message_id in nameless.values() if self._rounds.has_reports else ():
            for reply in self.inner.pull_messages([message_id]):
                answer = answer_in(reply, take_report(reply), self._rounds.weight_keys)
                self._rounds.answer(self._unanswered[message_id], answer, None)

    def _send(self, messages: list[Message]) -> Sent:
        for content in {id(each.content): each.content for each in messages if each.has_content()}.values():
            self._rounds.look_for_privacy(content)
        requests = requests_in(messages)
        if requests and self._roll_call:
            self._roll_call = False
            self._guard(self._call_roll)
        exchanges = self._rounds.send([request for _, request in requests])
        return [(message.metadata, exchange) for (message, _), exchange in zip(requests, exchanges, strict=True)]

    def _call_roll(self) -> None:
        """Ask the nodes for their ids before the app's time-out starts, so that one that dies at once has its own."""
        began, nodes = monotonic(), list(self.get_node_ids())
        nameless = [node for node in nodes if self._rounds.clients.member(node).claim is None]
        if is_simulated(self.inner) and len(nameless) > _SIMULATED_ROLL_CALL_NODES:
            return
        queries = [Message(RecordDict(), node, ID_QUERY, ttl=_ROLL_CALL_SECONDS) for node in nameless]
        self._receive(list(self.inner.send_and_receive(queries, timeout=_ROLL_CALL_SECONDS)), [])
        if current := self._rounds.current:
            current.began = current.ended = current.began + monotonic() - began

    def _await(self, sent: Sent) -> None:
        # A message has no id until it has been pushed.
        self._unanswered.update((metadata.message_id, exchange) for metadata, exchange in sent if metadata.message_id)

    def _receive(self, replies: list[Message], sent: Sent) -> None:
        self._guard(self._await, sent)
        now = monotonic()
        without_id = {metadata.dst_node_id: exchange for metadata, exchange in sent if not metadata.message_id}
        for reply in replies:
            self._guard(self._read, reply, without_id, now)
        self._arrivals.windows.clear()

    def _read(self, reply: Message, without_id: dict[int, Exchange], now: float) -> None:
        report, metadata = take_report(reply), reply.metadata
        if reply.has_content():
            self._rounds.look_for_privacy(reply.content)
        # The SuperLink answers for a node that is slow or gone, so the sender says little.
        exchange = self._unanswered.pop(metadata.reply_to_message_id, None)
        exchange = exchange or without_id.pop(metadata.src_node_id, None)
        if exchange is not None:
            earliest = exchange.sent + (report.seconds or 0.0 if report else 0.0)
            answer = answer_in(reply, report, self._rounds.weight_keys)
            self._rounds.answer(exchange, answer, self._arrivals.of(reply, earliest, now))
        elif report is not None and report.id is not None:
            self._rounds.clients.identify(self._rounds.clients.member(metadata.src_node_id), report.id)


class _Arrivals(threading.local):
    """When replies came in. Flower's Grids poll, so each arrived between two polls of the thread that waits for it."""

    def __init__(self) -> None:
        self.last_poll = 0.0
        self.windows: dict[str, tuple[float, float]] = {}

    def watching(self, pull: Callable[[Iterable[str]], Iterable[Message]]) -> Callable[..., list[Message]]:
        def pull_messages(message_ids: Iterable[str]) -> list[Message]:
            asked, replies = monotonic(), list(pull(message_ids))
            window, self.last_poll = (self.last_poll, monotonic()), asked
            self.windows.update((reply.metadata.reply_to_message_id, window) for reply in replies)
            return replies

        return pull_messages

    def of(self, reply: Message, earliest: float, now: float) -> float:
        """The reply's own time stamp if that lies between the two polls, whatever its clock. Else the later poll."""
        after, by = self.windows.get(reply.metadata.reply_to_message_id, (0.0, now))
        stamped = reply.metadata.created_at - time() + monotonic()
        return stamped if max(after, earliest) <= stamped <= by else by


class RecordingProxies:
    """Records the calls on each proxy that a legacy strategy picks. `patches` keeps them patched."""

    def __init__(
        self, manager: ClientManager, rounds: Rounds, guard: Guard, patches: ExitStack, record: Callable[[Grid], Grid]
    ) -> None:
        self._manager, self._rounds, self._guard, self._patches, self._record = manager, rounds, guard, patches, record
        self._watched: set[ClientProxy] = set()
        self._grids: dict[int, Grid] = {}

    def online(self) -> list[Node]:
        proxies, clients = list(self._manager.all().values()), self._rounds.clients
        for proxy in proxies:
            if hasattr(proxy, "partition_id"):
                clients.identify(clients.member(_node(proxy)), str(proxy.partition_id))
        return [_node(proxy) for proxy in proxies]

    def watch(self, instructions: list[tuple[ClientProxy, Any]]) -> None:
        for proxy, _ in instructions:
            if proxy in self._watched:
                continue
            self._watched.add(proxy)
            grid = getattr(proxy, "grid", None)
            if grid is not None:
                if id(grid) not in self._grids:
                    self._grids[id(grid)] = self._record(grid)
                self._patches.enter_context(patched(proxy, "grid", self._grids[id(grid)]))
            else:
                for name, phase in (("fit", "train"), ("evaluate", "evaluate")):
                    call = partial(self._call, _node(proxy), phase, getattr(proxy, name))
                    self._patches.enter_context(patched(proxy, name, call))

    def _call(self, node: Node, phase: Any, method: Any, ins: Any, timeout: float | None, group_id: int | None) -> Any:
        exchange = self._guard(self._send, node, phase, ins, group_id)
        try:
            result = method(ins, timeout=timeout, group_id=group_id)
        except Exception as error:
            if exchange is not None:
                self._guard(self._fail, exchange, error, timeout, monotonic())
            raise
        self._guard(self._receive, exchange, result, monotonic())
        return result

    def _send(self, node: Node, phase: Phase, ins: Any, number: int | None) -> Exchange:
        self._rounds.look_for_privacy(ins.config)
        model = legacy_model(ins)
        size = sum(map(len, model.values())) + size_of(ins.config)
        return self._rounds.send([Request(node, phase, number, size, model)])[0]

    def _fail(self, exchange: Exchange, error: Exception, timeout: float | None, now: float) -> None:
        # gRPC closes the connection both of a client that is late and of one that died.
        status: Status = "lost" if type(error).__name__ == "GrpcBridgeClosed" else "error"
        if timeout is not None and now - exchange.sent >= timeout:
            status = "timeout"
        self._rounds.answer(exchange, Answer(status, report_in_error(str(error))), now)

    def _receive(self, exchange: Exchange | None, result: Any, arrived: float) -> None:
        result.status.message, text = split_status(result.status.message)
        report = parse_report(text)
        self._rounds.look_for_privacy({"metrics": result.metrics})
        if exchange is not None:
            status: Status = "ok" if result.status.code == Code.OK and not (report and report.failed) else "error"
            model = legacy_model(result)
            size = sum(map(len, model.values())) + size_of(result.metrics)
            loss = {"loss": result.loss} if hasattr(result, "loss") else {}
            metrics, weight = values.metrics({**result.metrics, **loss}), values.amount(result.num_examples)
            self._rounds.answer(exchange, Answer(status, report, size, weight, metrics, model), arrived)


def _node(proxy: ClientProxy) -> Node:
    return getattr(proxy, "node_id", proxy.cid)


def _innermost(grid: Grid) -> Grid:
    return _innermost(grid.inner) if isinstance(grid, GridWrapper) else grid


def is_simulated(grid: Grid) -> bool:
    """Whether the nodes behind `grid` are those of Flower's simulation runtime or of the local engine."""
    return any(kind.__name__ in ("InMemoryGrid", "_LocalGrid") for kind in type(_innermost(grid)).__mro__)


def has_simulated_clients(manager: ClientManager) -> bool:
    """`start_simulation` registers its clients before the server starts, and a Grid's are there when asked for."""
    proxy: Any = next(iter(manager.all().values()), None)
    return is_simulated(proxy.grid) if hasattr(proxy, "grid") else hasattr(proxy, "partition_id")
