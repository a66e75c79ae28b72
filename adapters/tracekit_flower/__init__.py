"""Record Flower apps, and replay traces into them."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports
from tracekit_flower import support

if TYPE_CHECKING:
    from tracekit_flower.recorder.attach import record as record
    from tracekit_flower.recorder.client import declare as declare
    from tracekit_flower.recorder.server.recorder import record_metrics as record_metrics
    from tracekit_flower.replays.app.assignment import assignment as assignment
    from tracekit_flower.replays.app.partitioner import TracePartitioner as TracePartitioner
    from tracekit_flower.replays.gradients import gradients as gradients
    from tracekit_flower.replays.run import deploy as deploy
    from tracekit_flower.replays.run import replay as replay
    from tracekit_flower.studies import study as study

__getattr__ = support.missing_names_explained()(exports(__name__)[1])

support.check_version()
