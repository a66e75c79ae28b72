"""Both ends of a run on one of Flower's own runtimes, made to look as it does on the local engine.

Flower draws node ids at random and returns replies as they come. Here node k is always `FIRST_NODE + k`, with
partition k, and replies keep the order of their messages, so that a seed gives the same result on every engine.
"""

import json
import time
from collections.abc import Callable, Iterable
from typing import Any
from uuid import uuid4

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from tracekit_flower import compat
from tracekit_flower.engines import logs
from tracekit_flower.engines.host import Host
from tracekit_flower.grid_wrapper import GridWrapper

# An extra record that the other end takes out: our number for the node on the way there, and notes on the way back.
_KEY = "tracekit.engine"
_hosts: dict[str, Host] = {}


def addressed(message: Message, node: int) -> Message:
    """A new message like `message`, for the node that Flower knows as `node`."""
    about = message.metadata
    content = RecordDict({**message.content, _KEY: ConfigRecord({"node": about.dst_node_id})})
    return Message(content, node, about.message_type, ttl=about.ttl, group_id=about.group_id)


def move_notes(reply: Message, notes: logs.ClientNotes) -> None:
    """Take the client's notes out of `reply`, and add them to `notes`."""
    if reply.has_content() and _KEY in reply.content:
        for level, text in json.loads(str(reply.content.pop(_KEY)["notes"])):
            notes.add(level, text)


class RelayApp(ClientApp):
    """Answers `addressed` messages with the app that `client` makes. Flower may pickle it anew for every message."""

    def __init__(self, client: Callable[[], ClientApp], nodes: int) -> None:
        super().__init__()
        self._client, self._nodes = client, nodes
        self._id = uuid4().hex

    def __call__(self, message: Message, context: Context) -> Message:
        inward = compat.unpack(compat.pack(message))
        compat.readdress(inward, dst_node_id=inward.content.pop(_KEY)["node"])
        notes: list[logs.Note] = []
        with logs.collected(notes):
            request = compat.pack(inward), compat.pack_records(context.state)
            [(packed, state)] = self.host().answer([request]).replies
        if state is not None:
            context.state = compat.unpack_records(state)
        reply = compat.unpack(packed)
        compat.readdress(reply, src_node_id=message.metadata.dst_node_id, message_id="")
        if notes and reply.has_content():
            reply.content[_KEY] = ConfigRecord({"notes": json.dumps(notes)})
        return reply

    def host(self) -> Host:
        if self._id not in _hosts:
            _hosts[self._id] = Host(self._client, self._nodes)
        return _hosts[self._id]


class RelayGrid(GridWrapper):
    """Stands in front of a Grid of Flower's whose nodes run a RelayApp. Making one waits until all are online."""

    def __init__(self, inner: Grid, nodes: int, poll_seconds: float) -> None:
        super().__init__(inner)
        self._poll_seconds = poll_seconds
        self._notes = logs.ClientNotes()
        while len(online := sorted(inner.get_node_ids())) < nodes:
            time.sleep(poll_seconds)
        self._theirs = dict(enumerate(online, start=compat.FIRST_NODE))
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}
        self._refused: dict[str, Message] = {}
        self._stopped: BaseException | None = None

    def stop(self, cause: BaseException) -> None:
        """Raise `cause` in every thread that asks for replies from now on."""
        self._stopped = cause

    def get_node_ids(self) -> Iterable[int]:
        return sorted(self._ours[node] for node in self.inner.get_node_ids() if node in self._ours)

    def get_nodes(self) -> Iterable[Any]:
        return Grid.get_nodes(self)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        outgoing = {
            index: addressed(message, self._theirs[message.metadata.dst_node_id])
            for index, message in enumerate(messages)
            if message.metadata.dst_node_id in self._theirs
        }
        accepted = set(self.inner.push_messages(list(outgoing.values()))) if outgoing else set()
        for index, message in enumerate(messages):
            if index in outgoing and outgoing[index].metadata.message_id in accepted:
                compat.readdress(message, message_id=outgoing[index].metadata.message_id)
            else:
                key = compat.stamp(message)
                reason = f"There is no node {message.metadata.dst_node_id}."
                self._refused[key] = compat.error_reply(message, compat.UNREACHABLE, reason)
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        if self._stopped:
            raise self._stopped
        asked = list(message_ids)
        replies = {key: self._refused.pop(key) for key in asked if key in self._refused}
        awaited = [key for key in asked if key not in replies]
        for reply in self.inner.pull_messages(awaited) if awaited else ():
            source = reply.metadata.src_node_id
            compat.readdress(reply, src_node_id=self._ours.get(source, source))
            move_notes(reply, self._notes)
            replies[reply.metadata.reply_to_message_id] = reply
        return [replies[key] for key in asked if key in replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        replies: dict[str, Message | None] = dict.fromkeys(self.push_messages(messages))
        started = time.monotonic()
        while awaited := [key for key, reply in replies.items() if reply is None]:
            if timeout is not None and time.monotonic() - started >= timeout:
                break
            time.sleep(self._poll_seconds)
            replies.update((reply.metadata.reply_to_message_id, reply) for reply in self.pull_messages(awaited))
        return [reply for reply in replies.values() if reply is not None]
