"""Forwards to the new home of a name that `tracekit_flower` still imports from here."""

from tracekit.study.results import LEAST_PAIRS as LEAST_PAIRS
