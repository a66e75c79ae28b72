"""What another process needs in order to run a piece of the caller's code."""

import logging
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import invalidate_caches
from pathlib import Path
from typing import Any
from uuid import uuid4

import cloudpickle

from tracekit_flower.engines import logs
from tracekit_flower.engines.host import Host
from tracekit_flower.engines.processes import ONE_THREAD, environment


@dataclass(frozen=True)
class Briefing:
    """A pickled function and the caller's surroundings. Those that are None stay as the other process has them."""

    function: bytes
    nodes: int
    batched: bool
    log_level: int
    folder: Path | None
    path: list[str] | None
    environment: dict[str, str] | None
    id: str = field(default_factory=lambda: uuid4().hex)

    def settle(self) -> None:
        """Take on the surroundings, for good."""
        if self.folder is not None:
            os.chdir(self.folder)
        if self.path is not None:
            sys.path[:] = self.path
            invalidate_caches()
        if self.environment is not None:
            os.environ.clear()
            os.environ.update(self.environment)
        logging.getLogger("flwr").setLevel(self.log_level)

    def load(self) -> Any:
        self.settle()
        return pickle.loads(self.function)

    def host(self) -> Host:
        return Host(lambda: self.load()(), self.nodes, self.batched)


def brief(function: Callable[..., Any], nodes: int) -> Briefing:
    return Briefing(
        function=cloudpickle.dumps(function),
        nodes=nodes,
        batched=getattr(function, "batched", False),
        log_level=logs.flower_log_level(),
        folder=Path.cwd(),
        path=list(sys.path),
        environment={**environment(), **ONE_THREAD},
    )
