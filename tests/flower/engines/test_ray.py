import socket
import sys
from pathlib import Path

import pytest

from tests.flower.engines import apps
from tracekit.errors import TracekitError
from tracekit_flower import engines, project
from tracekit_flower.engines.processes import free_address


def join(address):
    pytest.importorskip("ray")
    engines.run("flower", print, apps.client, 2, ray_address=address)


def test_an_address_where_nothing_listens_is_refused():
    with (
        free_address() as address,
        pytest.raises(TracekitError, match=f"No Ray cluster answers at {address} .*refused"),
    ):
        join(address)


def test_an_address_where_something_else_listens_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(TracekitError, match="is not Ray"):
        join(f"127.0.0.1:{other.getsockname()[1]}")


@pytest.mark.parametrize("address", ["", "127.0.0.1", "127.0.0.1:port", "127.0.0.1:99999"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(TracekitError, match="must be HOST:PORT"):
        join(address)


def test_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(TracekitError, match=r"flwr\[simulation\]"):
        engines.run("flower", print, apps.client, 2)


@pytest.fixture
def app(tmp_path):
    for name in ("app/task.py", "app/.git/HEAD", "app/env/pyvenv.cfg", "app/__pycache__/task.pyc", "elsewhere/x.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "app/data").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "app/loop").symlink_to(tmp_path / "app")
    (tmp_path / "scratch").mkdir()
    return tmp_path / "app"


def test_a_shipped_folder_has_its_linked_data_but_no_history_or_environment(app):
    [copy] = Path(project.stage([app], app.parent / "scratch")[-1]).glob("*/app")
    assert {str(path.relative_to(copy)) for path in copy.rglob("*")} == {"task.py", "data", "data/x.csv"}


def test_a_folder_too_large_to_ship_is_refused_before_copying(app):
    with (app / "big.bin").open("wb") as sparse:
        sparse.truncate(project.MOST_MEGABYTES * 1_000_000)
    with pytest.raises(TracekitError, match="app holds over 400 MB"):
        project.stage([app], app.parent / "scratch")
    assert not list(app.parent.glob("scratch/**/task.py"))
