"""The recorder's client half.

It needs only Python 3.10, numpy and Flower, and its imports are relative, so it can be copied into an app's bundle
under any name. It uses PyTorch only once the app has loaded it.
"""

from .attach import attach_report, record_client
from .declarations import declare
from .options import Options
from .wire import ID_QUERY, REPORT_KEY, id_in_error

__all__ = ["ID_QUERY", "REPORT_KEY", "Options", "attach_report", "declare", "id_in_error", "record_client"]
