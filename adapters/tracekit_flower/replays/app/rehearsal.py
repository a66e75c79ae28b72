"""Running an app's client just far enough to see its data."""

import builtins
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from tracekit.schema import Phase
from tracekit_flower import compat
from tracekit_flower.recorder.client import record_client
from tracekit_flower.replays.app.chance import seeded
from tracekit_flower.replays.app.configs import Configs
from tracekit_flower.replays.app.partitions import unpartitioned
from tracekit_flower.replays.app.session import Session
from tracekit_flower.replays.app.stock import Stock, as_stock
from tracekit_flower.replays.app.wiring import Indices, directed_by

if TYPE_CHECKING:
    from tracekit_torch.steering.datasets import LoaderData
    from tracekit_torch.steering.loaders import Loaders

DATA_SEED = 0
"""Whatever loads and splits the data does so under this seed, so that every process gets the same split."""


class _Enough(BaseException):
    """Not an Exception, which the app might catch."""


@dataclass(frozen=True)
class Cue:
    """A message and a node's state, with which any process can repeat a rehearsal."""

    phase: Phase
    message: compat.Packed
    state: compat.Records

    def for_evaluation(self) -> "Cue":
        message = compat.unpack(self.message)
        message.metadata.message_type = "evaluate"
        message.content = RecordDict(
            {name.replace("fitins.", "evaluateins."): it for name, it in message.content.items()}
        )
        return Cue("evaluate", compat.pack(message), self.state)


class Handler(ClientApp):
    """A ClientApp that is one function."""

    def __init__(self, handle: Callable[[Message, Context], Message]) -> None:
        super().__init__()
        self._handle = handle

    def __call__(self, message: Message, context: Context) -> Message:
        return self._handle(message, context)


class Rehearsal:
    """One client's calls on an import of the app of their own, so that what it caches is not seen by any other."""

    def __init__(self, session: Session, configs: Configs, client: int, alone: bool = True) -> None:
        self.session, self._configs, self._client, self._alone = session, configs, client, alone
        self.found: dict[Phase, LoaderData | Stock | str] = {}
        """For each role: a loader's data, the labels given to `assignment`, or why the loader cannot be steered."""
        self.fruitful: set[Phase] = set()
        """The phases whose calls found something."""
        self._phase: Phase = "train"
        self._stopped = False
        self._partitioned: dict[Phase, Stock] = {}

    def repeat(self, cues: list[Cue]) -> "Rehearsal":
        for cue in cues:
            message, state = compat.unpack(cue.message), compat.unpack_records(cue.state)
            self.play(cue.phase, message, Context(compat.RUN_ID, message.metadata.dst_node_id, {}, state, {}))
        return self

    def play(self, phase: Phase, message: Message, context: Context) -> Message | None:
        """The reply, or None if the call was stopped because the data was found."""
        self._phase, finder, before = phase, None, dict(self.found)
        context = self._configs.context(context, self._client, self._alone)
        with self.session.active(), seeded(DATA_SEED), ExitStack() as stack:
            if self._loaders is not None:
                from tracekit_torch.steering.loaders import LoaderFinder

                finder = LoaderFinder(self._loaders, phase, self._stop, getattr(before.get("train"), "mark", None))
                stack.enter_context(finder.watching())
            for part in (_no_appending(self.session.mirror.folder), unpartitioned(), directed_by(self)):
                stack.enter_context(part)
            app = self.session.load("clientapp")
            reply = self._until_stopped(app, message, context)
        for role, source in finder.sources().items() if finder else ():
            if not isinstance(self.found.get(role), Stock):
                self.found[role] = source
        for role, stock in self._partitioned.items():
            if reply is not None and isinstance(self.found.get(role, ""), str):
                self.found[role] = stock
        if any(it is not before.get(role) and not isinstance(it, str) for role, it in self.found.items()):
            self.fruitful.add(phase)
        return reply

    def _until_stopped(self, app: ClientApp, message: Message, context: Context) -> Message | None:
        self._stopped = False
        try:
            with seeded(DATA_SEED):
                # Recorded, so that what the app declares ends with this call.
                reply: Message = record_client(app, announce=False)(message, context)
        except (_Enough, Exception):
            if not self._stopped:  # Lightning raises an error of its own as it cleans up.
                raise
        return None if self._stopped else reply

    def _stop(self) -> None:
        self._stopped = True
        raise _Enough

    def values(self) -> dict[str, Any]:
        return {}

    def pick(self, offers: dict[Phase, Any], explicit: bool) -> dict[Phase, Indices]:
        stocks = {role: as_stock(labels) for role, labels in offers.items()}
        if not explicit:  # A DataLoader may follow, and steering that is exact even after the app's own split.
            self._partitioned |= stocks
            return {}
        self.found = {**self.found, **stocks, **{r: s for r, s in self.found.items() if isinstance(s, Stock)}}
        if self._phase in offers:
            self._stop()
        return {}

    @cached_property
    def _loaders(self) -> "Loaders | None":
        return loaders_of(self.session)


def loaders_of(session: Session) -> "Loaders | None":
    """A new register of the app's DataLoaders, if it uses PyTorch. The session must be active."""
    if "torch" not in session.project.libraries or "torch" not in sys.modules:
        return None
    from tracekit_torch.steering.loaders import Loaders

    return Loaders(session.mirror.folder)


@contextmanager
def _no_appending(folder: Path) -> Iterator[None]:
    """Drop the text that the code in `folder` appends to files, so that a rehearsal leaves no lines in its logs."""
    open_file = io.open

    def dropping_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode in ("a", "at"):
            caller = sys._getframe(1)
            while caller.f_back and caller.f_globals.get("__name__", "").startswith("pathlib"):
                caller = caller.f_back
            if Path(caller.f_code.co_filename).is_relative_to(folder):
                file = os.devnull
        return open_file(file, mode, *args, **kwargs)

    # Like the built-in, a partial does not become a method when a library stores it on a class.
    opener = wraps(open_file)(partial(dropping_open))
    with patch.object(builtins, "open", opener), patch.object(io, "open", opener):
        yield
