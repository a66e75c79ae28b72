"""Figures about one trace. All work on whole columns, so a million rows cost a few array operations."""

from tracekit.statistics.fleet import label_skew
from tracekit.statistics.summary import summarize

__all__ = ["label_skew", "summarize"]
