"""Telling a dead node from a slow one. Both are silent, and the app may stop waiting before Flower knows which."""

from collections.abc import Collection

from tracekit_flower.recorder.server.exchanges import Exchange
from tracekit_flower.recorder.server.roster import LINGER_SECONDS, Node


class Silences:
    """Recent time-outs. One whose node soon drops off the list, without another word, was a loss."""

    def __init__(self) -> None:
        self._open: list[tuple[Node, Exchange, float]] = []

    def __bool__(self) -> bool:
        return bool(self._open)

    def add(self, exchange: Exchange, now: float) -> None:
        self._open.append((exchange.member.node, exchange, now + LINGER_SECONDS))

    def losses(self, online: Collection[Node], now: float) -> list[Exchange]:
        """The exchanges that have now turned out to be losses."""
        still_silent = [
            (node, exchange, deadline)
            for node, exchange, deadline in self._open
            if exchange.entry["status"] == "timeout" and exchange.member.alive <= exchange.sent and now <= deadline
        ]
        self._open = [silence for silence in still_silent if silence[0] in online]
        return [exchange for node, exchange, _ in still_silent if node not in online]
