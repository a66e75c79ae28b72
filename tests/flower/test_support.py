"""Other releases of Flower, made by a `sitecustomize` that changes the installed one in every process."""

import os
import subprocess
import sys

import pytest

from tests.flower.replays.app import building
from tracekit import load, save
from tracekit_flower.support import missing_names_explained

VERSION = """
import importlib.metadata as metadata
real = metadata.version
def version(name):
    if not name.startswith("flwr"):
        return real(name)
    if not {0!r}:
        raise metadata.PackageNotFoundError(name)
    return {0!r}
metadata.version = version
"""
NO_START = """
import sys, flwr.client, flwr.server
for package, name in ((flwr.server, "start_server"), (flwr.client, "start_client")):
    vars(package).pop(name, None)
    vars(package).get("_LAZY_EXPORTS", {}).pop(name, None)
    assert not hasattr(package, name)
sys.modules["flwr.compat.server.app"] = sys.modules["flwr.compat.client.app"] = None
"""
NEW = VERSION.format("9.0.0")
UNSUPPORTED = {
    "old": (VERSION.format("1.9.0"), "Flower 1.9.0 is installed, which is too old."),
    "absent": (VERSION.format(None) + "import sys; sys.modules['flwr'] = None", "Flower is not installed."),
    "public": (NEW + "import flwr.app; del flwr.app.Metadata", "Flower 9.0.0 is installed, and lacks"),
    "private": (
        NEW + "import flwr.app; flwr.app.Metadata.message_id = property(lambda self: '')",
        "Flower 9.0.0 is installed, and lacks",
    ),
}
PYTHON = """
from tracekit import TracekitError
try:
    from tracekit_flower import replay
except TracekitError as error:
    print(error)
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python beside the trace `fleet.h5`, after the code `site`."""
    save(building.FLEET, tmp_path / "fleet.h5")
    (tmp_path / "site").mkdir()

    def run(site, *arguments):
        (tmp_path / "site" / "sitecustomize.py").write_text(site)
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
        ran = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert "sitecustomize" not in ran.stderr
        return ran

    return run


@pytest.mark.parametrize("kind", UNSUPPORTED)
def test_an_unsupported_flower_gives_one_message_in_python_and_in_the_cli(python, kind):
    site, problem = UNSUPPORTED[kind]
    message = python(site, "-c", PYTHON).stdout
    assert message.startswith(problem)
    assert "supports Flower 1.22 or later" in message
    assert "pip install" in message
    ran = python(site, "-m", "tracekit", "replay", "fleet.h5")
    assert (ran.returncode, ran.stderr.split()) == (2, ["Error:", *message.split()])


def test_commands_that_need_no_flower_work_with_any(python):
    assert python(UNSUPPORTED["old"][0], "-m", "tracekit", "validate", "fleet.h5").returncode == 0


def test_a_missing_name_of_another_library_is_not_blamed_on_flower():
    with pytest.raises(ImportError), missing_names_explained():
        from os import flwr  # noqa: F401
    with pytest.raises(AttributeError), missing_names_explained():
        _ = os.flwr


@pytest.mark.parametrize("workload", ["built-in", "app"])
def test_a_local_replay_needs_neither_start_server_nor_start_client(python, workload, tmp_path):
    options = ["--model", "mlp", "--data", "synthetic"]
    if workload == "app":
        check = "import flwr.server\nassert not hasattr(flwr.server, 'start_server')\n"
        options = ["--app", building.build(tmp_path / "my-app", data=check + building.PLAIN_DATA)]
    ran = python(NO_START, "-m", "tracekit", "replay", "fleet.h5", "-o", "out.h5", "--workers", "2", *options)
    assert ran.returncode == 0, ran.stderr
    assert "labels" in load(tmp_path / "out.h5").run.factors


def test_a_grpc_deployment_says_that_it_needs_them(python):
    ran = python(NO_START, "-m", "tracekit", "deploy", "fleet.h5", "-o", "out.h5", "--runtime", "grpc")
    assert ran.returncode == 2
    assert ran.stderr.splitlines()[-1].startswith("Error: This Flower lacks start_server and start_client")
