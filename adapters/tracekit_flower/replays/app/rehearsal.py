"""Running an app's client just far enough to see its data."""

import builtins
import io
import json
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from unittest.mock import patch

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from tracekit.errors import ReplayError, TracekitError
from tracekit.schema import Phase
from tracekit_flower import compat, engines
from tracekit_flower.config import Config
from tracekit_flower.confinement.mirror import Mirror
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.confinement.sandbox import Sandbox
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.project import Project
from tracekit_flower.recorder.client import record_client
from tracekit_flower.recorder.server.messages import phase_of
from tracekit_flower.replays.app.assignment import Indices, directed_by
from tracekit_flower.replays.app.configs import Configs, has_model
from tracekit_flower.replays.app.loading import DATA_SEED, AppImport, explained, record_options, reseed, unpartitioned
from tracekit_flower.replays.app.samples import LabelReader, Stock, as_stock, class_names, make_stock, separate
from tracekit_flower.replays.app.server import run_server
from tracekit_flower.replays.grids import NO_EVALUATION, Participation
from tracekit_flower.replays.sampling import planned_sampling

if TYPE_CHECKING:
    from tracekit_torch.steering.datasets import LoaderData
    from tracekit_torch.steering.loaders import Loaders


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

    def __init__(self, session: AppImport, configs: Configs, client: int, alone: bool = True) -> None:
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
        with self.session.entered(), ExitStack() as stack:
            reseed(DATA_SEED)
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
            reseed(DATA_SEED)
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


def loaders_of(session: AppImport) -> "Loaders | None":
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


if TYPE_CHECKING:
    from tracekit_torch.steering.marks import Mark

Stocks = dict[Phase, Stock]


@dataclass(frozen=True)
class Survey:
    """It is empty when the data cannot be steered."""

    stocks: dict[str, Stocks] = field(default_factory=dict)
    """By `place` of a client's node config. Places with the same labels share one value."""
    marks: "dict[Phase, Mark]" = field(default_factory=dict)
    """The roles whose data is in a DataLoader. The others' labels are given to `assignment`."""
    cues: list[Cue] = field(default_factory=list)
    alone: bool = False
    """Whether every client must run as partition 0 of 1."""
    label_key: str | None = None
    problem: str | None = None
    """Why the data, or only its labels, cannot be steered."""

    def distinct(self) -> list[Stocks]:
        return list({id(stocks): stocks for stocks in self.stocks.values()}.values())

    def labelled(self) -> bool:
        return bool(self.stocks) and all(stocks["train"].labels is not None for stocks in self.distinct())

    def names(self) -> dict[str, str]:
        """Class names by label. Empty unless all the training data has classes."""
        return class_names(stock for stocks in self.distinct() for stock in stocks.values()) if self.labelled() else {}

    def classes(self, role: Phase) -> dict[str, int]:
        """Samples by class name, over all the places."""
        counts: Counter[str] = Counter()
        for stocks in self.distinct():
            counts.update(stocks[role].counts() if role in stocks else {})
        return {name: counts[label] for label, name in self.names().items()}


def place(additions: Config) -> str:
    """Clients with the same node config, apart from their numbers, load the same data."""
    return json.dumps(additions, sort_keys=True)


log = logging.getLogger("tracekit")
NO_LOADER = "its client trains without a PyTorch DataLoader, and does not pass its labels to `assignment`"
_STAND_IN = (
    "A replay first runs it as partition 0 of 1, to find all of its data. "
    "Point it at stand-in data with --run-config or --node-config."
)


def discover(project: Project, rules: Rules, configs: Configs) -> Survey:
    """Look at the data of the app's clients. Nothing is trained, unless the app has no data to be found."""
    if "torch" not in project.libraries and "tracekit_flower" not in project.imports:
        return Survey(problem=NO_LOADER)
    mirror = rules.mirror
    scratch = Mirror(project.folder, mirror.allowed, within=mirror.temporary)  # What this server writes is no result.
    try:
        with closing(Sandbox(rules, project.slow_imports)) as sandbox:
            survey = sandbox.call(partial(_survey, project, mirror, scratch, configs))
    except TracekitError as error:
        raise rules.refusal(error) or error from None
    finally:
        scratch.remove()
    if refusal := rules.refusal():
        raise refusal
    return survey


def _survey(project: Project, mirror: Mirror, scratch: Mirror, configs: Configs) -> Survey:
    scout = _Scout(project, mirror, configs)
    scout.run(scratch)
    first = scout.rehearsal
    if isinstance(problem := first.found.get("train", NO_LOADER), str):
        return Survey(problem=problem)
    cues = [cue for cue in scout.cues.values() if cue.phase in first.fruitful]
    reader = LabelReader(
        str(configs.additions(0).get("tracekit-label-key") or record_options.get("label_key") or "") or None
    )
    places: dict[str, Stocks] = {}
    for client, name in enumerate(configs.ids):
        if (where := place(configs.additions(client))) not in places:
            with explained(f"The app's client {name!r} failed.", mirror, _STAND_IN):
                rehearsal = Rehearsal(AppImport(project, mirror), configs, client).repeat(cues) if client else first
                stocks = _stocks(rehearsal, reader)
            if "train" not in stocks:
                raise ReplayError(f"With its node config, client {name!r} does not load data as the first one does.")
            places[where] = next((known for known in places.values() if _alike(known, stocks)), stocks)
    marks = {role: found.mark for role, found in first.found.items() if not isinstance(found, Stock | str)}
    survey = Survey(places, marks, cues, label_key=reader.key, problem=reader.problem)
    return replace(survey, alone=not _works_in_a_fleet(survey, project, mirror, configs))


class _Done(BaseException):
    """Ends the server's run early."""


class _Scout:
    """Plays every client of the server's first round. Once a phase's data is known, that phase's clients fail."""

    def __init__(self, project: Project, mirror: Mirror, configs: Configs) -> None:
        self._project, self._mirror, self._configs = project, mirror, configs
        self.rehearsal = Rehearsal(AppImport(project, mirror), configs, 0)
        self._others = AppImport(project, mirror)
        self.cues: dict[Phase, Cue] = {}
        self._failure: TracekitError | None = None

    def run(self, scratch: Mirror) -> None:
        try:
            engines.run(
                "local", lambda grid: self._serve(grid, scratch), self._client, len(self._configs.ids), workers=1
            )
        except _Done:
            pass
        except TracekitError:
            # A server may well fail when all its clients do.
            if "train" not in self.cues and not self._failure:
                raise
        if self._failure:
            raise self._failure
        if "train" in self.rehearsal.fruitful and "evaluate" not in self.cues:
            # This server may evaluate only in later rounds. The guess costs nothing if the client cannot use it.
            with suppress(Exception):
                self.rehearsal.repeat([cue := self.cues["train"].for_evaluation()])
                self.cues["evaluate"] = cue

    def stop_before(self, messages: Sequence[Message]) -> None:
        again = "train" in self.cues and any(phase_of(message) == "train" for message in messages)
        if again or self._failure or "evaluate" in self.cues or ("train" in self.cues and not self.rehearsal.found):
            raise _Done

    def _serve(self, grid: Grid, scratch: Mirror) -> None:
        config = replace(self._configs, rounds=1).run_config()
        with planned_sampling(cast(Participation, _Anyone(sorted(grid.get_node_ids())))):
            run_server(AppImport(self._project, scratch), _Stopping(grid, self), config, 1, DATA_SEED, rehearsal=True)

    def _client(self) -> Handler:
        return Handler(self._handle)

    def _handle(self, message: Message, context: Context) -> Message:
        phase, reply = phase_of(message), None
        if phase not in self.cues and not self._failure:
            try:
                with explained("The app's client failed.", self._mirror, _STAND_IN):
                    reply = self._play(phase, message, context) if phase else self._answer(message, context)
            except TracekitError as error:
                if not (phase == "evaluate" and NO_EVALUATION in str(error)):
                    self._failure = error
        return reply or compat.error_reply(message, compat.RAISED, "This round only looks for the data.")

    def _play(self, phase: Phase, message: Message, context: Context) -> Message | None:
        cue, works = Cue(phase, compat.pack(message), compat.pack_records(context.state)), has_model(message)
        reply = self.rehearsal.play(phase, message, context)
        if reply is None or works:  # Secure aggregation first exchanges keys, in messages that have no model.
            self.cues[phase] = cue
        return reply

    def _answer(self, message: Message, context: Context) -> Message:
        with self._others.entered(), unpartitioned():
            reseed(DATA_SEED)
            reply: Message = self._others.load("clientapp")(message, self._configs.context(context, 0, alone=True))
        return reply


@dataclass
class _Anyone:
    """Takes the place of a plan's participation, so that no strategy waits for more nodes than there are."""

    nodes: list[int]

    def pick(self, size: int, asked_for: object) -> list[int]:
        return self.nodes[: max(size, 1)]

    def check(self) -> None:
        """Nothing is planned, so nothing can be amiss."""


class _Stopping(GridWrapper):
    def __init__(self, inner: Grid, scout: _Scout) -> None:
        super().__init__(inner)
        self._scout = scout

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        self._scout.stop_before(messages := list(messages))
        return self.inner.push_messages(messages)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        self._scout.stop_before(messages := list(messages))
        replies = self.inner.send_and_receive(messages)
        self._scout.stop_before(())
        return replies


def _stocks(rehearsal: Rehearsal, reader: LabelReader) -> Stocks:
    stocks: Stocks = {}
    samples: dict[Phase, Sequence[Hashable]] = {}
    for role, found in sorted(rehearsal.found.items(), reverse=True):
        if isinstance(found, Stock):
            stocks[role] = found
        elif not isinstance(found, str):
            from tracekit_torch.steering.datasets import identities, read_labels

            with rehearsal.session.entered():
                reseed(DATA_SEED)
                stock = make_stock(len(found.dataset), *read_labels(found, reader))
                stocks[role] = replace(stock, digest=found.digest())
                samples[role] = identities(found.dataset)
    if len(stocks) == 2:
        train, evaluate = stocks["train"], stocks["evaluate"]
        if len(samples) == 2:
            stocks["train"], stocks["evaluate"] = separate(train, evaluate, (samples["train"], samples["evaluate"]))
        elif train.same_labels(evaluate):
            stocks["train"], stocks["evaluate"] = separate(train, evaluate, (range(train.size), range(train.size)))
    return stocks


def _alike(a: Stocks, b: Stocks) -> bool:
    return a.keys() == b.keys() and all(a[role].same_as(b[role]) for role in a)


def _works_in_a_fleet(survey: Survey, project: Project, mirror: Mirror, configs: Configs) -> bool:
    """Whether clients can keep their real `partition-id`, which apps also use for other things than data."""
    last = max(range(len(configs.ids)), key=configs.partitions.__getitem__)
    stocks, found = survey.stocks[place(configs.additions(last))], {}
    wired = [role for role in stocks if role not in survey.marks]
    cues = survey.cues if wired else survey.cues[:1]
    with suppress(Exception):
        found = Rehearsal(AppImport(project, mirror), configs, last, alone=False).repeat(cues).found
    whole = all(isinstance(labels := found.get(role), Stock) and labels.same_labels(stocks[role]) for role in wired)
    if "train" not in found or not whole:
        why = "so that each loads all the data" if found else f"since it fails as the last of {len(configs.ids):,}"
        log.info("Every client of the app runs as partition 0 of 1, %s. Its node config has its `tracekit-id`.", why)
    return "train" in found and whole
