"""Record Flower apps, and replay traces into them."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit_flower.apps.partitioner import TracePartitioner as TracePartitioner
    from tracekit_flower.apps.wiring import assignment as assignment
    from tracekit_flower.gradient_variance import gradients as gradients
    from tracekit_flower.probe import declare as declare
    from tracekit_flower.recorder import record as record
    from tracekit_flower.recorder import record_metrics as record_metrics
    from tracekit_flower.replaying.run import deploy as deploy
    from tracekit_flower.replaying.run import replay as replay
    from tracekit_flower.studying import study as study

_MODULES = {
    "TracePartitioner": "apps.partitioner",
    "assignment": "apps.wiring",
    "declare": "probe",
    "deploy": "replaying.run",
    "gradients": "gradient_variance",
    "study": "studying",
    "record": "recorder",
    "record_metrics": "recorder",
    "replay": "replaying.run",
}
__getattr__ = exports(__name__, _MODULES)
