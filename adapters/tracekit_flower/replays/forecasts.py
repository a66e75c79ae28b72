"""A dry run's forecast for one factor of a replay into an app."""

from dataclasses import dataclass
from typing import Literal

Result = Literal["follows", "does not follow", "cannot be observed", "left to the app", "off"]


@dataclass(frozen=True)
class Forecast:
    """Whether the app will follow a factor."""

    factor: str
    result: Result
    means: str | None = None
    """How the factor reaches an app that follows it, such as "run config key local-epochs"."""
    advice: str | None = None
    """What was seen instead, and what to change."""

    def __str__(self) -> str:
        means = f", by {self.means}" if self.means else ""
        return f"{self.factor}: {self.result}{means}. {self.advice or ''}".strip()
