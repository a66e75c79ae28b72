"""Engines: the ways of delivering a server's messages to clients. They know nothing of traces or plans."""

from typing import TYPE_CHECKING

from tracekit.lazy import exports

if TYPE_CHECKING:
    from tracekit_flower.engines.choice import run as run
    from tracekit_flower.engines.nursery import warm_up as warm_up
    from tracekit_flower.engines.processes import usable_cores as usable_cores

_MODULES = {"run": "choice", "usable_cores": "processes", "warm_up": "nursery"}
__getattr__ = exports(__name__, _MODULES)
