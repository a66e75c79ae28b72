"""A short run of an app in a mirror of its own, which shows what files it writes and whether it can do without some.

One client trains and evaluates once, on a few batches. Its replies stand for all others, so the server can go on.
"""

import filecmp
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast

from flwr.app import Context, Message
from flwr.serverapp import Grid

from tracekit.errors import TracekitError
from tracekit.patches import patched
from tracekit.schema import Phase
from tracekit_flower import compat, engines
from tracekit_flower.confinement.mirror import Mirror
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.confinement.sandbox import Sandbox
from tracekit_flower.project import Project
from tracekit_flower.recorder.server.messages import phase_of
from tracekit_flower.replays.app.configs import Configs
from tracekit_flower.replays.app.loading import DATA_SEED, AppImport, explained, reseed
from tracekit_flower.replays.app.rehearsal import AnyNodes, FunctionApp, Stopped, StoppingGrid
from tracekit_flower.replays.app.server import run_server
from tracekit_flower.replays.app.trial.client import no_lasting_writes, silence
from tracekit_flower.replays.grids import NO_EVALUATION, Participation
from tracekit_flower.replays.sampling import planned_sampling

_BATCHES = 2


class Outcome(NamedTuple):
    """Paths are relative to the app's folder."""

    written: set[Path]
    remade: set[Path]
    """The files that were left out, and that the app made again just as they are."""
    failure: str | None


@dataclass(frozen=True)
class ShortRun:
    """`client` is the one that trains. What the app writes to the paths that the user has `allowed` is dropped."""

    project: Project
    configs: Configs
    client: int
    rounds: int
    allowed: Sequence[Path]

    def without(self, left_out: Iterable[Path]) -> Outcome:
        mirror = Mirror(self.project.folder, left_out=left_out)
        try:
            try:
                with closing(Sandbox(Rules(mirror), self.project.slow_imports)) as sandbox:
                    failure = sandbox.call(_Player(self, mirror).play)
            except TracekitError as error:
                failure = str(error)
            inside = (file for file in mirror.written() if file.is_relative_to(mirror.folder))
            written = {file.relative_to(mirror.folder) for file in inside}
            hidden = written & mirror.left_out
            remade = {name for name in hidden if filecmp.cmp(mirror.folder / name, mirror.app / name, shallow=False)}
            return Outcome(written, remade, failure)
        finally:
            mirror.remove()


class _Player:
    """The run itself, in its sandbox."""

    def __init__(self, run: ShortRun, mirror: Mirror) -> None:
        self._run, self._mirror = run, mirror
        self._configs = replace(run.configs, rounds=run.rounds)
        self._replies: dict[Phase | None, compat.Records] = {}
        self._requests = 0
        self._failure: str | None = None

    def play(self) -> str | None:
        """Why the app failed, if it did."""
        silence()
        handle = partial(self._handle, AppImport(self._run.project, self._mirror))
        with suppress(Stopped), ExitStack() as stack:
            if self._run.allowed:
                stack.enter_context(no_lasting_writes(self._mirror.folder, self._run.allowed))
            if data := sys.modules.get("torch.utils.data"):
                iterate = data.DataLoader.__iter__
                stack.enter_context(patched(data.DataLoader, "__iter__", lambda it: islice(iterate(it), _BATCHES)))
            try:
                engines.run("local", self._serve, partial(FunctionApp, handle), len(self._configs.ids), workers=1)
            except TracekitError as error:
                return self._failure or str(error)
        return self._failure

    def _serve(self, grid: Grid) -> None:
        imported, stopping = AppImport(self._run.project, self._mirror), StoppingGrid(grid, self._stop_before)
        with planned_sampling(cast(Participation, AnyNodes(sorted(grid.get_node_ids())))):
            run_server(imported, stopping, self._configs.run_config(), self._run.rounds, DATA_SEED)

    def _stop_before(self, messages: Sequence[Message]) -> None:
        """A loop of the app's own may not take its number of rounds from the config."""
        self._requests += sum(phase_of(message) == "train" for message in messages)
        if self._failure or self._requests > self._run.rounds * len(self._configs.ids):
            raise Stopped

    def _handle(self, imported: AppImport, message: Message, given: Context) -> Message:
        phase = phase_of(message)
        if phase and phase in self._replies:
            return Message(compat.unpack_records(self._replies[phase]), reply_to=message)
        try:
            with explained("The app's client failed.", self._mirror), imported.entered():
                reseed(DATA_SEED)
                context = self._configs.context(given, self._run.client, alone=False)
                reply: Message = imported.load("clientapp")(message, context)
        except TracekitError as error:
            self._failure = self._failure or (None if NO_EVALUATION in str(error) else str(error))
            return compat.error_reply(message, compat.RAISED, str(error))
        if reply.has_content():
            self._replies[phase] = compat.pack_records(reply.content)
        return reply
