"""Whether a relative factor's values follow a schedule by each client's own turns, and not by the round."""

from collections import Counter

from tracekit.planning.factors import Scalar


class TurnSchedule:
    """It `holds` for as long as each client keeps its multiple, and has that of a common value in its n-th turn."""

    def __init__(self, scalar: Scalar) -> None:
        self.holds = True
        self._scalar = scalar
        self._turns: Counter[str] = Counter()
        self._multiples: dict[str, float] = {}
        self._units: dict[int, float] = {}

    def add(self, client: str, found: float, multiple: float) -> None:
        """Take in a client's next turn."""
        self._turns[client] += 1
        self.holds &= self._multiples.setdefault(client, multiple) == multiple
        if multiple:
            unit = self._units.setdefault(self._turns[client], found / multiple)
            self.holds &= self._scalar.agrees(found, unit * multiple, 0)
        elif found:
            self.holds = False
