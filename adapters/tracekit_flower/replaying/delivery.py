"""The grid next to the engine: it hands out assignments, stages the planned failures and checks what comes back."""

import json
import os
from collections.abc import Iterable

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from tracekit.planning.assignments import Assignment
from tracekit.wording import counted
from tracekit_flower.engines.grids import GridWrapper
from tracekit_flower.engines.internals import EXPIRED, RAISED, UNREACHABLE, error_reply
from tracekit_flower.probe import REPORT_KEY
from tracekit_flower.recorder import phase_of, read_report
from tracekit_flower.replaying.envelope import seal
from tracekit_flower.replaying.participation import Participation
from tracekit_flower.replaying.verification import Verification

_CODES = {"error": RAISED, "timeout": EXPIRED, "lost": UNREACHABLE}
NO_EVALUATION = "No evaluate function registered"
"""What Flower raises in an app that only trains. Its server goes on, so a replay does too."""
_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
Sent = tuple[Message, Assignment]


class DeliveryGrid(GridWrapper):
    def __init__(self, inner: Grid, participation: Participation, verification: Verification) -> None:
        super().__init__(inner)
        self.participation, self.verification = participation, verification
        self._pushed: dict[str, Sent] = {}
        self._staged: dict[str, Message] = {}
        self._weighed = 0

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
        for message in messages:
            node, phase = message.metadata.dst_node_id, phase_of(message)
            assignment = run.plan.assignment(run.clients[node], run.round)
            status = run.turns[node].status if phase and run.turns else "ok"
            share = assignment.train if phase == "train" else assignment.evaluate
            if status != "ok":
                staged.append(error_reply(message, _CODES[status], f"The plan has this client fail ({status})."))
            elif phase and not any(count for _, count in share.values()):
                staged.append(self._idle(message, assignment))
            else:
                if phase == "train" and self._weighed != run.round:
                    self._check_memory(message)
                seal(message, assignment)
                live.append((message, assignment))
        return live, staged

    def _check_memory(self, message: Message) -> None:
        """A strategy gets a round's replies all at once, and each is about as large as the model that was sent."""
        run = self.participation
        self._weighed = run.round
        clients = sum(turn.status == "ok" for turn in (run.turns or {}).values())
        size = sum(len(array.data) for record in message.content.array_records.values() for array in record.values())
        if clients * size > _MEMORY * 3 / 4:
            run.fail(
                f"The {clients:,} models of round {run.round} would take {clients * size / 1e9:,.1f} GB, and the limit "
                f"is three quarters of this machine's {_MEMORY / 1e9:,.1f} GB. Lower --fraction or --clients."
            )
            run.check()

    def _idle(self, message: Message, assignment: Assignment) -> Message:
        """Apps and strategies divide by the number of samples, so a client with none is recorded but never run."""
        refusal = error_reply(message, RAISED, "This client has no samples.")
        self.participation.substitutes[message.metadata.message_id] = refusal
        profile = {"batch_size": assignment.batch_size, "epochs": assignment.epochs, "volume": 0, "label_counts": {}}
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
            samples = counted(sum(count for _, count in assignment.train.values()), "sample")
            work = f", training on {samples}" * (phase == "train")
            self.participation.fail(
                f"Client {assignment.id} failed in round {assignment.round}{work}:\n{reply.error.reason}"
            )
