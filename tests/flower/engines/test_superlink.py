import logging
import os

import pytest

from tests.flower.engines import apps
from tracekit.errors import ReplayError, TracekitError
from tracekit_flower import engines
from tracekit_flower.engines.superlink import local_superlink


@pytest.mark.slow
def test_a_superlink_that_dies_at_the_start_is_reported_with_its_log(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif '--insecure' in sys.orig_argv:\n    print('out of cheese', flush=True)\n    os._exit(1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ReplayError, match=r"The SuperLink stopped. Its log ends:\nout of cheese"), local_superlink([]):
        pass


@pytest.mark.slow
def test_the_servers_exception_and_notes_come_back_from_a_superlink(caplog):
    def server(grid):
        logging.getLogger("tracekit").warning("from process %d", os.getpid())
        raise TracekitError("mine")

    with pytest.raises(TracekitError, match=r"^mine$") as caught:
        engines.run("superlink", server, apps.client, 1)
    assert "in server" in str(caught.value.__cause__)
    [note] = [text for text in caplog.messages if text.startswith("from process")]
    assert note != f"from process {os.getpid()}"
