"""The round in progress, and which round a message belongs to."""

from collections.abc import Iterable, Sequence
from typing import Any

from tracekit.schema import Metric, Phase
from tracekit_flower.recorder.server.exchanges import Answer, Exchange, Request
from tracekit_flower.recorder.server.roster import Member
from tracekit_flower.recorder.server.updates import MeanUpdate
from tracekit_flower.recorder.updates import Model

Entry = dict[str, Any]
_FREE_CHECKPOINTS = 4
_CHECKPOINT_SHARE = 0.005


class OpenRound:
    """What is known so far about one round."""

    def __init__(self, number: int, began: float) -> None:
        self.number, self.began, self.ended = number, began, began
        self.nodes_online: int | None = None
        self.metrics: dict[str, dict[str, Metric]] = {}
        self.entries: dict[tuple[Member, Phase], Entry] = {}
        self.phases: set[Phase] = set()
        self.waiting: set[Exchange] = set()
        self.model: Model = {}
        self.update = MeanUpdate()
        self.unsaved, self.announced_finished = True, False
        self._checkpoints, self._next_checkpoint = 0, began

    def send(self, member: Member, request: Request, now: float) -> Exchange:
        """Open an entry. Several messages to one client, as in SecAgg+, add up in one."""
        entry = self.entries.setdefault((member, request.phase), {"phase": request.phase, "bytes_down": 0})
        entry["status"] = "timeout"
        entry["bytes_down"] += request.size
        self.phases.add(request.phase)
        training = request.phase == "train"
        if training:
            self.model = request.model or self.model
        exchange = Exchange(member, self.number, now, entry, request.model if training else {})
        self.waiting.add(exchange)
        self.unsaved = True
        return exchange

    def end_wait(self, exchange: Exchange, now: float) -> None:
        self.waiting.discard(exchange)
        self.ended, exchange.model = now, {}

    def add_secure_mean(self, mean: Model, clients: int) -> None:
        """Under secure aggregation replies hold no model, and the strategy is handed their mean for each client."""
        if not self.update.clients:
            self.update.add(self.model, mean, 1.0)
            self.update.clients *= clients

    def is_worth_storing(self, usual_entries: int, now: float) -> bool:
        """A loop that asks one client at a time must not have the round stored once for each of them."""
        complete = len(self.entries) == usual_entries and self._checkpoints <= 4 * _FREE_CHECKPOINTS
        return self.unsaved and (self._checkpoints < _FREE_CHECKPOINTS or complete or now >= self._next_checkpoint)

    def was_stored_early(self, began: float, now: float) -> None:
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
        return self.number == 0 or "evaluate" in self.phases or bool(self.phases and not self.waiting and not portion)

    def release(self) -> None:
        """Let go of the models of messages that were never answered."""
        for exchange in self.waiting:
            exchange.model = {}

    def fields(self, origin: float, keeps_norms: bool) -> dict[str, Any]:
        """The round as the fields of a `Round`, with its clients in the trace's order."""
        keys = sorted(self.entries, key=lambda key: (key[1] != "train", key[0].current.rank))
        entries = distinct({**self.entries[key], "id": key[0].current.name} for key in keys)
        # The mean of one update is that client's own, and a mean from before the server's noise gets round the noise.
        # Either is kept only if the clients' own norms are.
        trained = [entry for entry in entries if entry["phase"] == "train" and entry["status"] == "ok"]
        private = (self.update.clients == 1 or not keeps_norms) and any("update_norm" not in each for each in trained)
        return {
            "round": self.number,
            "start": self.began - origin,
            "seconds": self.ended - self.began,
            "nodes_online": self.nodes_online,
            "update_norm": None if private else self.update.norm(),
            "metrics": self.metrics,
            "clients": entries,
        }


def fill(entry: Entry, answer: Answer, round_trip: float | None) -> None:
    """Put an answer into its entry."""
    entry["status"] = answer.status
    report = answer.report
    sums = {"bytes_up": answer.size, "round_trip_seconds": round_trip}
    if report is not None:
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


def distinct(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each client and phase. Of a client's dead node and its new one, the one that answered counts."""
    kept: dict[tuple[str, str], Entry] = {}
    for entry in entries:
        key = (entry["id"], entry["phase"])
        if key not in kept or kept[key]["status"] in ("timeout", "lost") or entry["status"] == "ok":
            kept[key] = entry
    return list(kept.values())
