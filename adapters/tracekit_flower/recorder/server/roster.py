"""Who is who. A node's id changes when it restarts, and a client's own id is known only once it has answered."""

import re
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from tracekit_flower.recorder.server.notes import Notes
from tracekit_flower.recorder.server.profiles import Timeline

Node = Hashable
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
    stored_as: str | None = None
    successor: "Member | None" = None
    timeline: Timeline = field(default_factory=Timeline)
    last_said: dict[str, Any] = field(default_factory=dict)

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


class Roster:
    """The clients of a run. Until a node says who it is, it goes by its node id."""

    def __init__(self, given: Mapping[Any, str], notes: Notes) -> None:
        self.notes = notes
        self.online: Collection[Node] = ()
        self.by_name: dict[str, Member] = {}
        self.touched: dict[Member, None] = {}
        """The members that may differ from what is stored, those that are gone too."""
        self._by_node: dict[Node, Member] = {}
        self._by_claim: dict[str, list[Member]] = {}
        self._former: dict[Node, str] = {}
        self._rivals: list[Member] = []
        for position, (node, name) in enumerate(given.items()):
            member = self._by_node[node] = Member(node, name, 0.0, claim=name, position=position)
            self._name(member, name)

    def member(self, node: Node, now: float) -> Member:
        if node not in self._by_node:
            member = self._by_node[node] = Member(node, str(node), now)
            self._name(member, str(node))
            self.identify(member, self._former.get(node))
        return self._by_node[node]

    def see(self, nodes: Collection[Node], now: float) -> None:
        """Note who is online. A node that left before it was ever picked leaves no client behind."""
        online = set(nodes)
        if online != self.online:
            for node in set(self.online) - online:
                member = self._by_node.get(node)
                if member and member.claim is None and member.first_round is None:
                    self._remove(member)
            for node in nodes:
                self.member(node, now)
            self.online = online
        for rival in self._rivals:
            for member in self._by_claim[rival.claim or ""]:
                if member.node in online:
                    member.alive = max(member.alive, now - LINGER_SECONDS)

    def identify(self, member: Member, claim: str | None) -> None:
        """Take a node's word for who it is. Its first word stands."""
        if claim is None or member.claim is not None:
            return
        member.claim = claim
        claimants = self._by_claim.setdefault(claim, [])
        claimants.append(member)
        if len(claimants) > 1:
            self._rivals.append(member)
        del self.by_name[member.name]
        squatter = self.by_name.get(claim)
        if squatter is not None and squatter.claim is None:
            self._name(squatter, claim)
            del self.by_name[claim]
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
            elif not possible:
                self.notes.warn(
                    "duplicate",
                    f"Two live nodes both have the id {rival.claim!r}, so the second is recorded as {rival.name!r}. "
                    "Give each node its own `tracekit-id` in its node config.",
                )
            if gone is not None or not possible:
                self._rivals.remove(rival)

    def _join(self, client: Member, returned: Member) -> None:
        self._remove(returned)
        self._by_claim[returned.claim or ""].remove(returned)
        self._former[client.node] = client.claim or ""
        del self._by_node[client.node]
        self._by_node[returned.node], returned.successor = client, client
        client.node, client.since, client.alive = returned.node, returned.since, returned.alive
        client.last_said = {}
        if client.first_round is None:
            client.first_round = returned.first_round
        for number, facts in returned.timeline.stages:
            client.timeline.observe(number, facts)
        self.touched[client] = None

    def _name(self, member: Member, wanted: str) -> None:
        names = (wanted if copy == 1 else f"{wanted}~{copy}" for copy in count(1))
        member.name = next(name for name in names if name not in self.by_name)
        self.by_name[member.name] = member
        self.touched[member] = None

    def _remove(self, member: Member) -> None:
        del self.by_name[member.name], self._by_node[member.node]
        self.touched[member] = None

    def members(self) -> list[Member]:
        return sorted(self.by_name.values(), key=lambda member: member.rank)

    def lists(self, member: Member) -> bool:
        return self.by_name.get(member.name) is member
