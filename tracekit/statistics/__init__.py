"""Figures about one trace. All work on whole columns, so a million rows cost a few array operations."""

from tracekit.statistics.labels import label_skew
from tracekit.statistics.metrics import best, display_scale, find_metric, higher_is_better, is_accuracy
from tracekit.statistics.rounds import alignment
from tracekit.statistics.summary import Summary, summarize
from tracekit.statistics.targets import time_to_target

__all__ = [
    "Summary",
    "alignment",
    "best",
    "display_scale",
    "find_metric",
    "higher_is_better",
    "is_accuracy",
    "label_skew",
    "summarize",
    "time_to_target",
]
