"""The recorder's server half: it watches a run through its Grid and its strategy, and stores each finished round."""

from tracekit_flower.recorder.attach import record
from tracekit_flower.recorder.messages import phase_of, read_report, round_of
from tracekit_flower.recorder.recorder import Recorder, record_metrics
from tracekit_flower.recorder.reports import Report

__all__ = ["Recorder", "Report", "phase_of", "read_report", "record", "record_metrics", "round_of"]
