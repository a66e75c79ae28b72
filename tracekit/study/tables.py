"""Forwards to the new home of names that `tracekit_flower` still imports from here."""

from tracekit.study.analysis import curve_rows as curve_rows
from tracekit.study.analysis import run_rows as run_rows
