"""Who is who, and what each client has reported about itself.

A node's id changes when it restarts, and a client's own id is known only once it has answered.
"""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import count
from time import monotonic
from typing import Any

from tracekit_flower.recorder.server.messages import Node, Phase

log = logging.getLogger("tracekit")
_LABEL_FIELDS = ("label_counts", "distinct_labels", "eval_label_counts")
# A SuperLink lists a killed node for about a minute. Two nodes that it lists together for longer are both alive.
LINGER_SECONDS = 180.0


@dataclass(eq=False)
class Member:
    """One client of the trace, and the node that plays it now."""

    node: Node
    name: str
    since: float
    """When the node was first seen."""
    alive: float = 0.0
    """The latest time at which the node is known to have run."""
    claim: str | None = None
    """The id that the client gave, or was given."""
    position: int | None = None
    first_round: int | None = None
    emitted_as: str | None = None
    successor: "Member | None" = None
    reports: list[dict[str, Any]] = field(default_factory=list)
    """Those that have not been emitted yet."""
    last_said: dict[Phase, object] = field(default_factory=dict)

    @property
    def current(self) -> "Member":
        """This member, or the one that it turned out to be."""
        return self if self.successor is None else self.successor.current

    @property
    def rank(self) -> tuple[Any, ...]:
        """Clients named in advance keep their order, and the others go by id, with 2 before 10."""
        if self.position is not None:
            return (0, self.position)
        return (1, re.sub(r"\d+", lambda digits: digits[0].zfill(20), self.name), self.name)


class Clients:
    """The clients of a run. Until a node says who it is, it goes by its node id."""

    def __init__(self, given: Mapping[Any, str]) -> None:
        self.online: Collection[Node] = ()
        self._by_name: dict[str, Member] = {}
        self._touched: dict[Member, None] = {}
        """The members that may differ from what was emitted, those that are gone too."""
        self._by_node: dict[Node, Member] = {}
        self._by_claim: dict[str, list[Member]] = {}
        self._former: dict[Node, str] = {}
        self._rivals: list[Member] = []
        self._has_warned = False
        for position, (node, name) in enumerate(given.items()):
            member = self._by_node[node] = Member(node, name, 0.0, claim=name, position=position)
            self._name(member, name)

    def members(self) -> list[Member]:
        """The clients in the trace's order."""
        return sorted(self._by_name.values(), key=lambda member: member.rank)

    def member(self, node: Node) -> Member:
        if node not in self._by_node:
            member = self._by_node[node] = Member(node, str(node), monotonic())
            self._name(member, str(node))
            self.identify(member, self._former.get(node))
        return self._by_node[node]

    def see(self, nodes: Collection[Node]) -> None:
        """Note who is online. A node that left before it was ever picked leaves no client behind."""
        online = set(nodes)
        if online != self.online:
            for node in set(self.online) - online:
                member = self._by_node.get(node)
                if member and member.claim is None and member.first_round is None:
                    self._remove(member)
            for node in nodes:
                self.member(node)
            self.online = online
        for rival in self._rivals:
            for member in self._by_claim[rival.claim or ""]:
                if member.node in online:
                    member.alive = max(member.alive, monotonic() - LINGER_SECONDS)

    def identify(self, member: Member, claim: str | None) -> None:
        """Take a node's word for who it is. Its first word stands."""
        if claim is None or member.claim is not None:
            return
        member.claim = claim
        claimants = self._by_claim.setdefault(claim, [])
        claimants.append(member)
        if len(claimants) > 1:
            self._rivals.append(member)
        del self._by_name[member.name]
        squatter = self._by_name.get(claim)
        if squatter is not None and squatter.claim is None:
            self._name(squatter, claim)
            del self._by_name[claim]
        self._name(member, claim)

    @property
    def undecided(self) -> bool:
        """Whether two nodes have one id, and it is still open whether one of them replaced the other."""
        return bool(self._rivals)

    def settle(self) -> None:
        """Join each node to the client that it replaced: one with its id that is gone and never ran beside it."""
        for rival in list(self._rivals):
            others = [member for member in self._by_claim[rival.claim or ""] if member is not rival]
            possible = [member for member in others if member.alive < rival.since]
            gone = next((member for member in possible if member.node not in self.online), None)
            if gone is not None:
                self._join(gone, rival)
            elif not possible and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "Two live nodes both have the id %r, so the second is recorded as %r. "
                    "Give each node its own `tracekit-id` in its node config.",
                    rival.claim,
                    rival.name,
                )
            if gone is not None or not possible:
                self._rivals.remove(rival)

    def _join(self, client: Member, returned: Member) -> None:
        self._remove(returned)
        self._by_claim[returned.claim or ""].remove(returned)
        self._former[client.node] = client.claim or ""
        del self._by_node[client.node]
        self._by_node[returned.node] = returned.successor = client
        client.node, client.since, client.alive = returned.node, returned.since, returned.alive
        client.last_said = {}
        if client.first_round is None:
            client.first_round = returned.first_round
        client.reports += returned.reports
        self._touched[client] = None

    def _name(self, member: Member, wanted: str) -> None:
        names = (wanted if copy == 1 else f"{wanted}~{copy}" for copy in count(1))
        member.name = next(name for name in names if name not in self._by_name)
        self._by_name[member.name] = member
        self._touched[member] = None

    def _remove(self, member: Member) -> None:
        del self._by_name[member.name], self._by_node[member.node]
        self._touched[member] = None

    def report(
        self, member: Member, round: int, phase: Phase, profile: Mapping[str, Any], weight: float | None, labels: bool
    ) -> None:
        """Keep a profile, with or without its `labels`, for the next record. One that is as it was is passed over."""
        if (profile, weight, labels) != member.last_said.get(phase):
            member.last_said[phase] = (profile, weight, labels)
            kept = profile if labels else without_labels(profile)
            member.reports.append({"round": round, "phase": phase, "profile": kept, "weight": weight})
            self._touched[member] = None

    def withhold_labels(self) -> None:
        """Take the labels out of the reports that have not been emitted."""
        for member in self._by_name.values():
            member.last_said.clear()
            for report in member.reports:
                report["profile"] = without_labels(report["profile"])

    def take_changes(self) -> dict[str, Any] | None:
        """The fields of a `clients` record, if anything has changed since the last one."""
        renamed, first_rounds, reports = {}, [], {}
        for member in sorted(self._touched, key=lambda member: member.rank):
            name = member.current.name if self._by_name.get(member.current.name) is member.current else None
            if member.emitted_as not in (None, name):
                renamed[member.emitted_as] = name
                if member.first_round is not None:
                    first_rounds.append(member.first_round)
            member.emitted_as = name if member.successor is None else None
            if member.emitted_as is not None:
                reports[name], member.reports = member.reports, []
        self._touched.clear()
        if not renamed and not reports:
            return None
        return {"renamed": renamed, "since": min(first_rounds, default=None), "reports": reports}


def without_labels(profile: Mapping[str, Any]) -> dict[str, Any]:
    """A reported profile with all that it says about labels withheld, except for noised counts."""
    origins = profile["origins"] if isinstance(profile.get("origins"), dict) else {}
    names = [name for name in _LABEL_FIELDS if profile.get(name) is not None and origins.get(name) != "noised"]
    kept = {name: value for name, value in profile.items() if name not in names}
    return kept | {"origins": origins | dict.fromkeys(names, "withheld")}
