"""The recorder's client half.

It needs only Python 3.10, numpy and Flower, so that it can be copied into an app's bundle. It uses PyTorch only once
the app has loaded it.
"""

from tracekit_flower.recorder.client.attach import attach_report, record_client
from tracekit_flower.recorder.client.declarations import declare
from tracekit_flower.recorder.client.privacy import ClientOptions
from tracekit_flower.recorder.wire import ID_QUERY, REPORT_KEY, id_in_error

__all__ = ["ID_QUERY", "REPORT_KEY", "ClientOptions", "attach_report", "declare", "id_in_error", "record_client"]
