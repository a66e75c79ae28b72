"""The ClientApp of a replay: the user's own, steered by each message's assignment, and recorded."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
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
from tracekit_flower.replays.app.assignment import Indices, run_by
from tracekit_flower.replays.app.configs import Configs, tell_proximal_mu
from tracekit_flower.replays.app.data import AppData, DataCache, LoadedData
from tracekit_flower.replays.app.epochs import EpochsMeans
from tracekit_flower.replays.app.keys import WEIGHT
from tracekit_flower.replays.app.loading import DATA_SEED, AppImport, explained, record_options, reseed, unpartitioned
from tracekit_flower.replays.app.pickling import pickled_by_name
from tracekit_flower.replays.app.rehearsal import (
    FunctionApp,
    Rehearsal,
    has_model,
    loaders_of,
    scratch_mirror,
)
from tracekit_flower.replays.app.samples import as_sample_set

log = logging.getLogger("tracekit")


@dataclass(frozen=True)
class AppClientMaker:
    """All that a worker needs to run the app's clients."""

    project: Project
    rules: Rules
    """Rehearsals run in the mirror of these."""
    mirror: Mirror
    configs: Configs
    data: AppData
    seed: int
    model_seed: int
    totals: dict[Phase, dict[str, int]]
    proximal_mu: float | None
    """None when the app keeps its own strategy."""
    epochs: EpochsMeans
    wrap: Callable[[ClientApp], ClientApp] | None = None
    """What a trial puts around the app's own ClientApp."""
    isolated: ClassVar[bool] = True

    def __call__(self) -> ClientApp:
        if not sandbox.is_confined():
            return FunctionApp(_ClusterClient(self).handle)
        sandbox.keep_to(self.rules)
        return FunctionApp(AppClient(self).handle)


class AppClient:
    """The app in one worker, which plays any client. It has the process to itself."""

    def __init__(self, maker: AppClientMaker) -> None:
        self.maker = maker
        self._cache = DataCache()
        self._call: _PlannedCall | None = None
        imported = AppImport(maker.project, maker.mirror)
        imported.enter()
        self.loaders = loaders_of(imported)
        whole_splits = unpartitioned if maker.data.sets else ExitStack
        reseed(DATA_SEED)
        with self._watching(), whole_splits():  # Some apps make their loaders when they are imported.
            self.app = imported.load("clientapp")
        if maker.wrap:
            self.app = maker.wrap(self.app)
        self._patches = whole_splits()  # For good, now that the app's own partitioners are there too.
        self._patches.enter_context(pickled_by_name(maker.project.modules))
        label_key = maker.data.label_key or record_options.get("label_key")
        # The data is a stand-in, so the app's privacy mods are no reason to hold back its labels.
        self._recorded = record_client(
            FunctionApp(self._run), announce=False, labels="exact", update_norms=True, label_key=label_key
        )

    def handle(self, message: Message, given: Context) -> Message:
        try:
            with explained("", self.maker.mirror):
                return self._handle(message, given)
        except TracekitError as error:
            return compat.error_reply(message, compat.RAISED, str(error))

    def _handle(self, message: Message, given: Context) -> Message:
        maker, phase = self.maker, phase_of(message)
        assignment = workload.take_assignment(message) if workload.KEY in message.content else None
        client = assignment.index if assignment else int(given.node_config["partition-id"])
        self._call = _PlannedCall(self, phase, assignment, self._data_of(client)) if assignment and phase else None
        alone = maker.configs.split.alone or bool(self._call and self._call.loads_all)
        context = maker.configs.context(given, client, alone)
        # A legacy server may ask any client for the initial model.
        reseed(self._call.first_seed if self._call else maker.model_seed)
        reply: Message = self._recorded(message, context)
        given.state = context.state
        return reply

    def _run(self, message: Message, context: Context) -> Message:
        if self._call:
            return self._call.run(message, context)
        with self._watching():
            reply: Message = self.app(message, context)
        return reply

    def _watching(self) -> AbstractContextManager[None]:
        return self.loaders.watched() if self.loaders else nullcontext()

    def _data_of(self, client: int) -> LoadedData:
        """The client's data, which is loaded outside of its measured time."""
        maker, key = self.maker, self.maker.configs.data_key(client)
        alone = not maker.configs.split.separate
        rehearsal = partial(Rehearsal, maker.project, maker.rules.mirror, maker.configs, client, alone)
        return self._cache.get(key, partial(LoadedData, maker.data, rehearsal, key, maker.totals, maker.seed))


class _PlannedCall:
    """One client's handling of one training or evaluation message."""

    def __init__(self, client: AppClient, phase: Phase, assignment: Assignment, loaded: LoadedData) -> None:
        self._client, self._phase, self._assignment, self._loaded = client, phase, assignment, loaded
        self._seed: int | None = derive_seed(assignment.seed, phase, assignment.id, assignment.round)
        self._assigned = loaded.sets.keys() - loaded.datasets.keys()
        """The phases whose samples the app gets from `assignment`, or in its own arrays."""
        # Clients train on samples of every partition, so what the app holds out of any one is not held out any more.
        # Evaluation that cannot be steered therefore loads and splits the data as the rehearsal did.
        self.unsteered = phase == "evaluate" and loaded.sets.keys() == {"train"}
        self.loads_all = self.unsteered and not client.maker.configs.split.separate
        self.first_seed = DATA_SEED if self._assigned or self.unsteered else derive_seed(self._seed, "start")

    def run(self, message: Message, context: Context) -> Message:
        maker, loaders = self._client.maker, self._client.loaders
        maker.configs.assign(self._assignment, message, context)
        mu = maker.proximal_mu
        steering = passes = term = None
        with run_by(self), ExitStack() as stack:
            if loaders is not None:
                from tracekit_torch.steering.loaders import Steering, same_splits

                size = self.values().get("batch_size")
                batches = self._assignment.batches if size and "opacus" in maker.project.imports else None
                steering = Steering(
                    loaders, self._loaded.marks, self._phase, size, self._samples, self._reseed, batches
                )
                stack.enter_context(steering.active())
                if self._phase == "train" and (count := maker.epochs.passes_to_steer(self._assignment)):
                    from tracekit_torch.steering.passes import PassSteering

                    is_training = partial(steering.is_training, maker.epochs.loader)
                    passes = PassSteering(count, self._assignment.epochs, self._assignment.steps, is_training)
                    stack.enter_context(passes.active())
                if self.unsteered:
                    stack.enter_context(same_splits())
                stack.enter_context(maker.configs.scaled_optimizers(self._assignment))
            resized = stack.enter_context(self._steering_arrays(message))
            if mu is not None and self._phase == "train":
                # A PyTorch app is told that μ is 0 and gets our term, so it is applied once whatever the app does.
                tell_proximal_mu(0.0 if loaders else mu, message, context, maker.project.reads_proximal_mu)
                if mu and loaders and has_model(message):
                    from tracekit_torch.steering.proximal import ProximalTerm

                    term = ProximalTerm(mu)
                    stack.enter_context(term.applied())
            reply: Message = self._client.app(message, context)
        if self.loads_all:
            log.warning(
                "Clients do not evaluate on their own label mixes, but on what the app loads as partition 0 of 1: its "
                "evaluation data is in no loader or array that can be steered, nor the `eval_labels` of `assignment`."
            )
        if reply.has_content():
            recounted = passes.recounted if passes else {}
            _correct_weight(reply, recounted | (resized or (steering.resized if steering else {})))
        if term and not term.steps and not reply.has_error() and self._has_a_full_batch():
            raise ReplayError(
                "FedProx's proximal term cannot be applied, because the app trains without a torch optimizer's step. "
                "Use FedProx in the app's own code instead, or choose another --strategy."
            )
        return reply

    def values(self) -> dict[str, Any]:
        return self._client.maker.configs.values(self._assignment)

    def pick(self, offers: dict[Phase, Any], explicit: bool) -> dict[Phase, Indices]:
        phases = [phase for phase in offers if phase in self._assigned]
        for phase in phases:
            if not as_sample_set(offers[phase]).same_labels(self._loaded.sets[phase]):
                keyword = "labels" if phase == "train" else "eval_labels"
                raise ReplayError(
                    f"`assignment` was given other {keyword} than before. In every call, `labels` must be those of "
                    "the training data and `eval_labels` those of the evaluation data, in the same order."
                )
        if self._phase in phases:
            self._reseed()
        return {phase: self._indices(phase) for phase in phases}

    def _steering_arrays(self, message: Message) -> AbstractContextManager[dict[int, int]]:
        maker, sets = self._client.maker, self._loaded.sets
        phases = [phase for phase in maker.data.arrays.phases if phase in sets]
        sizes = {phase: sets[phase].size for phase in phases}
        indices = {phase: self._indices(phase) for phase in phases}
        folder, is_work = maker.mirror.folder, has_model(message)
        return maker.data.arrays.steering(folder, self._phase, sizes, indices, self.values(), self._reseed, is_work)

    def _samples(self, phase: Phase) -> tuple[Any, Indices]:
        return self._loaded.datasets[phase], self._indices(phase)

    def _indices(self, phase: Phase) -> Indices:
        return self._loaded.pickers[phase].indices(getattr(self._assignment, phase))

    def _reseed(self) -> None:
        """Seed the call once its data is there. Until then, the app's draws depend on what the worker has cached."""
        if self._seed is not None:
            reseed(self._seed)
        self._seed = None

    def _has_a_full_batch(self) -> bool:
        work = self._assignment
        return bool(work.epochs > 0 and work.samples("train") >= work.batch_size)


def _correct_weight(reply: Message, resized: dict[int, int]) -> None:
    """Put the client's number of samples in the reply of an app that counted them before its loader was steered."""
    for record in reply.content.metric_records.values():
        for key in WEIGHT.among(record):
            weight = record[key]
            if isinstance(weight, int) and weight not in resized.values():
                record[key] = resized.get(weight, weight)


class _ClusterClient:
    """A running Ray cluster's workers were not started from the replay's sandbox, so each has one of its own."""

    host: ClassVar[Host]
    """In that sandbox."""

    def __init__(self, maker: AppClientMaker) -> None:
        if not maker.mirror.is_here():
            outer = Mirror(shipped(maker.project.folder), maker.mirror.allowed, left_out=maker.mirror.left_out)
            rehearsals_write = maker.mirror.top != maker.rules.mirror.top
            maker = replace(maker, rules=Rules(outer), mirror=scratch_mirror(outer) if rehearsals_write else outer)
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
    def _take_on(cls, maker: AppClientMaker) -> None:
        cls.host = Host(maker, len(maker.configs.ids))

    @classmethod
    def _answer(cls, request: tuple[compat.Packed, compat.Records]) -> Answers:
        return cls.host.answer([request])
