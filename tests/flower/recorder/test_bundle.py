import subprocess
import sys

from tracekit_flower.recorder import bundle

PYPROJECT = '[tool.flwr.app.components]\nserverapp = "my-app.main:server"\nclientapp = "my-app.main:client"\n'
MAIN = """
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
client, server = ClientApp(), ServerApp()
"""


def test_an_app_whose_package_has_a_hyphen_can_be_loaded_from_its_bundle(tmp_path):
    (tmp_path / "app/my-app").mkdir(parents=True)
    (tmp_path / "app/my-app/main.py").write_text(MAIN)
    (tmp_path / "app/pyproject.toml").write_text(PYPROJECT)
    bundle.build(tmp_path / "app", tmp_path / "scratch/app", {}, {})

    command = [sys.executable, "-c", "import tracekit_bundle.clientapp"]
    done = subprocess.run(command, cwd=tmp_path / "scratch/app", capture_output=True, text=True)

    assert done.returncode == 0, done.stderr


def test_nodes_are_sent_nothing_of_the_server_half_the_format_or_replays(tmp_path):
    bundle.vendor(["tracekit_flower.recorder.client"], tmp_path / "package")

    names = {path.stem for path in (tmp_path / "package").rglob("*")}

    assert "client" in names
    assert not names & {"server", "command", "bundle", "schema", "format", "replays", "engines", "confinement"}
