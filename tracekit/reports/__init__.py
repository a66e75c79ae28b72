"""Plots and tables of traces or of a study, as one self-contained page."""

from tracekit.reports.writing import report

__all__ = ["report"]
