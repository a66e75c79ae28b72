"""A rehearsal: running an app's client just far enough to see what it would train on.

`FirstRound` runs the app's server until it has asked for training and for evaluation. It keeps those messages, with
which any process can repeat the rehearsal.
"""

import builtins
import io
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from tracekit.errors import TracekitError
from tracekit.patches import patched
from tracekit.schema import Phase
from tracekit_flower import compat, engines
from tracekit_flower.confinement.mirror import Mirror
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.confinement.sandbox import Sandbox
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.project import Project
from tracekit_flower.recorder.client import record_client
from tracekit_flower.recorder.server.messages import phase_of
from tracekit_flower.replays.app.arrays import ArrayReader, Arrays
from tracekit_flower.replays.app.assignment import Indices, run_by
from tracekit_flower.replays.app.configs import Configs
from tracekit_flower.replays.app.loading import DATA_SEED, AppImport, explained, reseed, unpartitioned
from tracekit_flower.replays.app.samples import (
    LabelReader,
    SampleSet,
    as_sample_set,
    make_sample_set,
    separate,
)
from tracekit_flower.replays.app.server import run_server
from tracekit_flower.replays.grids import NO_EVALUATION, Participation
from tracekit_flower.replays.sampling import planned_sampling

if TYPE_CHECKING:
    from tracekit_torch.steering.datasets import LoaderData
    from tracekit_torch.steering.loaders import LoaderFinder, Loaders

log = logging.getLogger("tracekit")
T = TypeVar("T")
SampleSets = dict[Phase, SampleSet]
STAND_IN_ADVICE = (
    "A replay first runs it as partition 0 of 1, to find all of its data. "
    "Point it at stand-in data with --run-config or --node-config."
)


class SavedCall(NamedTuple):
    """A message and its node's state, with which any process can repeat a rehearsal."""

    message: compat.Packed
    state: compat.Records

    def unpack(self) -> tuple[Message, Context]:
        message, state = compat.unpack(self.message), compat.unpack_records(self.state)
        return message, Context(compat.RUN_ID, message.metadata.dst_node_id, {}, state, {})

    def as_evaluation(self) -> "SavedCall":
        message = compat.unpack(self.message)
        message.metadata.message_type = "evaluate"
        records = {name.replace("fitins.", "evaluateins."): record for name, record in message.content.items()}
        message.content = RecordDict(records)
        return SavedCall(compat.pack(message), self.state)


def scratch_mirror(mirror: Mirror) -> Mirror:
    """Another mirror of the same app, among the temporary files of `mirror`."""
    return Mirror(mirror.app, mirror.allowed, within=mirror.temporary, left_out=mirror.left_out)


def run_confined(project: Project, rules: Rules, function: Callable[[], T]) -> T:
    """Call `function` in a sandbox of its own. A refused write is an error, even if the app goes on."""
    try:
        with closing(Sandbox(rules, project.slow_imports)) as sandbox:
            result = sandbox.call(function)
    except TracekitError as error:
        raise rules.refusal(error) or error from None
    if refusal := rules.refusal():
        raise refusal
    return result


class Stopped(BaseException):
    """Ends the app's code early. It is not an Exception, which the app might catch."""


class Rehearsal:
    """One client's calls on an import of the app of their own, so that what it caches is not seen by any other.

    `alone` is for a client that is to load all the data. Unless `partitioned`, Flower Datasets hands over whole splits.
    """

    def __init__(
        self,
        project: Project,
        mirror: Mirror,
        configs: Configs,
        client: int,
        alone: bool = True,
        partitioned: bool = False,
        arrays: Arrays | None = None,
    ) -> None:
        self.project, self.mirror, self.configs = project, mirror, configs
        self.arrays = arrays or Arrays()
        """Where an app without a DataLoader holds its samples, once that is known."""
        self.found: dict[Phase, LoaderData | SampleSet | str] = {}
        """For each phase: a loader's data, the labels given to `assignment`, or why the loader cannot be steered."""
        self.phases_with_data: set[Phase] = set()
        """The phases whose calls found something."""
        self.has_batch_norm = False
        self._client, self._alone = client, alone
        self._splits: Callable[[], ExitStack] = ExitStack if partitioned else unpartitioned
        self._labelled: SampleSets | None = None
        self._import = AppImport(project, mirror)
        self._loaders = loaders_of(self._import)
        self._app: ClientApp | None = None
        self._phase: Phase = "train"
        self._stopped = False
        self._partitioned: SampleSets = {}

    def repeat(self, calls: Iterable[SavedCall]) -> "Rehearsal":
        for call in calls:
            self.play(*call.unpack())
        return self

    def without_arrays(self) -> "Rehearsal":
        """The same client in a new import, whose calls are not stopped where they hold their arrays."""
        return Rehearsal(self.project, self.mirror, self.configs, self._client, self._alone)

    def turn_to(self, client: int) -> "Rehearsal":
        """Go on as another client in the same import, which spares loading what the app has cached."""
        self._client, self._labelled = client, None
        self.found, self._partitioned = {}, {}
        return self

    def play(self, message: Message, context: Context) -> Message | None:
        """The app's reply to a request to train or evaluate, or None if it was stopped because the data was found."""
        self._phase = phase_of(message) or "train"
        before, finder = dict(self.found), None
        if self._loaders is not None:
            from tracekit_torch.steering.loaders import LoaderFinder

            finder = LoaderFinder(self._loaders, self._phase, self._stop, getattr(before.get("train"), "mark", None))
        watching = self._watching(finder) if finder else nullcontext()
        reader = ArrayReader(self.arrays, self._phase, self.mirror.folder, self._stop)
        context = self.configs.context(context, self._client, self._alone)
        with self._import.entered(), watching, no_appending(self.mirror.folder), self._splits(), run_by(self):
            with reader.watching():
                reply = self._until_stopped(message, context)
            self._note(reader.found(reply))
        if finder:
            self._note(finder.sources())
        for phase, offered in self._partitioned.items():
            if reply is not None and isinstance(self.found.get(phase, ""), str):
                self.found[phase] = offered
        if any(it is not before.get(phase) and not isinstance(it, str) for phase, it in self.found.items()):
            self.phases_with_data.add(self._phase)
        return reply

    def entered(self) -> AbstractContextManager[None]:
        """For reading the data sets that were found."""
        return self._import.entered()

    def loaded(self) -> "dict[Phase, LoaderData]":
        """What was found in DataLoaders."""
        return {phase: found for phase, found in self.found.items() if not isinstance(found, SampleSet | str)}

    def labelled(self, reader: LabelReader) -> SampleSets:
        """The data that was found, with its labels. No call may be played after this."""
        if self._labelled is not None:
            return self._labelled
        sets: SampleSets = {}
        for phase, found in sorted(self.found.items(), reverse=True):  # Training decides the labels' key.
            if isinstance(found, SampleSet):
                sets[phase] = found
            elif not isinstance(found, str):
                from tracekit_torch.steering.datasets import read_labels

                with self.entered():
                    reseed(DATA_SEED)
                    labelled = make_sample_set(len(found.dataset), *read_labels(found, reader))
                    sets[phase] = replace(labelled, digest=found.digest())
        self._labelled = sets
        return sets

    def sample_sets(self, reader: LabelReader) -> SampleSets:
        """The same, with no sample left in both sets."""
        sets = self.labelled(reader)
        if len(self.loaded()) == 2:
            from tracekit_torch.steering.datasets import identities

            with self.entered():
                return separate(sets, {phase: identities(found.dataset) for phase, found in self.loaded().items()})
        if len(sets) == 2 and sets["train"].same_labels(sets["evaluate"]):
            return separate(sets, dict.fromkeys(sets, range(sets["train"].size)))
        return sets

    def values(self) -> dict[str, Any]:
        return {}

    def pick(self, offers: dict[Phase, Any], explicit: bool) -> dict[Phase, Indices]:
        sets = {phase: as_sample_set(labels) for phase, labels in offers.items()}
        if not explicit:  # A DataLoader may follow, and steering that is exact even after the app's own split.
            self._partitioned |= sets
            return {}
        self._note(sets)
        if self._phase in offers:
            self._stop()
        return {}

    @contextmanager
    def _watching(self, finder: "LoaderFinder") -> Iterator[None]:
        from tracekit_torch.steering.batch_norm import noting_batch_norm

        with finder.watching(), noting_batch_norm(partial(setattr, self, "has_batch_norm", True)):
            yield

    def _note(self, found: "Mapping[Phase, LoaderData | SampleSet | str]") -> None:
        """The first labels that the app gives to `assignment` win over anything else."""
        for phase, data in found.items():
            if not isinstance(self.found.get(phase), SampleSet):
                self.found[phase] = data

    def _until_stopped(self, message: Message, context: Context) -> Message | None:
        reseed(DATA_SEED)
        self._app = self._import.load("clientapp")
        self._stopped = False
        reseed(DATA_SEED)
        try:
            # Recorded, so that what the app declares ends with this call.
            reply: Message = record_client(self._app, announce=False)(message, context)
        except (Stopped, Exception):
            if not self._stopped:  # Lightning raises an error of its own as it cleans up.
                raise
        return None if self._stopped else reply

    def _stop(self) -> None:
        if self._app is not None:  # A pass over a loader while the app is being imported is not training.
            self._stopped = True
            raise Stopped


class FirstRound:
    """Plays every client of the server's first round. Once a phase's data is known, that phase's clients fail."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal
        self._for_queries = AppImport(rehearsal.project, rehearsal.mirror)
        self._calls: dict[Phase, SavedCall] = {}
        self._failure: TracekitError | None = None

    @property
    def client_failed(self) -> bool:
        """Whether the client's own code raised."""
        return self._failure is not None and self._failure.__cause__ is not None

    def run(self, server_mirror: Mirror) -> dict[Phase, SavedCall]:
        """Run the server for as long as needed, and return its first call of each phase."""
        serve, nodes = partial(self._serve, server_mirror), len(self._rehearsal.configs.ids)
        try:
            with suppress(Stopped):
                engines.run("local", serve, partial(FunctionApp, self._handle), nodes, workers=1)
        except TracekitError:
            # A server may well fail when all its clients do.
            if "train" not in self._calls and not self._failure:
                raise
        if self._failure:
            raise self._failure
        if ("train" in self._rehearsal.phases_with_data or self._may_have_arrays()) and "evaluate" not in self._calls:
            # This server may evaluate only in later rounds. The guess costs nothing if the client cannot use it.
            with suppress(Exception):
                guess = self._calls["train"].as_evaluation()
                self._rehearsal.repeat([guess])
                self._calls["evaluate"] = guess
        return self._calls

    def _stop_before(self, messages: Sequence[Message]) -> None:
        """Stop the server if there is nothing more to learn from it."""
        if self._failure or "evaluate" in self._calls:
            raise Stopped
        may_have_data = self._rehearsal.found or self._may_have_arrays()
        if "train" in self._calls and (not may_have_data or "train" in map(phase_of, messages)):
            raise Stopped

    def _may_have_arrays(self) -> bool:
        """Whether the client has trained without showing its data, which may yet be found in its variables."""
        return "train" in self._calls and not self._rehearsal.found and self._rehearsal.project.may_train_on_arrays

    def _serve(self, mirror: Mirror, grid: Grid) -> None:
        imported = AppImport(self._rehearsal.project, mirror)
        config = replace(self._rehearsal.configs, rounds=1).run_config()
        with planned_sampling(cast(Participation, AnyNodes(sorted(grid.get_node_ids())))):
            run_server(imported, StoppingGrid(grid, self._stop_before), config, 1, DATA_SEED, rehearsal=True)

    def _handle(self, message: Message, context: Context) -> Message:
        phase, reply = phase_of(message), None
        if phase not in self._calls and not self._failure:
            try:
                with explained("The app's client failed.", self._rehearsal.mirror, STAND_IN_ADVICE):
                    reply = self._play(phase, message, context) if phase else self._answer(message, context)
            except TracekitError as error:
                if not (phase == "evaluate" and (NO_EVALUATION in str(error) or self._may_have_arrays())):
                    self._failure = error
        return reply or compat.error_reply(message, compat.RAISED, "This round only looks for the data.")

    def _play(self, phase: Phase, message: Message, context: Context) -> Message | None:
        call = SavedCall(compat.pack(message), compat.pack_records(context.state))
        is_work = has_model(message)  # Secure aggregation first exchanges keys, in messages that have no model.
        reply = self._rehearsal.play(message, context)
        if reply is None or is_work:
            self._calls[phase] = call
        return reply

    def _answer(self, message: Message, context: Context) -> Message:
        context = self._rehearsal.configs.context(context, 0, alone=True)
        with self._for_queries.entered(), unpartitioned():
            reseed(DATA_SEED)
            reply: Message = self._for_queries.load("clientapp")(message, context)
        return reply


@dataclass
class AnyNodes:
    """Takes the place of a plan's participation, so that no strategy waits for more nodes than there are."""

    nodes: list[int]

    def pick(self, size: int, *_: object) -> list[int]:
        return self.nodes[: max(size, 1)]

    def check(self) -> None:
        """Nothing is planned, so nothing can be amiss."""


class StoppingGrid(GridWrapper):
    """Lets `stop_before` end the server, by raising before any messages go out and after their replies are in."""

    def __init__(self, inner: Grid, stop_before: Callable[[Sequence[Message]], None]) -> None:
        super().__init__(inner)
        self._stop_before = stop_before

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        self._stop_before(messages)
        return self.inner.push_messages(messages)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        messages = list(messages)
        self._stop_before(messages)
        replies = self.inner.send_and_receive(messages)
        self._stop_before(())
        return replies


class FunctionApp(ClientApp):
    """A ClientApp that is one function."""

    def __init__(self, handle: Callable[[Message, Context], Message]) -> None:
        super().__init__()
        self._handle = handle

    def __call__(self, message: Message, context: Context) -> Message:
        return self._handle(message, context)


def has_model(message: Message) -> bool:
    return message.has_content() and any(len(record) for record in message.content.array_records.values())


def loaders_of(imported: AppImport) -> "Loaders | None":
    """A new register of the app's DataLoaders, if it uses PyTorch."""
    if "torch" not in imported.project.libraries or "torch" not in sys.modules:
        return None
    from tracekit_torch.steering.loaders import Loaders

    return Loaders(imported.mirror.folder)


@contextmanager
def no_appending(folder: Path) -> Iterator[None]:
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
    with patched(builtins, "open", opener), patched(io, "open", opener):
        yield
