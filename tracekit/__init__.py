"""A trace format and replay toolkit for federated learning."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit.checks import validate as validate
    from tracekit.comparison import diff as diff
    from tracekit.errors import TracekitError as TracekitError
    from tracekit.planning import plan as plan
    from tracekit.reports import report as report
    from tracekit.statistics import summarize as summarize
    from tracekit.storage import load as load
    from tracekit.storage import save as save
    from tracekit.synthesis import synth as synth
    from tracekit.trace import Trace as Trace

_MODULES = {
    "Trace": "trace",
    "TracekitError": "errors",
    "diff": "comparison",
    "load": "storage",
    "plan": "planning",
    "report": "reports",
    "summarize": "statistics",
    "save": "storage",
    "synth": "synthesis",
    "validate": "checks",
}
__all__ = list(_MODULES)
__getattr__ = exports(__name__, _MODULES)
