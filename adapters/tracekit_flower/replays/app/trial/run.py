"""Running a trial, in a sandbox: the app's server up to its first request to train, and then the trial's turns."""

import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from tracekit.errors import ReplayError, TracekitError
from tracekit.planning import Plan
from tracekit.planning.app_data import keeps_partitions
from tracekit.planning.assignments import Assignment
from tracekit.planning.factors import FACTORS, SCALARS, Scalar
from tracekit.schema import Phase
from tracekit.wording import counted
from tracekit_flower import compat, engines
from tracekit_flower.confinement.mirror import Mirror
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.confinement.sandbox import Sandbox
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.recorder.server.messages import answer_in, phase_of, take_report
from tracekit_flower.recorder.server.rounds import WEIGHT_KEYS
from tracekit_flower.replays.app.client import AppClientMaker
from tracekit_flower.replays.app.configs import Configs
from tracekit_flower.replays.app.loading import AppImport
from tracekit_flower.replays.app.rehearsal import Stopped, scratch_mirror
from tracekit_flower.replays.app.server import run_server
from tracekit_flower.replays.app.trial import verdicts as assignments
from tracekit_flower.replays.app.trial.causes import Evidence, cause, suspects, why_labels_unseen, why_unseen
from tracekit_flower.replays.app.trial.client import (
    TOO_LONG,
    Lookups,
    TrialClientMaker,
    TrialRequest,
    no_lasting_writes,
    silence,
)
from tracekit_flower.replays.app.trial.reads import RUN_CONFIG, Read, Reads
from tracekit_flower.replays.app.trial.verdicts import TrialTurn, Verdict, judge, with_picks
from tracekit_flower.replays.grids import Participation
from tracekit_flower.replays.sampling import planned_sampling
from tracekit_flower.replays.strategies import StrategyChoice
from tracekit_flower.replays.workload import Workload, add_assignment

log = logging.getLogger("tracekit")
_FEW_BATCHES, _MORE_BATCHES = 3, 8
_ROUNDS_LOOKED_AT = 100


@dataclass
class Findings:
    """What a trial has shown."""

    verdicts: dict[str, Verdict] = field(default_factory=dict)
    turns: list[TrialTurn] = field(default_factory=list)
    """Those that the app finished, in order."""
    only_as_planned: set[str] = field(default_factory=set)
    """The factors that held with the plan's own values, but not with others."""
    server_reads: list[Read] = field(default_factory=list)
    obeyed: dict[Scalar, Read] = field(default_factory=dict)
    """For a scalar factor, a key that the replay does not set, and whose value the app was seen to follow."""
    picks: str = ""
    """By what means the server's messages went to the plan's clients."""
    failure: str | None = None
    """Why there is no verdict on some factors."""

    def evidence(self, scalar: Scalar) -> Evidence:
        return Evidence(scalar, self.turns, self.server_reads, self.obeyed.get(scalar))

    def causes(self, configs: Configs, folder: Path) -> dict[str, str]:
        """For the factors that the app in `folder` was not seen to follow: why, as far as the turns show it."""
        results = {factor: verdict.result for factor, verdict in self.verdicts.items() if self.turns}
        causes = {}
        for scalar, keys in configs.keys.items():
            if results.get(scalar.name) == "does not follow" and self.turns[-1].found(scalar):
                causes[scalar.name] = cause(self.evidence(scalar), keys, folder)
            elif results.get(scalar.name) == "cannot be observed":
                causes[scalar.name] = why_unseen(self.evidence(scalar), keys)
        if results.get("labels") == "cannot be observed":
            causes["labels"] = why_labels_unseen(self.turns)
        return {factor: text for factor, text in causes.items() if text}


def run_trial(
    workload: Workload, plan: Plan, maker: AppClientMaker, choice: StrategyChoice | None, refusal: TracekitError | None
) -> Findings:
    """Try the app in a mirror of its own, which is then deleted. `refusal` is why a replay would not even start."""
    outer = maker.rules.mirror
    if outer.allowed:
        outer = Mirror(outer.app, left_out=outer.left_out)
    mirror = outer.clean()
    if mirror is outer:
        mirror = scratch_mirror(outer)
    rules = Rules(outer)
    trial = _Trial(plan, workload, replace(maker, rules=rules, mirror=mirror), choice, maker.rules.mirror.allowed)
    try:
        with closing(Sandbox(rules, maker.project.slow_imports)) as sandbox:
            findings = sandbox.call(trial)
    except TracekitError as error:
        findings = Findings(failure=str(error))
    finally:
        mirror.remove()
    if (refused := rules.refusal()) and not trial.diverted:
        findings.failure = findings.failure and str(refused)
        log.warning("A replay would stop: %s", refused)
    if refusal and "labels" in plan.factors and re.search(r"\b(labels|class)\b", str(refusal)):
        findings.verdicts["labels"] = Verdict("does not follow", str(refusal))
    elif refusal:
        log.warning("A replay would stop: %s", refusal)
    if outer is not maker.rules.mirror:
        outer.remove()
    return findings


@dataclass(frozen=True)
class _Trial:
    """A trial that is ready to be called in a sandbox."""

    plan: Plan
    workload: Workload
    maker: AppClientMaker
    choice: StrategyChoice | None
    diverted: tuple[Path, ...]

    def __call__(self) -> Findings:
        findings = Findings()
        silence()
        client = TrialClientMaker(self.maker, self.diverted)
        try:
            engines.run("local", lambda grid: self._serve(findings, grid), client, len(self.plan.ids), workers=1)
        except TracekitError as error:
            findings.failure = str(error)
        return findings

    def _serve(self, findings: Findings, grid: Grid) -> None:
        maker, reads = self.maker, Reads(self.maker.mirror.folder)
        planned = assignments.extremes(self.plan, _tried_scalars(self.plan))
        participation = _TrialParticipation(self.plan, grid.get_node_ids(), [turn.index for turn in planned])
        first = _UntilTraining(grid, participation)
        config = reads.config(RUN_CONFIG, maker.configs.run_config())
        imported = AppImport(maker.project, maker.mirror)
        with suppress(Stopped), planned_sampling(participation), no_lasting_writes(maker.mirror.folder, self.diverted):
            run_server(imported, first, config, self.plan.rounds, maker.model_seed, self.choice, rehearsal=True)
        findings.server_reads = reads.take()
        if not first.messages:
            raise ReplayError("The app's server ended without asking any client to train.")
        findings.verdicts["participation"] = Verdict("follows")
        if first.failure:
            findings.verdicts["participation"] = Verdict("does not follow", _in_a_trial(first.failure))
        findings.picks = first.means
        _Turns(self, findings, grid, first).run(planned)


def _tried_scalars(plan: Plan) -> list[Scalar]:
    """The relative ones come first, since only the clients at their two ends can show them."""
    scalars = [scalar for scalar in reversed(SCALARS) if scalar.name in (*plan.factors, *plan.insisted)]
    return sorted(scalars, key=lambda scalar: not scalar.relative)


def _in_a_trial(failure: str) -> str:
    """What a replay would stop with, without its opening."""
    return f"In a trial round, {failure.partition(': in round 1 ')[2]}" if ": in round 1 " in failure else failure


def _trial_round(plan: Plan, tried: Sequence[int]) -> Plan:
    """`plan`, beginning with a round for the `tried` clients. It has all clients only if the plan's rounds all do.

    Any server can be made to train all of them, so only such a round shows whether it can be made to train some.
    """
    if not plan.schedule.imposed:
        return plan
    rounds = range(1, min(plan.rounds, _ROUNDS_LOOKED_AT) + 1)
    picks = [columns[0] for number in rounds if (columns := plan.turn_columns(number, "train")) and len(columns[0])]
    fewest = min(picks, key=len, default=np.arange(len(plan.ids)))
    choices = [np.union1d(fewest, tried), np.unique(tried)] if tried and len(fewest) < len(plan.ids) else []
    return with_picks(plan, next((clients for clients in choices if len(clients) < len(plan.ids)), fewest))


class _TrialParticipation(Participation):
    """Has Flower's samplers pick the `tried` clients, since a server may write a message of its own for each."""

    def __init__(self, plan: Plan, nodes: Iterable[int], tried: Sequence[int]) -> None:
        super().__init__(_trial_round(plan, tried), nodes, lambda round: None)
        self._tried = {self.nodes[client] for client in tried}
        self.sampled = False
        """Whether the server has asked one of those samplers for the clients to train."""

    def pick(self, size: int, during: tuple[int, Phase] | None, *args: Any) -> list[int]:
        self.sampled |= during is not None
        picks = super().pick(size, during, *args)
        return sorted(self._tried.union(picks)) if during and not self.imposed else picks


class _UntilTraining(GridWrapper):
    """Stops the server at its first request to train, and keeps those messages."""

    def __init__(self, inner: Grid, participation: _TrialParticipation) -> None:
        super().__init__(inner)
        self.participation = participation
        self.messages: list[Message] = []
        self.failure: str | None = None
        self.means = ""

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.inner.push_messages(self._passed(list(messages)))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.inner.send_and_receive(self._passed(list(messages)))

    def _passed(self, messages: list[Message]) -> list[Message]:
        if not messages or phase_of(messages[0]) != "train":
            return messages
        written = {message.metadata.dst_node_id for message in messages}
        try:
            messages = self.participation.addressed(messages)
        except ReplayError as error:
            self.failure, self.participation.failure = str(error), None
        if written != {message.metadata.dst_node_id for message in messages}:
            self.means = "the server's message, sent to the plan's clients in place of its own picks"
        else:
            self.means = "Flower's sampler" if self.participation.sampled else "the server's own picks, as planned"
        if compat.category_of(messages[0]) == "keys":
            return messages
        self.messages = messages
        raise Stopped


class _Turns:
    """Gives the client its turns, and enters what they show in `findings`."""

    def __init__(self, trial: _Trial, findings: Findings, grid: Grid, first: _UntilTraining) -> None:
        self._trial, self._findings, self._grid = trial, findings, grid
        self._nodes = first.participation.nodes
        self._messages = {message.metadata.dst_node_id: message for message in first.messages}
        calls = (call.unpack()[0] for call in trial.maker.data.calls)
        self._evaluation = next((message for message in calls if phase_of(message) == "evaluate"), None)
        required = (*trial.plan.factors, *trial.plan.insisted)
        self._factors = [factor for factor in FACTORS if factor in required and factor != "participation"]

    def run(self, planned: Sequence[Assignment]) -> None:
        """First with values of the trial's own. If anything is amiss, which may be due to those, with the plan's."""
        plan, configs, findings = self._trial.plan, self._trial.maker.configs, self._findings
        scalars = _tried_scalars(plan)
        if not planned:
            raise ReplayError("In this plan no client with samples gets to train.")
        own = {each: keys.value(configs.run_config()) for each, keys in configs.replaced().items() if each in scalars}
        changed = zip(assignments.with_trial_values(planned[:2], own), planned, strict=False)
        first = self._judged([self._small(turn, real, _FEW_BATCHES) for turn, real in changed], TrialRequest())
        findings.verdicts |= first
        all_follow = not findings.failure and all(verdict.result == "follows" for verdict in first.values())
        if all_follow or findings.failure == TOO_LONG:
            return
        closer = [self._small(turn, turn, _MORE_BATCHES, all_classes=True) for turn in planned]
        second = self._judged(closer, TrialRequest(watched=bool(first)))
        findings.verdicts |= second
        if findings.failure not in (None, TOO_LONG) and (first or not self._factors):  # No factor's row will say so.
            log.warning("A replay may stop. %s", findings.failure)
        failed = {factor for factor, verdict in first.items() if verdict.result == "does not follow"}
        findings.only_as_planned = {factor for factor in failed if findings.verdicts[factor].result == "follows"}
        for scalar in scalars:
            if findings.turns and findings.verdicts[scalar.name].result == "does not follow":
                self._try_other_keys(scalar)

    def _small(self, turn: Assignment, planned: Assignment, batches: int, *, all_classes: bool = False) -> Assignment:
        """Data that cannot be steered is the same whatever is assigned, and is judged against the plan's."""
        maker = self._trial.maker
        if not maker.data.sets:
            return turn
        if keeps_partitions(self._trial.plan.left):
            turn = assignments.within(turn, maker.data.sets[maker.configs.data_key(turn.index)], maker.data.names())
        return assignments.cut_down(turn, planned, batches, all_classes=all_classes)

    def _judged(self, work: Sequence[Assignment], request: TrialRequest) -> dict[str, Verdict]:
        """The verdicts on these turns, or none if one of them fails."""
        turns = []
        for assignment in work:
            turns.append(self._take(assignment, request))
            self._findings.failure = turns[-1].failure
            if turns[-1].failure:
                return {}
        self._findings.turns += turns
        return {factor: judge(factor, turns, self._trial.plan, self._trial.workload) for factor in self._factors}

    def _try_other_keys(self, scalar: Scalar) -> None:
        """Double each key that has the value which the app trained with, and see whether that doubles too."""
        turn = self._findings.turns[0]
        for read in suspects(scalar, turn, self._trial.maker.configs.keys[scalar]):
            doubled = 2 * turn.found(scalar)
            if self._take(turn.assignment, TrialRequest(False, {read.key: doubled})).found(scalar) == doubled:
                self._findings.obeyed[scalar] = read
                return

    def _take(self, assignment: Assignment, request: TrialRequest) -> TrialTurn:
        # The assignment says which client a node plays, so one that the server did not pick can use another's message.
        like = self._messages.get(self._nodes[assignment.index]) or next(iter(self._messages.values()))
        node = like.metadata.dst_node_id
        reply = self._send(like, node, assignment, request)
        lookups, report = Lookups.take_from(reply), take_report(reply)
        if reply.has_error():
            work = f"Client {assignment.id} failed in a trial turn of {counted(assignment.samples('train'), 'sample')}"
            reason = reply.error.reason
            return TrialTurn(assignment, {}, None, lookups, reason if reason == TOO_LONG else f"{work}:\n{reason}")
        turn = TrialTurn(assignment, {"train": report}, answer_in(reply, report, WEIGHT_KEYS).weight, lookups)
        if self._evaluation is None or request.changes or not assignment.samples("evaluate"):
            return turn
        reply = self._send(self._evaluation, node, assignment, request)
        return turn if reply.has_error() else replace(turn, reports={**turn.reports, "evaluate": take_report(reply)})

    def _send(self, like: Message, node: int, assignment: Assignment, request: TrialRequest) -> Message:
        kind, group = like.metadata.message_type, like.metadata.group_id
        message = Message(like.content, node, kind, group_id=group)
        add_assignment(message, assignment)
        request.add_to(message)
        [reply] = self._grid.send_and_receive([message])
        return reply
