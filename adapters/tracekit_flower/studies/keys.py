"""A key for each run, which differs whenever anything that shapes the run does."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tracekit_flower.config import parse_overrides, read_node_configs
from tracekit_flower.project import files_of, read_project
from tracekit_flower.replays.preparation import Prepared
from tracekit_flower.replays.settings import Settings
from tracekit_flower.studies.folder import MARK
from tracekit_torch import default_device

_PACKAGES = ("fl-tracekit", "flwr", "numpy", "torch")
_LOGS = (".log", ".out")
_READ_UP_TO = 1 << 20


def digest(*parts: Any) -> str:
    return hashlib.blake2b(json.dumps(parts, sort_keys=True, default=str).encode(), digest_size=8).hexdigest()


def workload_key(settings: Settings, prepared: Prepared) -> str:
    """Of all but the plan and the model's seed. The built-in workload names a user's data set by its content."""
    kept = [scalar.name for scalar in prepared.plan.kept]
    return digest(
        prepared.workload.describe() | {"model_seed": None},
        [*_app(settings, prepared.plan.ids), kept] if settings.app else settings.device or default_device(),
        prepared.app.data_digests() if prepared.app else None,
        "flower" if settings.ray_address else settings.engine,
        [version(package) for package in _PACKAGES],
    )


def _app(settings: Settings, ids: Sequence[str]) -> list[Any]:
    """The app's settings and files, and those of any data that its configuration points to."""
    project, nodes = read_project(settings.app or ""), read_node_configs(settings.node_config, ids)
    configs = [project.config | parse_overrides(settings.run_config)]
    configs += [nodes.of(client, index) for index, client in enumerate(ids)]
    texts = {value for config in configs for value in config.values() if isinstance(value, str)}
    bases = (project.folder, Path.cwd())
    # os.path, unlike pathlib, takes any text, and most of these are not paths at all.
    named = {base / os.path.expanduser(text) for text in texts for base in bases}  # noqa: PTH111
    places = {path.resolve() for path in named if os.path.exists(path)}  # noqa: PTH110
    places = {place for place in places if not any(base.is_relative_to(place) for base in bases)}
    files = [list(_contents(place)) for place in (project.folder, *sorted(places))]
    return [configs, settings.strategy, *settings.named_keys().values(), files]


def _contents(place: Path) -> Iterator[tuple[str, object]]:
    paths = list(files_of(place)) if place.is_dir() else [place]
    studies = [path.parent for path in paths if path.name == MARK]
    for path in paths:
        name = path.relative_to(place)
        hidden = any(part.startswith(".") for part in name.parts)
        if path.is_file() and not (hidden or path.suffix in _LOGS or any(map(path.is_relative_to, studies))):
            status = path.stat()
            small = status.st_size <= _READ_UP_TO and os.access(path, os.R_OK)
            yield (
                str(name),
                hashlib.blake2b(path.read_bytes()).hexdigest() if small else [status.st_size, status.st_mtime_ns],
            )
