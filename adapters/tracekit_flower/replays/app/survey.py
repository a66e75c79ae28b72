"""What is known of an app's data before a replay: how to reach it, and each client's stock."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tracekit.schema import Phase
from tracekit_flower.config import Config
from tracekit_flower.replays.app.rehearsal import Cue
from tracekit_flower.replays.app.stock import Stock, class_names

if TYPE_CHECKING:
    from tracekit_torch.steering.marks import Mark

Stocks = dict[Phase, Stock]


@dataclass(frozen=True)
class Survey:
    """It is empty when the data cannot be steered."""

    stocks: dict[str, Stocks] = field(default_factory=dict)
    """By `place` of a client's node config. Places with the same labels share one value."""
    marks: "dict[Phase, Mark]" = field(default_factory=dict)
    """The roles whose data is in a DataLoader. The others' labels are given to `assignment`."""
    cues: list[Cue] = field(default_factory=list)
    alone: bool = False
    """Whether every client must run as partition 0 of 1."""
    label_key: str | None = None
    problem: str | None = None
    """Why the data, or only its labels, cannot be steered."""

    def distinct(self) -> list[Stocks]:
        return list({id(stocks): stocks for stocks in self.stocks.values()}.values())

    def labelled(self) -> bool:
        return bool(self.stocks) and all(stocks["train"].labels is not None for stocks in self.distinct())

    def names(self) -> dict[str, str]:
        """Class names by label. Empty unless all the training data has classes."""
        return class_names(stock for stocks in self.distinct() for stock in stocks.values()) if self.labelled() else {}

    def classes(self, role: Phase) -> dict[str, int]:
        """Samples by class name, over all the places."""
        counts: Counter[str] = Counter()
        for stocks in self.distinct():
            counts.update(stocks[role].counts() if role in stocks else {})
        return {name: counts[label] for label, name in self.names().items()}


def place(additions: Config) -> str:
    """Clients with the same node config, apart from their numbers, load the same data."""
    return json.dumps(additions, sort_keys=True)
