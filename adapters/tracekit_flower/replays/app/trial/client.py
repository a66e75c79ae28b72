"""The ClientApp of a trial: that of a replay, which also tells what the app looked at, and stops a long turn."""

import builtins
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, ClassVar

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from tracekit.patches import patched
from tracekit_flower import compat
from tracekit_flower.recorder.server.messages import phase_of
from tracekit_flower.replays.app.client import AppClientMaker
from tracekit_flower.replays.app.rehearsal import FunctionApp, Stopped, no_appending
from tracekit_flower.replays.app.trial.reads import MESSAGE, NODE_CONFIG, RUN_CONFIG, Read, Reads

_KEY = "tracekit.trial"
TOO_LONG = "The trial turn was stopped, since it takes more than a few seconds."
_TRAINING_SECONDS, _UNSTEERED_SECONDS = 5, 15


@dataclass(frozen=True)
class TrialRequest:
    """What a trial adds to a message."""

    watched: bool = True
    """Whether the app's configs note what it reads. If not, they are of their usual types."""
    changes: dict[str, float] = field(default_factory=dict)
    """Values to put under these keys, in whichever config has them."""

    def add_to(self, message: Message) -> None:
        message.content = RecordDict({**message.content, _KEY: ConfigRecord({"json": json.dumps(vars(self))})})


@dataclass(frozen=True)
class Lookups:
    """What the app was given in one call, and what it looked at."""

    given: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The numbers and texts in each config, by source."""
    reads: list[Read] = field(default_factory=list)
    earlier: list[Read] = field(default_factory=list)
    """The looks of its process before this call, as when it was imported."""

    @classmethod
    def take_from(cls, reply: Message) -> "Lookups":
        if not reply.has_content() or _KEY not in reply.content:
            return cls()
        given, *lists = json.loads(str(reply.content[_KEY]["json"]))
        del reply.content[_KEY]
        return cls(given, *([Read(*read) for read in reads] for reads in lists))


@dataclass(frozen=True)
class TrialClientMaker:
    maker: AppClientMaker
    diverted: tuple[Path, ...]
    """The paths that the app may change in a replay, and so not in a trial."""
    isolated: ClassVar[bool] = True

    def __call__(self) -> ClientApp:
        return FunctionApp(_TrialClient(self).handle)


class _TrialClient:
    """It has the process to itself."""

    def __init__(self, trial: TrialClientMaker) -> None:
        silence()
        maker = trial.maker
        self._is_steered = bool(maker.data.sets)
        self._reads = Reads(maker.mirror.folder)
        self._reads.watch_process()
        self._for_good = ExitStack()
        self._for_good.enter_context(no_lasting_writes(maker.mirror.folder, trial.diverted))
        self._request, self._given = TrialRequest(), dict[str, dict[str, Any]]()
        self._states: dict[int, compat.Records] = {}
        self._earlier: dict[Read, None] = {}
        self._app = replace(maker, wrap=lambda app: FunctionApp(partial(self._run, app)))()

    def handle(self, message: Message, context: Context) -> Message:
        is_turn = _KEY in message.content
        self._request = TrialRequest(**json.loads(str(message.content[_KEY]["json"]))) if is_turn else TrialRequest()
        message.content.pop(_KEY, None)
        if is_turn and phase_of(message) == "train":  # Every turn is its node's first, as secure aggregation needs.
            first = self._states.setdefault(context.node_id, compat.pack_records(context.state))
            context.state = compat.unpack_records(first)
        self._earlier |= dict.fromkeys(self._reads.take())
        reply: Message = self._app(message, context)
        if is_turn and reply.has_content():
            lookups = [self._given, list(self._reads.seen), list(self._earlier)]
            reply.content[_KEY] = ConfigRecord({"json": json.dumps(lookups)})
        return reply

    def _run(self, app: ClientApp, message: Message, context: Context) -> Message:
        """The app's own call, once the replay has set its configs."""
        configs: list[tuple[str, MutableMapping[str, Any]]] = [(RUN_CONFIG, context.run_config)]
        configs += [(NODE_CONFIG, context.node_config)]
        configs += [(MESSAGE, record) for record in message.content.config_records.values()]
        self._given = {}
        for source, config in configs:
            for key in self._request.changes.keys() & config.keys():
                value = self._request.changes[key]
                config[key] = str(value) if isinstance(config[key], str) else value
            plain = {key: value for key, value in config.items() if isinstance(value, int | float | str)}
            self._given.setdefault(source, {}).update(plain)
        with suppress(Stopped), ExitStack() as stack:
            stack.enter_context(_time_limit(0 if self._is_steered else _UNSTEERED_SECONDS))
            if self._request.watched:
                stack.enter_context(self._reads.of_call(message, context))
            reply: Message = app(message, context)
            return reply
        return compat.error_reply(message, compat.RAISED, TOO_LONG)


@contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    """Raise `Stopped` after `seconds`, unless that is 0, or a few seconds after a PyTorch optimizer's first step."""
    steps = 0

    def stop(*_: object) -> None:
        raise Stopped

    def stepped(*_: object) -> None:
        nonlocal steps
        steps += 1
        if steps == 1:
            signal.alarm(_TRAINING_SECONDS)

    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, stop))
        stack.callback(signal.alarm, 0)
        if "torch" in sys.modules:
            from torch.optim.optimizer import register_optimizer_step_post_hook

            stack.enter_context(register_optimizer_step_post_hook(stepped))
        signal.alarm(seconds)
        yield


def silence() -> None:
    """Drop all that this process prints from now on. The losses of a trial mean nothing."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)


@contextmanager
def no_lasting_writes(folder: Path, diverted: Sequence[Path]) -> Iterator[None]:
    """Drop what the code in `folder` appends to files, and what Python and PyTorch write to the `diverted` paths.

    The sandbox refuses any other write to those.
    """

    def is_diverted(file: Any) -> bool:
        return isinstance(file, str | os.PathLike) and any(map(Path(file).resolve().is_relative_to, diverted))

    def dropping_open(open_file: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode[0] in "wax" and is_diverted(file):
            return open_file(os.devnull, mode.replace("x", "w"), *args, **kwargs)
        return open_file(file, mode, *args, **kwargs)

    def dropping_save(save: Callable[..., None], value: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not is_diverted(f):
            save(value, f, *args, **kwargs)

    def dropping_mkdir(make: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if not is_diverted(path):
            make(path, *args, **kwargs)

    with ExitStack() as stack:
        if diverted:
            opener = wraps(io.open)(partial(dropping_open, io.open))
            stack.enter_context(patched(builtins, "open", opener))
            stack.enter_context(patched(io, "open", opener))
            stack.enter_context(patched(os, "mkdir", partial(dropping_mkdir, os.mkdir)))
            if torch := sys.modules.get("torch"):
                stack.enter_context(patched(torch, "save", partial(dropping_save, torch.save)))
        stack.enter_context(no_appending(folder))
        yield
