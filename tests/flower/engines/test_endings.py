"""A user's script, with no main guard, that is stopped while a client is busy."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.flower.engines.apps import wait_for
from tests.flower.engines.survivors import descendants, processes

SCRIPT = """
import sys
from concurrent.futures import ThreadPoolExecutor
from tests.flower.engines import apps
from tracekit_flower import engines

def server(grid):
    try:
        message = apps.ask(2, evaluate="Path('busy').touch()", sleep=600)
        with ThreadPoolExecutor() as threads:  # As Flower's legacy layer does.
            threads.submit(apps.exchange, grid, message).result()
    except KeyboardInterrupt:
        return "interrupted"

print(engines.run(sys.argv[1], server, apps.client, 2, workers=2))
"""
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("engine", "how"),
    [
        ("local", signal.SIGINT),
        ("local", signal.SIGTERM),
        ("local", signal.SIGKILL),
        ("grpc", signal.SIGINT),
        pytest.param("grpc", signal.SIGKILL, marks=slow),
        pytest.param("flower", signal.SIGINT, marks=slow),
        pytest.param("flower", signal.SIGKILL, marks=slow),
        pytest.param("superlink", signal.SIGINT, marks=slow),
        pytest.param("superlink", signal.SIGKILL, marks=slow),
    ],
)
def test_stopping_the_caller_leaves_no_process_and_no_noise(engine, how, tmp_path_factory):
    folder, scratch = tmp_path_factory.mktemp("user"), tmp_path_factory.mktemp("t")
    (folder / "script.py").write_text(SCRIPT)
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[3]), "PATH": os.defpath}
    with subprocess.Popen(
        [sys.executable, "script.py", engine],
        cwd=folder,
        env={**variables, "TMPDIR": str(scratch), "RAY_TMPDIR": "/tmp"},  # Ray's sockets need a short path.
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits "ignore".
    ) as script:
        try:
            wait_for(lambda: (folder / "busy").exists() or script.poll() is not None, seconds=400)
            family = descendants(script.pid)
            assert family, script.communicate()
            # A terminal sends Ctrl-C to the whole foreground group.
            (os.killpg if how == signal.SIGINT else os.kill)(script.pid, how)
            out, err = script.communicate(timeout=120)
        finally:
            script.kill()
    assert (script.returncode, out, err) == ((0, "interrupted\n", "") if how == signal.SIGINT else (-how, "", "")), err
    wait_for(lambda: not family & processes().keys(), seconds=30)
    assert not list(scratch.glob("tracekit-*"))
