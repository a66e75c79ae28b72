"""The client's end of every engine: one app a process, one thread a client, and errors as replies."""

import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from threadpoolctl import ThreadpoolController

from tracekit_flower import compat
from tracekit_flower.compat import Packed, Records


class Answers(NamedTuple):
    """For each message of a batch, its reply and its node's new state (None after a failure); and the time taken."""

    replies: list[tuple[Packed, Records | None]]
    seconds: float


def node_config(partition: int, nodes: int) -> dict[str, Any]:
    return {"partition-id": partition, "num-partitions": nodes}


class Host:
    """Makes the ClientApp once, and answers messages with it. If it cannot be made, every reply says why."""

    def __init__(self, client: Callable[[], ClientApp], nodes: int, batched: bool = False) -> None:
        self.nodes = nodes
        self.app: Any = None
        self.failure: str | None = None
        try:
            self.app = client()
        except (Exception, SystemExit):
            self.failure = traceback.format_exc()
        self.batched = batched and hasattr(self.app, "handle_all")
        self._pools = ThreadpoolController()

    def _context(self, node: int, state: Records) -> Context:
        config = node_config(node - compat.FIRST_NODE, self.nodes)
        return Context(compat.RUN_ID, node, config, compat.unpack_records(state), {})

    def answer(self, batch: Sequence[tuple[Packed, Records]]) -> Answers:
        """Answer messages, each with its node's state."""
        started = time.perf_counter()
        answers = []
        with self._one_thread():
            for group in [batch] if self.batched else ([one] for one in batch):
                messages = [compat.unpack(packed) for packed, _ in group]
                contexts = [
                    self._context(message.metadata.dst_node_id, state)
                    for message, (_, state) in zip(messages, group, strict=True)
                ]
                for reply, context in zip(self._replies(messages, contexts), contexts, strict=True):
                    state = None if reply.has_error() else compat.pack_records(context.state)
                    answers.append((compat.pack(reply), state))
        return Answers(answers, time.perf_counter() - started)

    def _replies(self, messages: list[Message], contexts: list[Context]) -> list[Message]:
        failure = self.failure
        if failure is None:
            try:
                replies = self.app.handle_all(messages, contexts) if self.batched else [self.app(*messages, *contexts)]
                if len(replies) != len(messages) or not all(isinstance(reply, Message) for reply in replies):
                    raise TypeError("The ClientApp must return one Message for each message that it is given.")
                return list(replies)
            except (Exception, SystemExit):
                failure = traceback.format_exc()
        return [compat.error_reply(message, compat.RAISED, failure) for message in messages]

    @contextmanager
    def _one_thread(self) -> Iterator[None]:
        """Sums depend on how they are split between threads, and results must not depend on the machine."""
        with ExitStack() as stack:
            torch = sys.modules.get("torch")
            if torch is not None and (threads := torch.get_num_threads()) != 1:
                torch.set_num_threads(1)
                stack.callback(torch.set_num_threads, threads)
            stack.enter_context(self._pools.limit(limits=1, user_api="blas"))
            yield
