"""What differs between two traces, and by how much."""

from tracekit.comparison.curves import CurveDiff, comparable, compare_curves
from tracekit.comparison.gates import Gate
from tracekit.comparison.traces import Diff, diff

__all__ = ["CurveDiff", "Diff", "Gate", "comparable", "compare_curves", "diff"]
