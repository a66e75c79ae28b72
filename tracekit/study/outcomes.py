"""Forwards to the new home of names that `tracekit_flower` still imports from here."""

from tracekit.study.analysis import choose_metric as choose_metric
from tracekit.study.analysis import outcome as outcome
