"""The recorder's state: it takes in requests, answers and metrics, and decides when a round is stored."""

from collections.abc import Callable, Collection, Mapping, Sequence
from time import monotonic
from typing import Any

from tracekit.schema import Round
from tracekit_flower.compat import WEIGHT_KEYS
from tracekit_flower.recorder.dp_settings import dp_setting
from tracekit_flower.recorder.server import profiles, values
from tracekit_flower.recorder.server.exchanges import Answer, Exchange, Request
from tracekit_flower.recorder.server.ledger import Ledger
from tracekit_flower.recorder.server.roster import Node
from tracekit_flower.recorder.server.rounds import OpenRound, fill
from tracekit_flower.recorder.server.silences import Silences
from tracekit_flower.recorder.updates import Model


class Book:
    """One run's rounds. It is not thread-safe: the Recorder holds the lock."""

    def __init__(
        self,
        ledger: Ledger,
        label_names: Mapping[str, str],
        amend: Callable[[Round], Round],
        on_round: Callable[[Round], object],
    ) -> None:
        self.ledger, self.roster = ledger, ledger.roster
        self.label_names, self.amend, self.on_round = label_names, amend, on_round
        self.list_nodes: Callable[[], Collection[Node]] | None = None
        self.weight_keys: tuple[str, ...] = WEIGHT_KEYS
        self.current: OpenRound | None = None
        self.announced = False
        """Whether a strategy has named the round, which then counts for more than what messages say."""
        self.steered = False
        """Whether a strategy's methods tell when to store a round, so that the Grid need not guess."""
        self.keeps_labels = self.keeps_norms = True
        self.on_privacy: Callable[[str], None] | None = None
        """Called with the first sign of differential privacy. While it is None, as in a replay, none is looked for."""
        self.replies_are_models: bool | None = None
        """False if clients return differences or gradients. None until the server's use of the replies has told."""
        self.has_trained = self.has_reports = self.has_central_metrics = False
        self._origin, self._offset, self._listed, self._usual_entries = monotonic(), 0, False, 0
        self._silences = Silences()
        self._latest: Round | None = None
        self._unjudged: OpenRound | None = None

    @property
    def number(self) -> int:
        return self.current.number if self.current else 0

    def look_for_privacy(self, settings: Mapping[Any, Any]) -> None:
        """Look for a setting of differential privacy in a config, in metrics or in a message's content."""
        key = dp_setting(settings) if self.on_privacy else None
        if key is not None:
            self.notice_privacy(f"its setting {key!r:.100}")

    def notice_privacy(self, sign: str) -> None:
        tell, self.on_privacy = self.on_privacy, None
        if tell is not None:
            tell(sign)

    def withhold_labels(self) -> None:
        """Leave out the labels that clients have sent, or will send, unaware of the app's differential privacy."""
        self.keeps_labels = False
        for member in self.roster.members():
            member.timeline.withhold_labels()
            member.last_said.clear()
            self.roster.touched[member] = None

    def withhold_norms(self) -> None:
        """The same for update norms."""
        self.keeps_norms = False
        self.ledger.drop_norms()
        if self.current is not None:
            for entry in self.current.entries.values():
                entry.pop("update_norm", None)
            self.current.unsaved = True

    def see_next_model(self, model: Model) -> None:
        """Learn what clients return from the model that the server has made of the latest replies."""
        answered = self._unjudged
        if self.replies_are_models is None and answered is not None and model and model != answered.model:
            self._unjudged = None
            self.replies_are_models = answered.update.were_models(answered.model, model)
            if self.replies_are_models is False:
                self.withhold_norms()

    def restart(self) -> None:
        """A strategy starts counting from 1. After an earlier one, the trace counts on."""
        self._offset = self.number

    def enter(self, stated: object, *, training: bool = False) -> OpenRound:
        """Go to the round that the app calls `stated`. Training never goes back, nor into round 0."""
        number = values.count(stated)
        if number is None:
            return self._open(self.number)
        if training and number + self._offset < max(self.number, 1):
            self._offset = self.number + 1 - number
        return self._open(max(number + self._offset, self.number))

    def announce(self, stated: object, *, training: bool = False) -> None:
        """Go to a round whose messages all belong to it, whatever they say."""
        self.enter(stated, training=training)
        self.announced = True

    def _open(self, number: int) -> OpenRound:
        previous = self.current
        if previous is not None and previous.number == number:
            return previous
        try:
            self.finish()
        finally:
            if previous is not None:
                previous.release()
                self._usual_entries = len(previous.entries)
            self.current = OpenRound(number, monotonic())
        return self.current

    def see(self, nodes: Collection[Node]) -> None:
        self.roster.see(nodes, monotonic())
        self._listed = True
        for exchange in self._silences.losses(self.roster.online, monotonic()):
            exchange.entry["status"] = "lost"
            self._revise(exchange)

    def give_up(self, exchange: Exchange) -> None:
        """The app has stopped waiting for an answer."""
        self._silences.add(exchange, monotonic())
        if self.current is not None and exchange.round == self.current.number:
            self.current.end_wait(exchange, monotonic())

    def look(self) -> None:
        """Ask who is online."""
        try:
            nodes = None if self.list_nodes is None else self.list_nodes()
        except Exception:  # A SuperLink that is out of reach must not cost the round that is being stored.
            return
        if nodes is not None:
            self.see(nodes)

    def identify(self, node: Node, name: str | None) -> None:
        self.roster.identify(self.roster.member(node, monotonic()), name)

    def _count_nodes(self, current: OpenRound) -> None:
        if current.nodes_online is None:
            if not self._listed:
                self.look()
            current.nodes_online = len(self.roster.online) if self._listed else None

    def send(self, requests: Sequence[Request]) -> list[Exchange]:
        if not requests:
            return []
        members = [self.roster.member(request.node, monotonic()) for request in requests]
        first = requests[0]
        if self.current is not None and not self.current.waiting:
            self.see_next_model(first.model)
        if self.announced and self.current is not None:
            current = self.current
        elif first.number is not None:
            current = self.enter(first.number, training=first.phase == "train")
        else:
            follows = self.current.is_followed_by(members, requests) if self.current else first.phase == "train"
            current = self._open(self.number + follows)
        for member in members:
            if member.first_round is None:
                member.first_round = current.number
        self._count_nodes(current)
        now = monotonic()
        return [current.send(member.current, request, now) for member, request in zip(members, requests, strict=True)]

    def answer(self, exchange: Exchange, answer: Answer, arrived: float | None) -> None:
        """Take in an answer. With no time of arrival, it came too late for the app and only tells about the client."""
        answered = arrived is not None and answer.status in ("ok", "error")
        self._learn(exchange, answer)
        if arrived is None:
            answer = Answer("timeout", answer.report)
        fill(exchange.entry, answer, arrived - exchange.sent if arrived is not None and answered else None)
        asked_for = answer.report is not None and answer.report.protected
        if self.replies_are_models is False or not (self.keeps_norms or asked_for):
            exchange.entry.pop("update_norm", None)
        current = self.current
        if current is not None and exchange.round == current.number:
            if answer.status == "ok" and exchange.model and answer.weight != 0:
                weight = 1.0 if answer.weight is None else answer.weight
                current.update.add(exchange.model, answer.model, weight, answer.report)
                self._unjudged = current if self.replies_are_models is None else None
            current.end_wait(exchange, current.ended if arrived is None else monotonic())
        self._revise(exchange)

    def _learn(self, exchange: Exchange, answer: Answer) -> None:
        member, phase, report = exchange.member.current, exchange.entry["phase"], answer.report
        if answer.status in ("ok", "error"):
            member.alive = max(member.alive, exchange.sent)
        if report is not None:
            self.has_reports = True
            self.roster.identify(member, report.id)
        keeps_labels = self.keeps_labels or (report is not None and report.protected)
        said = (report.claims if report else {}, answer.weight, keeps_labels)
        if answer.status == "ok" and said != member.last_said.get(phase):
            member.last_said[phase] = said
            facts = profiles.facts_in(said[0], self.label_names)
            facts = facts if keeps_labels else profiles.without_labels(facts)
            member.timeline.observe(exchange.round, profiles.with_weight(facts, phase, answer.weight))
            self.roster.touched[member] = None

    def _revise(self, exchange: Exchange) -> None:
        """Make sure that a changed entry is stored, even if its round is over."""
        if self.current is not None and exchange.round == self.current.number:
            self.current.unsaved = True
        else:
            self.ledger.revise(exchange)

    def add_metrics(self, group: str, given: Mapping[Any, Any], stated: object = None, *, again: bool = False) -> None:
        """Note metrics of the round `stated`, or of the current one. Seen `again`, they only fill in gaps."""
        kept, number = values.metrics(given), values.count(stated)
        if not kept:
            return
        self.look_for_privacy({"metrics": kept})
        self.has_central_metrics |= group == "central"
        if number is not None and number + self._offset < self.number:
            self.ledger.fill_in(number + self._offset, group, kept)
            return
        current = self.enter(stated)
        known = current.metrics.setdefault(group, {})
        if not again or not kept.keys() <= known.keys():
            known.update(kept | known if again else kept)
            current.unsaved, current.ended = True, monotonic()

    def checkpoint(self) -> None:
        """Store a round that may be finished, in a loop that does not say when one is."""
        current, now = self.current, monotonic()
        if current is not None and current.is_worth_storing(self._usual_entries, now):
            self._store(current)
            current.was_stored_early(now, monotonic())

    def finish(self) -> None:
        """Store the current round, which is over."""
        current = self.current
        if current is None or (current.number == 0 and not current.entries and not current.metrics):
            return
        if current.unsaved:
            self._store(current)
        if not current.announced_finished and self._latest is not None:
            current.announced_finished = True
            self.on_round(self._latest)

    def _store(self, current: OpenRound) -> None:
        self._count_nodes(current)
        self.settle()
        self._latest = self.amend(Round.model_validate(current.fields(self._origin, self.keeps_norms)))
        self.has_trained |= any(entry.phase == "train" and entry.status == "ok" for entry in self._latest.clients)
        self.ledger.put(self._latest)
        self._listed = current.unsaved = False
        self.ledger.write()

    def conclude(self) -> None:
        """The app has come to its end."""
        if self._silences:
            self.look()
        self.finish()
        self.settle()

    def settle(self) -> None:
        """Decide who is who, as far as that can be told by now."""
        if self.roster.undecided:
            self.look()
            self.roster.settle()
        self.ledger.rename()
