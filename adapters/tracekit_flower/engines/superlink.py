"""A real SuperLink and SuperNodes on this machine's loopback, started and stopped by us."""

import re
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from os import pathsep
from pathlib import Path
from typing import Any

import tomli_w

from tracekit.errors import TracekitError
from tracekit_flower.engines.processes import LOOPBACK, ONE_THREAD, ProcessGroup, environment, failure, free_address

_START_SECONDS = 300

# Newer SuperLinks put their helper in a session of its own, where it would escape our process group.
_LAUNCHER = """
import runpy, subprocess, sys
start = subprocess.Popen.__init__
subprocess.Popen.__init__ = lambda *args, start_new_session=False, **options: start(*args, **options)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


class LocalSuperLink:
    """`flwr run APP <name>`, in `environment`, runs an app on it. `nodes` are the SuperNodes' processes."""

    name = "tracekit"

    def __init__(self, folder: Path, group: ProcessGroup, stack: ExitStack) -> None:
        self.folder = folder
        self.environment = {**_environment(), "FLWR_HOME": str(folder / "home")}
        self.nodes: list[subprocess.Popen[bytes]] = []
        self._group, self._stack = group, stack
        arguments, addresses = self._listen(
            "flower-superlink", "--port", "--fleet-api-address", "--control-api-address", "--serverappio-api-address"
        )
        self.link = self._launch("superlink", "flower-superlink", "--insecure", *arguments)
        # Releases have moved their APIs from ports of their own to the one of `--port`, which opens last.
        deadline = time.monotonic() + _START_SECONDS
        while not all(map(_listening, [addresses["--port"]] if "--port" in addresses else addresses.values())):
            self.check()
            if time.monotonic() > deadline:
                raise failure(f"The SuperLink did not start in {_START_SECONDS} s.", self.log("superlink"))
            time.sleep(0.1)
        self._fleet, self.address = (
            addresses[flag] if flag in addresses and _listening(addresses[flag]) else addresses["--port"]
            for flag in ("--fleet-api-address", "--control-api-address")
        )
        self.connection = {"address": self.address, "insecure": True}
        (folder / "home").mkdir(exist_ok=True)
        settings = {"superlink": {"default": self.name, self.name: self.connection}}
        (folder / "home" / "config.toml").write_text(tomli_w.dumps(settings))

    def start_node(self, config: Mapping[str, Any]) -> subprocess.Popen[bytes]:
        """Start one more SuperNode, and return without waiting for it to connect."""
        name = f"supernode-{len(self.nodes)}"
        settings = self.folder / f"{name}.toml"
        settings.write_text(tomli_w.dumps(config), encoding="utf-8")
        arguments, _ = self._listen("flower-supernode", "--port", "--clientappio-api-address")
        arguments += ["--insecure", "--superlink", self._fleet, "--node-config", str(settings)]
        # Nodes that shared a home would install the same app into it at the same time.
        node = self._launch(name, "flower-supernode", *arguments, FLWR_HOME=str(self.folder / name), **ONE_THREAD)
        self.nodes.append(node)
        return node

    def submit(self, app: Path) -> subprocess.Popen[bytes]:
        """Start `flwr run` on `app`. The process ends when the run does, and writes to the log "run"."""
        return self._launch("run", "flwr", "run", str(app), self.name, "--stream")

    def log(self, name: str) -> Path:
        """The output of "superlink", "supernode-0" and so on, or "run"."""
        return self.folder / f"{name}.log"

    def check(self, nodes: bool = True) -> None:
        """Raise an error if the SuperLink, or else one of the nodes, has stopped."""
        if self.link.poll() is not None:
            raise failure("The SuperLink stopped.", self.log("superlink"))
        for number, node in enumerate(self.nodes if nodes else ()):
            if node.poll() is not None:
                raise failure(f"SuperNode {number} stopped.", self.log(f"supernode-{number}"))

    def _listen(self, program: str, *flags: str) -> tuple[list[str], dict[str, str]]:
        """A free address for each of `flags` that this release has: as arguments, and by flag."""
        addresses = {flag: self._stack.enter_context(free_address()) for flag in flags if flag in _flags(program)}
        arguments = []
        for flag, address in addresses.items():
            arguments += ["--host", LOOPBACK, flag, address.split(":")[1]] if flag == "--port" else [flag, address]
        return arguments, addresses

    def _launch(self, name: str, program: str, *arguments: str, **variables: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-c", _LAUNCHER, _executable(program), *arguments]
        with self.log(name).open("ab") as log:
            return self._group.start(command, env={**self.environment, **variables}, stdout=log, stderr=log)


@contextmanager
def local_superlink(node_configs: Sequence[Mapping[str, Any]]) -> Iterator[LocalSuperLink]:
    """A SuperLink that is listening, and a SuperNode for each config on its way to it. Nothing outlives the block."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tracekit-", ignore_cleanup_errors=True)))
        group = ProcessGroup(folder)
        stack.callback(group.close, patience=2)
        link = LocalSuperLink(folder, group, stack)
        for config in node_configs:
            link.start_node(config)
        yield link


def _executable(program: str) -> str:
    """The program of this Python's own Flower, whatever PATH says."""
    folders = [Path(sys.executable).parent, Path(sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user")))]
    for folder in folders:
        if (folder / program).is_file():
            return str(folder / program)
    raise TracekitError(f"{program} is not in {folders[0]}. Install flwr into this Python environment.")


def _environment() -> dict[str, str]:
    variables = environment()
    # Flower's programs start each other by name.
    path = pathsep.join([str(Path(_executable("flwr")).parent), variables.get("PATH", "")])
    return {**variables, "PATH": path, "PYTHONUNBUFFERED": "1"}


@cache
def _flags(program: str) -> frozenset[str]:
    command = [sys.executable, _executable(program), "--help"]
    shown = subprocess.run(command, env=_environment(), capture_output=True, text=True, process_group=0)
    if shown.returncode:
        raise TracekitError(f"{program} does not start:\n{shown.stderr[-2000:]}")
    return frozenset(re.findall(r"^ +(--[\w-]+)", shown.stdout, re.MULTILINE))


def _listening(address: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, int(address.split(":")[1]))) == 0
