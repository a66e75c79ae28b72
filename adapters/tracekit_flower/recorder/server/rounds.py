"""A run's rounds: which one a request belongs to, what its answers add to it, and when it is emitted."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from tracekit_flower.compat import WEIGHT_KEYS
from tracekit_flower.recorder.dp_settings import dp_setting
from tracekit_flower.recorder.server import values
from tracekit_flower.recorder.server.clients import LINGER_SECONDS, Clients, Member
from tracekit_flower.recorder.server.messages import Answer, Node, Phase, Request
from tracekit_flower.recorder.server.updates import MeanUpdate
from tracekit_flower.recorder.updates import Model

Fields = dict[str, Any]
"""A record, or a part of the trace, in plain values."""
Emit = Callable[[Fields], object]

_FREE_CHECKPOINTS = 4
_CHECKPOINT_SHARE = 0.005


@dataclass(slots=True, eq=False)
class Exchange:
    """A request on its way, and the entry of the trace that its answer goes into."""

    member: Member
    round: int
    sent: float
    entry: Fields
    model: Model


class Rounds:
    """Takes in a run's requests, answers and metrics, and emits its rounds. Every call must go through the guard."""

    def __init__(
        self, emit: Emit, clients: Clients, amend: Callable[[Fields], Fields], on_round: Callable[[Fields], object]
    ) -> None:
        self._emit, self.clients, self._amend, self._on_round = emit, clients, amend, on_round
        self.list_nodes: Callable[[], Collection[Node]] | None = None
        self.weight_keys: tuple[str, ...] = WEIGHT_KEYS
        self.current: OpenRound | None = None
        self.announced = False
        """Whether a strategy has named the round, which then counts for more than what messages say."""
        self.steered = False
        """Whether a strategy's methods tell when to emit a round, so that the Grid need not guess."""
        self.on_privacy: Callable[[str], None] | None = None
        """Called with the first sign of differential privacy. While it is None, as in a replay, none is looked for."""
        self.replies_are_models: bool | None = None
        """False if clients return differences or gradients. None until the server's use of the replies has told."""
        self.has_trained = self.has_reports = self.has_central_metrics = False
        self._keeps_labels = self._keeps_norms = True
        self._origin = monotonic()
        self._offset = self._usual_entries = 0
        self._nodes_listed = False
        self._timeouts: list[tuple[Node, Exchange, float]] = []
        self._latest: Fields | None = None
        self._unjudged: OpenRound | None = None

    # Which round it is

    @property
    def number(self) -> int:
        return self.current.number if self.current else 0

    def restart(self) -> None:
        """A strategy starts counting from 1. After an earlier one, the trace counts on."""
        self._offset = self.number

    def enter(self, stated: object, *, training: bool = False) -> "OpenRound":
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

    def _open(self, number: int) -> "OpenRound":
        previous = self.current
        if previous is not None and previous.number == number:
            return previous
        try:
            self.finish()
        finally:
            if previous is not None:
                for exchange in previous.waiting:  # Never answered, so its model would stay in memory.
                    exchange.model = {}
                self._usual_entries = len(previous.entries)
            self.current = OpenRound(number, monotonic())
        return self.current

    # Requests, answers and metrics

    def send(self, requests: Sequence[Request]) -> list[Exchange]:
        """Take in requests that go out together."""
        if not requests:
            return []
        members = [self.clients.member(request.node) for request in requests]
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
        report = answer.report
        protected = report is not None and report.protected
        self.has_reports |= report is not None
        self._learn(exchange, answer, self._keeps_labels or protected)
        round_trip = None
        if arrived is None:
            answer = Answer("timeout", report)
        elif answer.status in ("ok", "error"):
            round_trip = arrived - exchange.sent
        _fill(exchange.entry, answer, round_trip)
        if self.replies_are_models is False or not (self._keeps_norms or protected):
            exchange.entry.pop("update_norm", None)
        if current := self._round_of(exchange):
            if answer.status == "ok" and exchange.model and answer.weight != 0:
                current.update.add(exchange.model, answer.model, answer.weight or 1.0, report)
                self._unjudged = current if self.replies_are_models is None else None
            current.end_wait(exchange, current.ended if arrived is None else monotonic())
        self._revise(exchange)

    def _learn(self, exchange: Exchange, answer: Answer, with_labels: bool) -> None:
        """Take in what an answer tells about its client."""
        member, report = exchange.member.current, answer.report
        if answer.status in ("ok", "error"):
            member.alive = max(member.alive, exchange.sent)
        if report is not None:
            self.clients.identify(member, report.id)
        if answer.status == "ok":
            profile = report.profile if report else {}
            self.clients.report(member, exchange.round, exchange.entry["phase"], profile, answer.weight, with_labels)

    def give_up(self, exchange: Exchange) -> None:
        """The app has stopped waiting for an answer."""
        self._timeouts.append((exchange.member.node, exchange, monotonic() + LINGER_SECONDS))
        if current := self._round_of(exchange):
            current.end_wait(exchange, monotonic())

    def _round_of(self, exchange: Exchange) -> "OpenRound | None":
        return self.current if exchange.round == self.number else None

    def _revise(self, exchange: Exchange) -> None:
        """Make sure that a changed entry is emitted, even if its round is over."""
        if current := self._round_of(exchange):
            current.unsaved = True
        else:
            self.emit_clients()
            entry = {**exchange.entry, "id": exchange.member.current.name}
            self._emit({"kind": "late", "round": exchange.round, "entry": entry})

    def add_metrics(self, group: str, given: Mapping[Any, Any], stated: object = None, *, again: bool = False) -> None:
        """Note metrics of the round `stated`, or of the current one. Seen `again`, they only fill in gaps."""
        kept, number = values.metrics(given), values.count(stated)
        if not kept:
            return
        self.look_for_privacy({"metrics": kept})
        self.has_central_metrics |= group == "central"
        if number is not None and number + self._offset < self.number:
            self._emit({"kind": "metrics", "round": number + self._offset, "group": group, "metrics": kept})
            return
        current = self.enter(stated)
        known = current.metrics.get(group, {})
        if not again or not kept.keys() <= known.keys():
            current.metrics = {**current.metrics, group: known | kept | (known if again else {})}
            current.unsaved = True
            current.ended = monotonic()

    # Who is online

    def see(self, nodes: Collection[Node]) -> None:
        """Note who is online, and so tell dead nodes from slow ones.

        Both are silent, and the app may stop waiting before Flower knows which. A time-out whose node soon drops off
        the list, without another word, was a loss.
        """
        self.clients.see(nodes)
        self._nodes_listed = True
        timeouts, self._timeouts = self._timeouts, []
        for node, exchange, deadline in timeouts:
            if exchange.entry["status"] != "timeout" or exchange.member.alive > exchange.sent or monotonic() > deadline:
                continue
            if node in self.clients.online:
                self._timeouts.append((node, exchange, deadline))
            else:
                exchange.entry["status"] = "lost"
                self._revise(exchange)

    def _look(self) -> None:
        """Ask who is online."""
        if self.list_nodes is None:
            return
        try:
            nodes = self.list_nodes()
        except Exception:  # A SuperLink that is out of reach must not cost the round that is being emitted.
            return
        self.see(nodes)

    def _count_nodes(self, current: "OpenRound") -> None:
        if current.nodes_online is None:
            if not self._nodes_listed:
                self._look()
            current.nodes_online = len(self.clients.online) if self._nodes_listed else None

    # What is withheld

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
        self._keeps_labels = False
        self.clients.withhold_labels()
        self._emit({"kind": "withhold", "what": "labels"})

    def withhold_norms(self) -> None:
        """The same for update norms."""
        self._keeps_norms = False
        if self.current is not None:
            for entry in self.current.entries.values():
                entry.pop("update_norm", None)
            self.current.unsaved = True
        self._emit({"kind": "withhold", "what": "norms"})

    def see_next_model(self, model: Model) -> None:
        """Learn what clients return from the model that the server has made of the latest replies."""
        answered = self._unjudged
        if self.replies_are_models is None and answered is not None and model and model != answered.model:
            self._unjudged = None
            self.replies_are_models = answered.update.were_models(answered.model, model)
            if self.replies_are_models is False:
                self.withhold_norms()

    # Emitting

    def checkpoint(self, *, even_if_steered: bool = False) -> None:
        """Emit a round that may be finished, in a loop that does not say when one is."""
        current, now = self.current, monotonic()
        if current and (even_if_steered or not self.steered) and current.is_worth_emitting(self._usual_entries, now):
            self._emit_round(current)
            current.was_emitted_early(now, monotonic())

    def finish(self) -> None:
        """Emit the current round, which is over."""
        current = self.current
        if current is None or (current.number == 0 and not current.entries and not current.metrics):
            return
        if current.unsaved:
            self._emit_round(current)
        if not current.finished and self._latest is not None:
            current.finished = True
            self._on_round(self._latest)

    def conclude(self) -> None:
        """The app has come to its end."""
        if self._timeouts:
            self._look()
        self.finish()
        self._settle()

    def emit_clients(self) -> None:
        """Emit what has changed about the clients, so that the ids in the next record are known."""
        if changes := self.clients.take_changes():
            self._emit({"kind": "clients", **changes})

    def _emit_round(self, current: "OpenRound") -> None:
        self._count_nodes(current)
        self._settle()
        self._latest = self._amend(current.fields(self._origin, self._keeps_norms))
        self.has_trained |= any(map(_has_trained, self._latest["clients"]))
        self._nodes_listed = current.unsaved = False
        self._emit({"kind": "round", "round": self._latest})

    def _settle(self) -> None:
        """Decide who is who, as far as that can be told by now."""
        if self.clients.undecided:
            self._look()
            self.clients.settle()
        self.emit_clients()


class OpenRound:
    """What is known so far about one round."""

    def __init__(self, number: int, began: float) -> None:
        self.number = number
        self.began = self.ended = self._next_checkpoint = began
        self.nodes_online: int | None = None
        self.metrics: dict[str, values.Metrics] = {}
        """Replaced and never changed, since emitted records hold it."""
        self.entries: dict[tuple[Member, Phase], Fields] = {}
        self.waiting: set[Exchange] = set()
        self.model: Model = {}
        self.update = MeanUpdate()
        self.unsaved = True
        self.finished = False
        self._phases: set[Phase] = set()
        self._checkpoints = 0

    def send(self, member: Member, request: Request, now: float) -> Exchange:
        """Open an entry. Several messages to one client, as in SecAgg+, add up in one."""
        entry = self.entries.setdefault((member, request.phase), {"phase": request.phase, "bytes_down": 0})
        entry["status"] = "timeout"
        entry["bytes_down"] += request.size
        self._phases.add(request.phase)
        model = request.model if request.phase == "train" else {}
        self.model = model or self.model
        exchange = Exchange(member, self.number, now, entry, model)
        self.waiting.add(exchange)
        self.unsaved = True
        return exchange

    def end_wait(self, exchange: Exchange, now: float) -> None:
        self.waiting.discard(exchange)
        self.ended = now
        exchange.model = {}

    def add_secure_mean(self, mean: Model, clients: int) -> None:
        """Under secure aggregation replies hold no model, and the strategy is handed their mean for each client."""
        if not self.update.clients:
            self.update.add(self.model, mean, 1.0)
            self.update.clients *= clients

    def is_worth_emitting(self, usual_entries: int, now: float) -> bool:
        """A loop that asks one client at a time must not have the round emitted once for each of them."""
        complete = len(self.entries) == usual_entries and self._checkpoints <= 4 * _FREE_CHECKPOINTS
        return self.unsaved and (self._checkpoints < _FREE_CHECKPOINTS or complete or now >= self._next_checkpoint)

    def was_emitted_early(self, began: float, now: float) -> None:
        self._checkpoints += 1
        self._next_checkpoint = began + (now - began) / _CHECKPOINT_SHARE

    def is_followed_by(self, members: Iterable[Member], requests: Sequence[Request]) -> bool:
        """Whether requests that name no round start the next one."""
        phase = requests[0].phase
        if any((member, phase) in self.entries for member in members):
            return True
        if phase == "evaluate":
            return False
        # Asking the clients in portions looks like asking others in the next round, except that the model is the same.
        portion = requests[0].model == self.model and (bool(self.model) or len(requests) == 1)
        return self.number == 0 or "evaluate" in self._phases or bool(self._phases and not self.waiting and not portion)

    def fields(self, origin: float, keeps_norms: bool) -> Fields:
        """The round as the fields of a `Round`, with its clients in the trace's order."""
        keys = sorted(self.entries, key=lambda key: (key[1] != "train", key[0].current.rank))
        entries = distinct({**self.entries[key], "id": key[0].current.name} for key in keys)
        # The mean of one update is that client's own, and a mean from before the server's noise gets round the noise.
        # Either is kept only if the clients' own norms are.
        revealing = self.update.clients == 1 or not keeps_norms
        withheld = revealing and any("update_norm" not in entry for entry in entries if _has_trained(entry))
        return {
            "round": self.number,
            "start": self.began - origin,
            "seconds": self.ended - self.began,
            "nodes_online": self.nodes_online,
            "update_norm": None if withheld else self.update.norm(),
            "metrics": self.metrics,
            "clients": entries,
        }


def _has_trained(entry: Fields) -> bool:
    return entry["phase"] == "train" and entry["status"] == "ok"


def _fill(entry: Fields, answer: Answer, round_trip: float | None) -> None:
    """Put an answer into its entry."""
    entry["status"] = answer.status
    sums = {"bytes_up": answer.size, "round_trip_seconds": round_trip}
    if report := answer.report:
        sums |= {"seconds": report.seconds, "steps": report.steps}
        if report.update_norm is not None:
            entry["update_norm"] = report.update_norm
    for name, value in sums.items():
        if value is not None:
            entry[name] = entry.get(name, 0) + value
    if answer.weight is not None:
        entry["weight"] = answer.weight
    if answer.metrics:
        entry["metrics"] = answer.metrics


def distinct(entries: Iterable[Fields]) -> list[Fields]:
    """One entry for each client and phase. Of a client's dead node and its new one, the one that answered counts."""
    kept: dict[tuple[str, str], Fields] = {}
    for entry in entries:
        key = (entry["id"], entry["phase"])
        if key not in kept or kept[key]["status"] in ("timeout", "lost") or entry["status"] == "ok":
            kept[key] = entry
    return list(kept.values())
