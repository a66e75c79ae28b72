import logging

import pytest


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
