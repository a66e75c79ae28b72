"""The grids that make a server follow a plan.

`ParticipationGrid` is the one that the server sees: it sends messages to the plan's clients. `DeliveryGrid` is next to
the engine: it adds assignments, answers with the planned failures, and has each reply verified. The recorder's grid
sits between the two.
"""

import json
import logging
import random
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from tracekit.errors import ReplayError
from tracekit.planning import Plan
from tracekit.planning.assignments import Assignment, Turn
from tracekit.planning.factors import SCALARS
from tracekit.schema import Phase
from tracekit.seeds import derive_seed
from tracekit.wording import counted
from tracekit_flower.compat import EXPIRED, RAISED, UNREACHABLE, error_reply
from tracekit_flower.engines import memory
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.recorder.client import REPORT_KEY
from tracekit_flower.recorder.server.messages import phase_of, read_report, round_of
from tracekit_flower.replays.verification import Verification
from tracekit_flower.replays.workload import add_assignment

log = logging.getLogger("tracekit")
_CODES = {"error": RAISED, "timeout": EXPIRED, "lost": UNREACHABLE}
NO_EVALUATION = "No evaluate function registered"
"""What Flower raises in an app that only trains. Its server goes on, so a replay does too."""
_MEMORY = memory.PHYSICAL
Sent = tuple[Message, Assignment]


class Participation:
    """Where a run stands in its plan. Rounds are synchronous, so every grid of the run can go by this."""

    def __init__(self, plan: Plan, nodes: Iterable[int], on_enter: Callable[[int], object]) -> None:
        self.plan, self.nodes, self.on_enter = plan, sorted(nodes), on_enter
        self.clients = {node: client for client, node in enumerate(self.nodes)}
        self.round = 0
        self.phase: Phase | None = None
        self.turns: dict[int, Turn] | None = None
        """By node, for the phase in progress. None where the plan has nothing to say about who takes part."""
        self.imposed = plan.schedule.imposed
        """Whether the `turns` are who must take part, and not only how each would fare."""
        self.substitutes: dict[str, Message] = {}
        """Replies that the server gets in place of the recorded ones, by the id of the message that they answer."""
        self.failure: ReplayError | None = None
        self._counts_from_zero = self._has_overruled = False
        self._draws = count()

    def fail(self, reason: str) -> None:
        """Note why the run must stop. It is raised by `check`, once the recorder has seen the replies."""
        self.failure = self.failure or ReplayError(reason)

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def enter(self, round: int, phase: Phase) -> bool:
        """Move on to this phase of this round, and tell whether it is a new one."""
        if (round, phase) == (self.round, self.phase):
            return False
        if round > self.plan.rounds:
            self.fail(
                f"The app went on to round {round}, but the plan ends with round {self.plan.rounds}. A loop of its own "
                "must take its rounds from the run config's num-server-rounds. Or set its key with --run-config."
            )
            self.check()
        self.on_enter(round)
        turns = self.plan.turns(round, phase) if round and (self.imposed or self.plan.clock) else None
        self.turns = None if turns is None else {self.nodes[turn.client]: turn for turn in turns}
        self.round, self.phase = round, phase
        return True

    def pick(self, size: int, during: tuple[int, Phase] | None, among: Sequence[int] | None = None) -> list[int]:
        """The nodes for a sampler that wants `size` of them, `during` a round's phase if that is known.

        `among` are those that meet the app's criterion, which counts only if participation is left to it.
        """
        self.check()
        if during:
            self.enter(*during)
            if self.turns is not None and self.imposed:
                return list(self.turns)
        among = self.nodes if among is None or self.imposed else among
        # An app that makes all its own picks may make several a round, and each is a new draw.
        purpose = self.round if self.imposed else next(self._draws)
        generator = random.Random(derive_seed(self.plan.seed, "app's pick", purpose))
        return sorted(generator.sample(among, min(size, len(among))))

    def addressed(self, messages: Sequence[Message]) -> list[Message]:
        """`messages`, going to the plan's nodes. A server that picked by means of its own is overruled here."""
        self.check()
        phase = phase_of(messages[0]) if messages else None
        if phase is None:
            return list(messages)
        number = self._round_of(messages[0], phase)
        is_new = self.enter(number, phase)
        nodes = {message.metadata.dst_node_id for message in messages}
        if self.turns is None or not self.imposed or (not is_new and nodes <= self.turns.keys()):
            return list(messages)
        if is_new and nodes == self.turns.keys():
            return sorted(messages, key=lambda message: self.plan.ids[self.clients[message.metadata.dst_node_id]])
        first = messages[0]
        if not is_new or any(
            other.content is not first.content and other.content != first.content for other in messages
        ):
            self.fail(
                f"The factor participation did not take effect: in round {number} the server picked clients by means "
                "of its own and wrote a message for each, so they cannot be sent to others. Let it keep its picks with "
                "--leave participation. Or have it pick with Flower's sample_nodes or ClientManager.sample, or send "
                "one content to all its picks in one call."
            )
            self.check()
        if not self._has_overruled:
            self._has_overruled = True
            log.warning(
                "The app picks its own clients, and is overruled. To keep its picks, add --leave participation."
            )
        kind, group = first.metadata.message_type, first.metadata.group_id
        return [Message(first.content, node, kind, group_id=group, ttl=first.metadata.ttl) for node in self.turns]

    def _round_of(self, message: Message, phase: Phase) -> int:
        """The plan's round for a message that may name none, or may count from 0."""
        number = round_of(message)
        if number is None:
            return self.round + 1 if phase == "train" else self.round
        if phase == "train" and (number == 0 or self._counts_from_zero):
            self._counts_from_zero = True
            return number + 1
        return self.round if self._counts_from_zero else number


class ParticipationGrid(GridWrapper):
    """The grid that the server sees."""

    def __init__(self, inner: Grid, participation: Participation) -> None:
        super().__init__(inner)
        self.participation = participation

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.inner.push_messages(self.participation.addressed(list(messages)))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._received(self.inner.pull_messages(message_ids))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        # An app's time-out is meant for its real clients. Here it would make the result depend on this machine's speed.
        return self._received(self.inner.send_and_receive(self.participation.addressed(list(messages)), timeout=None))

    def _received(self, replies: Iterable[Message]) -> list[Message]:
        substitutes = self.participation.substitutes
        received = [substitutes.pop(reply.metadata.reply_to_message_id, reply) for reply in replies]
        self.participation.check()
        return received


class DeliveryGrid(GridWrapper):
    """The grid next to the engine."""

    def __init__(self, inner: Grid, participation: Participation, verification: Verification) -> None:
        super().__init__(inner)
        self.participation, self.verification = participation, verification
        self._pushed: dict[str, Sent] = {}
        self._staged: dict[str, Message] = {}
        self._memory_checked_in = 0

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        live, staged = self._prepare(messages)
        if live:
            self.inner.push_messages([message for message, _ in live])
        self._pushed.update({message.metadata.message_id: (message, assignment) for message, assignment in live})
        self._staged.update({reply.metadata.reply_to_message_id: reply for reply in staged})
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        wanted = list(message_ids)
        live = [name for name in wanted if name in self._pushed]
        replies = list(self.inner.pull_messages(live)) if live else []
        for reply in replies:
            self._inspect(*self._pushed.pop(reply.metadata.reply_to_message_id), reply)
        return replies + [self._staged.pop(name) for name in wanted if name in self._staged]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        live, staged = self._prepare(messages)
        replies = list(self.inner.send_and_receive([message for message, _ in live], timeout=timeout)) if live else []
        asked = {message.metadata.message_id: (message, assignment) for message, assignment in live}
        for reply in replies:
            self._inspect(*asked[reply.metadata.reply_to_message_id], reply)
        return replies + staged

    def _prepare(self, messages: Iterable[Message]) -> tuple[list[Sent], list[Message]]:
        """The messages that go out, and the replies to those that do not."""
        run, live, staged = self.participation, [], []
        messages = list(messages)
        for message in messages:
            node, phase = message.metadata.dst_node_id, phase_of(message)
            assignment = run.plan.assignment(run.clients[node], run.round)
            status = run.turns[node].status if phase and run.turns else "ok"
            if status != "ok":
                staged.append(error_reply(message, _CODES[status], f"The plan has this client fail ({status})."))
            elif phase and not assignment.samples(phase):
                staged.append(self._idle(message, assignment))
            else:
                if phase == "train" and self._memory_checked_in != run.round:
                    self._check_memory(message, len(messages))
                add_assignment(message, assignment)
                live.append((message, assignment))
        return live, staged

    def _check_memory(self, message: Message, sent: int) -> None:
        """Stop if the round's replies would not fit. A strategy gets them all at once, each as large as the model."""
        run = self.participation
        self._memory_checked_in = run.round
        clients = sum(turn.status == "ok" for turn in (run.turns or {}).values()) if run.imposed else sent
        size = sum(len(array.data) for record in message.content.array_records.values() for array in record.values())
        if clients * size > _MEMORY * 3 / 4:
            run.fail(
                f"The {clients:,} models of round {run.round} would take {clients * size / 1e9:,.1f} GB, and the limit "
                f"is three quarters of this machine's {_MEMORY / 1e9:,.1f} GB. Lower --fraction or --clients."
            )
            run.check()

    def _idle(self, message: Message, assignment: Assignment) -> Message:
        """The recorder's reply for a client with no samples. The server gets an error, since apps divide by 0."""
        refusal = error_reply(message, RAISED, "This client has no samples.")
        self.participation.substitutes[message.metadata.message_id] = refusal
        values = {scalar.field: assignment.values[scalar.field] for scalar in SCALARS if not scalar.relative}
        profile = {**values, "volume": 0, "label_counts": {}}
        if phase_of(message) == "evaluate":
            profile = {"eval_volume": 0, "eval_label_counts": {}}
        report = json.dumps({"id": assignment.id, "profile": profile})
        return Message(RecordDict({REPORT_KEY: ConfigRecord({"report": report})}), reply_to=message)

    def _inspect(self, message: Message, assignment: Assignment, reply: Message) -> None:
        phase = phase_of(message)
        if not reply.has_error():
            if phase and (problem := self.verification.compare(assignment, phase, read_report(reply))):
                self.participation.fail(problem)
        elif phase == "evaluate" and NO_EVALUATION in str(reply.error.reason):
            self.verification.note("evaluate", "The app's client has no evaluate function, so evaluation turns fail.")
        else:
            samples = counted(assignment.samples("train"), "sample")
            work = f", training on {samples}" if phase == "train" else ""
            self.participation.fail(
                f"Client {assignment.id} failed in round {assignment.round}{work}:\n{reply.error.reason}"
            )
