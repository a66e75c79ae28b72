"""Experiment trackers, kept offline, so that a replay does not appear among the user's real runs."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch


def offline_environment(folder: Path) -> dict[str, str]:
    """Variables that make the trackers write into `folder` and send nothing."""
    return {
        "WANDB_MODE": "offline",
        "WANDB_DIR": str(folder),
        "MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri(),
        "MLFLOW_REGISTRY_URI": (folder / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "COMET_START_ONLINE": "0",
        "COMET_MODE": "offline",
        "COMET_OFFLINE_DIRECTORY": str(folder / "comet"),
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "offline",
    }


@contextmanager
def offline() -> Iterator[None]:
    """A destination that an app names in its code wins over the environment, so it is overruled too."""
    with ExitStack() as stack:

        def replace(module: str, name: str, change: Any) -> None:
            if original := getattr(sys.modules.get(module), name, None):
                stack.enter_context(patch.object(sys.modules[module], name, change(original)))

        def offline_mode(start: Any) -> Any:
            def start_offline(*args: Any, **kwargs: Any) -> Any:
                keeps = kwargs.get("mode") in ("disabled", "debug")
                return start(*args, **(kwargs if keeps else {**kwargs, "mode": "offline"}))

            return start_offline

        replace("wandb", "init", offline_mode)
        replace("neptune", "init_run", offline_mode)
        replace("wandb", "login", lambda _: lambda *args, **kwargs: True)
        for name in ("set_tracking_uri", "set_registry_uri"):
            replace("mlflow", name, lambda _: lambda uri: None)
        yield
