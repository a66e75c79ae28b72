"""Finding an app's data: its server runs until it has asked for training and evaluation, and its client rehearses."""

import logging
from collections.abc import Hashable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from flwr.app import Context, Message
from flwr.serverapp import Grid

from tracekit.errors import ReplayError, TracekitError
from tracekit.schema import Phase
from tracekit_flower import compat, engines
from tracekit_flower.confinement.mirror import Mirror
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.confinement.sandbox import Sandbox
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.project import Project
from tracekit_flower.replays.app.chance import seeded
from tracekit_flower.replays.app.configs import Configs
from tracekit_flower.replays.app.failures import explained
from tracekit_flower.replays.app.labelling import LabelReader
from tracekit_flower.replays.app.messages import has_model, work_of
from tracekit_flower.replays.app.partitions import unpartitioned
from tracekit_flower.replays.app.rehearsal import DATA_SEED, Cue, Handler, Rehearsal
from tracekit_flower.replays.app.server import run_server
from tracekit_flower.replays.app.session import Session
from tracekit_flower.replays.app.stock import Stock, make_stock, separate
from tracekit_flower.replays.app.survey import Stocks, Survey, place
from tracekit_flower.replays.grids import NO_EVALUATION, Participation
from tracekit_flower.replays.sampling import planned_sampling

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
    reader = LabelReader(str(configs.additions(0).get("tracekit-label-key") or first.session.label_key or "") or None)
    places: dict[str, Stocks] = {}
    for client, name in enumerate(configs.ids):
        if (where := place(configs.additions(client))) not in places:
            with explained(f"The app's client {name!r} failed.", mirror, _STAND_IN):
                rehearsal = Rehearsal(Session(project, mirror), configs, client).repeat(cues) if client else first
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
        self.rehearsal = Rehearsal(Session(project, mirror), configs, 0)
        self._others = Session(project, mirror)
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
        again = "train" in self.cues and any(work_of(message) == "train" for message in messages)
        if again or self._failure or "evaluate" in self.cues or ("train" in self.cues and not self.rehearsal.found):
            raise _Done

    def _serve(self, grid: Grid, scratch: Mirror) -> None:
        config = replace(self._configs, rounds=1).run_config()
        with planned_sampling(cast(Participation, _Anyone(sorted(grid.get_node_ids())))):
            run_server(Session(self._project, scratch), _Stopping(grid, self), config, 1, DATA_SEED, rehearsal=True)

    def _client(self) -> Handler:
        return Handler(self._handle)

    def _handle(self, message: Message, context: Context) -> Message:
        phase, reply = work_of(message), None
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
        with self._others.active(), seeded(DATA_SEED), unpartitioned():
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

            with rehearsal.session.active(), seeded(DATA_SEED):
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
        found = Rehearsal(Session(project, mirror), configs, last, alone=False).repeat(cues).found
    whole = all(isinstance(labels := found.get(role), Stock) and labels.same_labels(stocks[role]) for role in wired)
    if "train" not in found or not whole:
        why = "so that each loads all the data" if found else f"since it fails as the last of {len(configs.ids):,}"
        log.info("Every client of the app runs as partition 0 of 1, %s. Its node config has its `tracekit-id`.", why)
    return "train" in found and whole
