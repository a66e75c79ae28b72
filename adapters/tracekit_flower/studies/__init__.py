"""Running a study: many replays, side by side, that can be taken up again after an interruption."""

from tracekit_flower.studies.crew import Progress
from tracekit_flower.studies.run import study

__all__ = ["Progress", "study"]
