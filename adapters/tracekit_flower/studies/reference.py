"""Whether a recorded run can be what a study's replays are measured against."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tracekit.comparison import comparable
from tracekit.format.trace import Curve, Trace
from tracekit_flower.config import parse_overrides
from tracekit_flower.replays.settings import Settings


def objection(
    trace: Trace, described: Mapping[str, Any], settings: Settings, metric: str, replayed: Curve
) -> str | None:
    """Why not, given the replays' workload and one of their curves. `None` if it can."""
    if metric not in trace.curves:
        return f"the trace has no curve of {metric}"
    rounds, values = trace.curves[metric]
    if not (np.isin(rounds, replayed.rounds) & (rounds > 0) & np.isfinite(values)).any():
        return f"the trace has no value of {metric} in the rounds that were replayed"
    if reason := comparable(trace, Trace([], run={name: described.get(name) for name in ("workload", "dataset")})):
        return reason
    recorded = trace.run.config
    changed = {
        "--scale": settings.scale != 1,
        "--clients": settings.clients,
        "--deadline": settings.deadline,
        "--strategy": settings.strategy and described.get("config", {}).get("strategy", "") != recorded.get("strategy"),
        "--run-config": any(recorded.get(key) != value for key, value in parse_overrides(settings.run_config).items()),
        "--node-config": settings.node_config,
    }
    if flags := [flag for flag, given in changed.items() if given]:
        return f"with {' and '.join(flags)}, the replays are not of the run that was recorded"
    return None
