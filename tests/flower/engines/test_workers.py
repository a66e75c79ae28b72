import logging
import os
import time
from functools import partial

import pytest

from tracekit.errors import TracekitError
from tracekit_flower.engines.workers import Worker, WorkerDiedError, WorkerError, portable


@pytest.fixture
def worker():
    worker = Worker([])
    yield worker
    worker.kill()


def test_a_call_brings_back_records_callbacks_and_its_result(worker, caplog):
    def function(double):
        logging.getLogger("tracekit").warning("from %s", "there")
        return double(21), os.getpid()

    doubled, process = worker.call(portable(function), lambda number: 2 * number)
    assert (doubled, caplog.messages) == (42, ["from there"])
    assert process != os.getpid()


def test_a_users_error_is_raised_as_it_is_in_either_direction(worker):
    def refuse():
        raise TracekitError("mine")

    with pytest.raises(TracekitError, match=r"^mine$"):
        worker.call(portable(lambda call_back: call_back()), refuse)


def test_any_other_exception_comes_with_its_traceback_and_the_worker_goes_on(worker):
    with pytest.raises(WorkerError, match=r"(?s)Traceback.*ZeroDivisionError"):
        worker.call(portable(lambda: 1 / 0))
    assert worker.call(partial(abs, -1)) == 1


def test_a_call_waits_for_the_one_that_was_started_and_gets_its_own_result(worker, tmp_path):
    worker.start(partial((tmp_path / "file").write_text, "written"))
    assert worker.call((tmp_path / "file").read_text) == "written"


def test_a_process_that_dies_or_is_killed_ends_the_call(worker):
    call = worker.submit(partial(time.sleep, 600))
    worker.kill()
    assert isinstance(call.exception(), WorkerDiedError)
    other = Worker([])
    with pytest.raises(WorkerDiedError):
        other.call(partial(os._exit, 1))
    other.kill()
