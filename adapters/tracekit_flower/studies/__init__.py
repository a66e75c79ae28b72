"""Running a study: many replays, side by side, that can be taken up again after an interruption."""

from tracekit_flower.studies.run import study
from tracekit_flower.studies.scheduler import Progress

__all__ = ["Progress", "study"]
