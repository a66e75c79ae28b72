import logging
import tempfile

import pytest

from tracekit_flower.engines import processes
from tracekit_flower.engines.processes import free_address


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.h5"


@pytest.fixture
def notes():
    """What the recorder logs."""

    class Keep(logging.Handler):
        def emit(self, record):
            said.append(record.getMessage())

    said, handler, logger = [], Keep(), logging.getLogger("tracekit")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield said
    logger.removeHandler(handler)
    logger.setLevel(level)


@pytest.fixture
def environment():
    """For a process that may start Ray or a local SuperLink, and must join nobody else's."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as ray, free_address() as address:
        ports = dict.fromkeys(
            ("FLWR_LOCAL_SUPERLINK_HTTP_API_PORT", "FLWR_LOCAL_CONTROL_API_PORT"), address.split(":")[1]
        )
        yield {**processes.environment(), **ports, "RAY_ADDRESS": "local", "RAY_TMPDIR": ray}
