"""The Grid that records. It sends and waits exactly as the app asked, and only watches."""

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from time import monotonic, time

from flwr.app import Message, Metadata, RecordDict
from flwr.serverapp import Grid

from tracekit.patches import patched
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.recorder.client import ID_QUERY
from tracekit_flower.recorder.server.book import Book
from tracekit_flower.recorder.server.exchanges import Exchange
from tracekit_flower.recorder.server.guard import Guard
from tracekit_flower.recorder.server.messages import answer_in, requests_in, take_report

Sent = list[tuple[Metadata, Exchange]]
_ROLL_CALL_SECONDS = 60.0
# Simulated nodes answer one after another, and none of them dies.
_SIMULATED_ROLL_CALL_NODES = 500


def innermost(grid: Grid) -> Grid:
    return innermost(grid.inner) if isinstance(grid, GridWrapper) else grid


def is_simulated(grid: Grid) -> bool:
    """Whether the nodes behind `grid` are those of Flower's simulation runtime or of the local engine."""
    return any(kind.__name__ in ("InMemoryGrid", "_LocalGrid") for kind in type(innermost(grid)).__mro__)


class Arrivals(threading.local):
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


class RecordingGrid(GridWrapper):
    """Tells the book about every request and reply, and takes the client half's reports out of the replies."""

    def __init__(self, inner: Grid, book: Book, guard: Guard, roll_call: bool = False) -> None:
        super().__init__(inner)
        self._roll_call = roll_call
        self._book, self._guard, self._arrivals = book, guard, Arrivals()
        self._unanswered: dict[str, Exchange] = {}

    def watch_polls(self) -> AbstractContextManager[None]:
        grid = innermost(self.inner)
        return patched(grid, "pull_messages", self._arrivals.watching(grid.pull_messages))

    def get_node_ids(self) -> Iterable[int]:
        nodes = self.inner.get_node_ids()
        nodes = nodes if isinstance(nodes, list | set | tuple) else list(nodes)
        self._guard(self._book.see, nodes)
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
        if replies and self._book.current and not self._book.current.waiting and not self._book.steered:
            self._guard(self._book.checkpoint)
        return replies

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        messages = list(messages)
        sent = self._guard(self._send, messages) or []
        replies = list(self.inner.send_and_receive(messages, timeout=timeout))
        self._receive(replies, sent)
        for _, exchange in sent:
            if exchange.entry["status"] == "timeout":
                self._guard(self._book.give_up, exchange)
        if sent and not self._book.steered:
            self._guard(self._book.checkpoint)
        return replies

    def collect_late_names(self) -> None:
        """Once the app is done, read the replies that it gave up on, from clients that have never said who they are."""
        nameless = {
            exchange.member: message_id
            for message_id, exchange in reversed(self._unanswered.items())
            if exchange.member.current.claim is None
        }
        for message_id in nameless.values() if self._book.has_reports else ():
            for reply in self.inner.pull_messages([message_id]):
                answer = answer_in(reply, take_report(reply), self._book.weight_keys)
                self._book.answer(self._unanswered[message_id], answer, None)

    def _send(self, messages: list[Message]) -> Sent:
        for content in {id(each.content): each.content for each in messages if each.has_content()}.values():
            self._book.look_for_privacy(content)
        requests = requests_in(messages)
        if requests and self._roll_call:
            self._roll_call = False
            self._guard(self._call_roll)
        exchanges = self._book.send([request for _, request in requests])
        return [(message.metadata, exchange) for (message, _), exchange in zip(requests, exchanges, strict=True)]

    def _call_roll(self) -> None:
        """Ask the nodes for their ids before the app's time-out starts, so that one that dies at once has its own."""
        began, nodes = monotonic(), list(self.get_node_ids())
        nameless = [node for node in nodes if self._book.roster.member(node, began).claim is None]
        if is_simulated(self.inner) and len(nameless) > _SIMULATED_ROLL_CALL_NODES:
            return
        queries = [Message(RecordDict(), node, ID_QUERY, ttl=_ROLL_CALL_SECONDS) for node in nameless]
        self._receive(list(self.inner.send_and_receive(queries, timeout=_ROLL_CALL_SECONDS)), [])
        if current := self._book.current:
            current.began = current.ended = current.began + monotonic() - began

    def _await(self, sent: Sent) -> None:
        # A message has no id until it has been pushed.
        self._unanswered.update((metadata.message_id, exchange) for metadata, exchange in sent if metadata.message_id)

    def _receive(self, replies: list[Message], sent: Sent) -> None:
        self._guard(self._await, sent)
        now, without_id = monotonic(), {data.dst_node_id: exchange for data, exchange in sent if not data.message_id}
        for reply in replies:
            self._guard(self._read, reply, without_id, now)
        self._arrivals.windows.clear()

    def _read(self, reply: Message, without_id: dict[int, Exchange], now: float) -> None:
        report, metadata = take_report(reply), reply.metadata
        if reply.has_content():
            self._book.look_for_privacy(reply.content)
        # The SuperLink answers for a node that is slow or gone, so the sender says little.
        exchange = self._unanswered.pop(metadata.reply_to_message_id, None) or without_id.pop(
            metadata.src_node_id, None
        )
        if exchange is not None:
            earliest = exchange.sent + (report.seconds or 0.0 if report else 0.0)
            answer = answer_in(reply, report, self._book.weight_keys)
            self._book.answer(exchange, answer, self._arrivals.of(reply, earliest, now))
        elif report is not None and report.id is not None:
            self._book.identify(metadata.src_node_id, report.id)
