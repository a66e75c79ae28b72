"""The ClientApp of a replay: the user's own, steered by each message's assignment, and recorded."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from tracekit.errors import ReplayError, TracekitError
from tracekit.planning.assignments import Assignment
from tracekit.schema import Phase
from tracekit.seeds import derive_seed
from tracekit_flower import compat
from tracekit_flower.confinement import sandbox
from tracekit_flower.confinement.mirror import Mirror
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.engines.host import Answers, Host
from tracekit_flower.project import Project, shipped
from tracekit_flower.recorder.client import record_client
from tracekit_flower.recorder.server.messages import phase_of
from tracekit_flower.replays import workload
from tracekit_flower.replays.app.assignment import Indices, directed_by
from tracekit_flower.replays.app.configs import Configs, correct_weight, has_model, tell_proximal_mu
from tracekit_flower.replays.app.loading import DATA_SEED, AppImport, explained, record_options, reseed, unpartitioned
from tracekit_flower.replays.app.rehearsal import Handler, Rehearsal, Survey, loaders_of, place
from tracekit_flower.replays.app.samples import Dealer, as_stock

log = logging.getLogger("tracekit")


@dataclass(frozen=True)
class ClientMaker:
    """All that a worker needs to run the app's clients."""

    project: Project
    rules: Rules
    """Rehearsals run in the mirror of these."""
    mirror: Mirror
    configs: Configs
    survey: Survey
    seed: int
    model_seed: int
    totals: dict[Phase, dict[str, int]]
    proximal_mu: float | None
    """None when the app keeps its own strategy."""
    isolated: ClassVar[bool] = True

    def __call__(self) -> ClientApp:
        if not sandbox.is_confined():
            return Handler(_ClusterClient(self).handle)
        sandbox.keep_to(self.rules)
        return Handler(_Client(self).handle)


class _ClusterClient:
    """A running Ray cluster's workers were not started from the replay's sandbox, so each has one of its own."""

    host: ClassVar[Host]
    """In that sandbox."""

    def __init__(self, maker: ClientMaker) -> None:
        if not maker.mirror.is_here():
            folder, allowed = shipped(maker.project.folder), maker.mirror.allowed
            outer = Mirror(folder, allowed)
            rehearsals_write = maker.mirror.top != maker.rules.mirror.top
            mirror = Mirror(folder, allowed, within=outer.temporary) if rehearsals_write else outer
            maker = replace(maker, rules=Rules(outer), mirror=mirror)
        self._maker = maker  # A mirror lasts as long as its owner.
        self._sandbox = sandbox.Sandbox(maker.rules, maker.project.slow_imports)
        self._sandbox.call(partial(self._take_on, maker))

    def handle(self, message: Message, context: Context) -> Message:
        if not self._sandbox.by_kernel:
            log.warning("%s", sandbox.UNSEEN)
        request = compat.pack(message), compat.pack_records(context.state)
        [(packed, state)] = self._sandbox.call(partial(self._answer, request)).replies
        if state is not None:
            context.state = compat.unpack_records(state)
        reply = compat.unpack(packed)
        refusal = self._sandbox.rules.refusal(ReplayError(reply.error.reason) if reply.has_error() else None)
        return compat.error_reply(message, compat.RAISED, str(refusal)) if refusal else reply

    @classmethod
    def _take_on(cls, maker: ClientMaker) -> None:
        cls.host = Host(maker, len(maker.configs.ids))

    @classmethod
    def _answer(cls, request: tuple[compat.Packed, compat.Records]) -> Answers:
        return cls.host.answer([request])


class _Client:
    def __init__(self, maker: ClientMaker) -> None:
        self.maker = maker
        self._mirror = maker.mirror
        self._session = AppImport(maker.project, self._mirror)
        self._shelf: _Shelf | None = None
        self._call: _Call | None = None
        self._session.enter()
        reseed(DATA_SEED)
        with ExitStack() as stack:
            self.loaders = loaders_of(self._session)
            if self.loaders is not None:  # Some apps make their loaders when they are imported.
                stack.enter_context(self.loaders.watched())
            if maker.survey.stocks:
                stack.enter_context(unpartitioned())
            self.app = self._session.load("clientapp")
        self._unpartitioned = unpartitioned() if maker.survey.stocks else None
        # The data is a stand-in, so the app's privacy mods are no reason to hold back its labels.
        options = {
            "labels": "exact",
            "update_norms": True,
            "label_key": maker.survey.label_key or record_options.get("label_key"),
        }
        self._recorded = record_client(Handler(self._run), announce=False, **options)

    def handle(self, message: Message, given: Context) -> Message:
        try:
            with explained("", self._mirror):
                return self._handle(message, given)
        except TracekitError as error:
            return compat.error_reply(message, compat.RAISED, str(error))

    def _handle(self, message: Message, given: Context) -> Message:
        maker, phase = self.maker, phase_of(message)
        assignment = workload.take_assignment(message) if workload.KEY in message.content else None
        client = assignment.index if assignment else int(given.node_config["partition-id"])
        self._call = _Call(self, phase, assignment, self._shelf_of(client)) if assignment and phase else None
        context = maker.configs.context(given, client, maker.survey.alone or bool(self._call and self._call.unsteered))
        # A legacy server may ask any client for the initial model.
        reseed(self._call.first_seed if self._call else maker.model_seed)
        reply: Message = self._recorded(message, context)
        given.state = context.state
        return reply

    def _run(self, message: Message, context: Context) -> Message:
        if self._call:
            return self._call.run(message, context)
        with ExitStack() as stack:
            if self.loaders is not None:
                stack.enter_context(self.loaders.watched())
            reply: Message = self.app(message, context)
        return reply

    def _shelf_of(self, client: int) -> "_Shelf":
        """Loading the data is not part of a client's measured time."""
        maker, where = self.maker, place(self.maker.configs.additions(client))
        if self._shelf is None or self._shelf.place != where:
            self._shelf = None  # One place's data at a time.
            session = AppImport(maker.project, maker.rules.mirror)
            self._shelf = _Shelf(maker, where, Rehearsal(session, maker.configs, client))
        return self._shelf


class _Shelf:
    """The data that the clients of one place draw from."""

    def __init__(self, maker: ClientMaker, where: str, rehearsal: Rehearsal) -> None:
        survey, names = maker.survey, maker.survey.names()
        self.place, self.stocks = where, survey.stocks.get(where, {})
        self.dealers = {
            role: Dealer(stock, names, maker.totals[role], maker.seed) for role, stock in self.stocks.items()
        }
        found = rehearsal.repeat(survey.cues).found if survey.marks else {}
        self.datasets: dict[Phase, Any] = {role: getattr(found.get(role), "dataset", ()) for role in survey.marks}
        for role, dataset in self.datasets.items():
            if len(dataset) != self.stocks[role].size:
                raise ReplayError(
                    f"The app loaded {self.stocks[role].size:,} samples before the replay, and now {len(dataset):,}. "
                    "It must load the same data each time, on every machine."
                )


class _Call:
    """One client's handling of one training or evaluation message."""

    def __init__(self, client: _Client, phase: Phase, assignment: Assignment, shelf: _Shelf) -> None:
        self._client, self._phase, self._assignment, self._shelf = client, phase, assignment, shelf
        self._seed: int | None = derive_seed(assignment.seed, phase, assignment.id, assignment.round)
        wired = shelf.stocks.keys() - client.maker.survey.marks.keys()
        # Clients train on samples of every partition, so what the app holds out of any one is not held out any more.
        # Evaluation that cannot be steered therefore loads and splits the data as the rehearsal did.
        self.unsteered = phase == "evaluate" and shelf.stocks.keys() == {"train"}
        self.first_seed = DATA_SEED if wired or self.unsteered else derive_seed(self._seed, "start")

    def run(self, message: Message, context: Context) -> Message:
        maker, loaders = self._client.maker, self._client.loaders
        maker.configs.assign(self._assignment, message, context)
        steering = term = None
        with ExitStack() as stack:
            stack.enter_context(directed_by(self))
            if loaders is not None:
                from tracekit_torch.steering.loaders import Steering, same_splits

                size = self.values().get("batch_size")
                steering = Steering(loaders, maker.survey.marks, self._phase, size, self._samples, self._reseed)
                stack.enter_context(steering.active())
                if self.unsteered:
                    stack.enter_context(same_splits())
            if (mu := maker.proximal_mu) is not None and self._phase == "train":
                # A PyTorch app is told that μ is 0 and gets our term, so it is applied once whatever the app does.
                tell_proximal_mu(mu if loaders is None else 0.0, message, context, maker.project.reads_proximal_mu)
                if mu and loaders is not None and has_model(message):
                    from tracekit_torch.steering.proximal import ProximalTerm

                    stack.enter_context((term := ProximalTerm(mu)).applied())
            reply: Message = self._client.app(message, context)
        if self.unsteered:
            log.warning(
                "Clients do not evaluate on their own label mixes, but on what the app loads as partition 0 of 1: its "
                "evaluation data is not in a DataLoader that can be steered, nor the `eval_labels` of `assignment`."
            )
        if steering:
            correct_weight(reply, steering.resized)
        if term and not term.steps and not reply.has_error() and self._has_work():
            raise ReplayError(
                "FedProx's proximal term cannot be applied, because the app trains without a torch optimizer's step. "
                "Use FedProx in the app's own code instead, or choose another --strategy."
            )
        return reply

    def values(self) -> dict[str, Any]:
        return self._client.maker.configs.values(self._assignment)

    def pick(self, offers: dict[Phase, Any], explicit: bool) -> dict[Phase, Indices]:
        roles = [role for role in offers if role in self._shelf.stocks and role not in self._shelf.datasets]
        for role in roles:
            if not as_stock(offers[role]).same_labels(self._shelf.stocks[role]):
                keyword = "labels" if role == "train" else "eval_labels"
                raise ReplayError(
                    f"`assignment` was given other {keyword} than before. In every call, `labels` must be those of "
                    "the training data and `eval_labels` those of the evaluation data, in the same order."
                )
        if self._phase in roles:
            self._reseed()
        return {role: self._indices(role) for role in roles}

    def _samples(self, role: Phase) -> tuple[Any, Indices]:
        return self._shelf.datasets[role], self._indices(role)

    def _indices(self, role: Phase) -> Indices:
        return self._shelf.dealers[role].indices(getattr(self._assignment, role))

    def _reseed(self) -> None:
        """Once the data is there. Until then, what the app draws depends on what this worker has cached."""
        if self._seed is not None:
            reseed(self._seed)
        self._seed = None

    def _has_work(self) -> bool:
        work = self._assignment
        return bool(work.epochs > 0 and work.samples("train") >= work.batch_size)
