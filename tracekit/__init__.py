"""A trace format and replay toolkit for federated learning."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit.comparison import diff as diff
    from tracekit.errors import TracekitError as TracekitError
    from tracekit.format import load as load
    from tracekit.format import save as save
    from tracekit.format import validate as validate
    from tracekit.format.trace import Trace as Trace
    from tracekit.planning import plan as plan
    from tracekit.reports import report as report
    from tracekit.statistics import summarize as summarize
    from tracekit.synthesis import synth as synth

__all__, __getattr__ = exports(__name__)
