"""The numbers of partitions into which an app may be willing to split its data."""

import re
import traceback
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from pathlib import Path
from types import FrameType

from tracekit_flower.config import flatten, partition_ids, read_toml
from tracekit_flower.project import Project
from tracekit_flower.replays.app.configs import Configs, Partitioning

_MOST_TRIED, _LARGEST = 8, 100_000


def split_into(count: int, configs: Configs, recorded: Sequence[str]) -> Partitioning:
    """The fleet on `count` partitions. If the `recorded` clients are as many, a drawn one has that of its original."""
    if count == len(recorded) and list(recorded) != list(configs.ids):
        own = dict(zip(recorded, partition_ids(recorded), strict=True))
        return Partitioning(count, [own[name if name in own else re.sub(r"#+\d+$", "", name)] for name in configs.ids])
    return Partitioning(count, [partition % count for partition in configs.partitions])


def wanted_counts(project: Project, configs: Configs, recorded: int, error: BaseException, code: Path) -> list[int]:
    """What to try for an app that raised `error` as a fleet of one, the likeliest first. Its files are in `code`."""
    config = configs.defaults | configs.overrides
    settings = flatten(read_toml(project.folder / "pyproject.toml").get("tool", {}).get("flwr", {}))
    counts: list[object] = [len(configs.ids), recorded, *(config[key] for key in configs.fleet_keys.among(config))]
    counts += [value for key, value in settings.items() if key.endswith("num-supernodes")]
    cause = error.__cause__ or error  # The recorder's client half may have raised a copy.
    counts += map(int, re.findall(r"\b\d{1,6}\b", str(cause).partition(" [tracekit-id=")[0]))
    for frame, _ in reversed(list(traceback.walk_tb(cause.__traceback__))):
        if Path(frame.f_code.co_filename).is_relative_to(code):
            counts += _numbers_in(frame)
    usable = [count for count in counts if type(count) is int and 1 < count <= _LARGEST]
    return list(dict.fromkeys(usable))[:_MOST_TRIED]


def _numbers_in(frame: FrameType) -> Iterator[object]:
    """The values that a function's code names, and the lengths of those that have one."""
    named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
    for value in (*named, *frame.f_code.co_consts, *frame.f_locals.values()):
        with suppress(TypeError):
            yield len(value) if isinstance(value, Sized) and not isinstance(value, str) else value
