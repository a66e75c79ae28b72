"""Hooking each framework that the app has imported, or imports in mid-call."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tracekit.patches import Shared, after_import
from tracekit_flower.recorder.client.frameworks import keras, scikit, xgboost
from tracekit_flower.recorder.client.frameworks.uses import Use, holding, listeners
from tracekit_flower.recorder.client.log import guarded, report_fault


@contextmanager
def listening(uses: list[Use]) -> Iterator[None]:
    """Add to `uses` each use of a framework on this thread."""
    with _HOOKS.held(), holding(listeners, (*listeners.get(), uses)):
        yield


@contextmanager
def _hooked() -> Iterator[None]:
    wanted = True
    with ExitStack() as stack:

        def install(framework: Any) -> None:
            with guarded(f"hook into {framework.MODULE}"):
                if wanted:  # Another thread's import may outlast the call.
                    stack.enter_context(framework.hooked(sys.modules[framework.MODULE]))

        for framework in (scikit, keras, xgboost):
            if sys.modules.get(framework.MODULE) is None:
                on_fault = partial(report_fault, f"wait for {framework.MODULE}")
                stack.enter_context(after_import(framework.MODULE, partial(install, framework), on_fault))
            else:
                install(framework)
        try:
            yield
        finally:
            wanted = False


_HOOKS = Shared(_hooked)
