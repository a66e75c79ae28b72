"""What differs between two traces, and by how much."""

from tracekit.comparison.curves import comparable
from tracekit.comparison.traces import diff

__all__ = ["comparable", "diff"]
