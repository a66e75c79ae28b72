"""What `--node-config` adds to the nodes' configs: the same for all, with placeholders, or a table for each client."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit.wording import listed
from tracekit_flower.overrides import Config, Overrides, flatten, parse_overrides, read_toml


@dataclass(frozen=True)
class NodeConfigs:
    common: Config
    own: dict[str, Config]

    def of(self, client: str, index: int) -> Config:
        """The additions for the client with this id, whose `partition-id` is `index`."""
        return {key: _filled(value, client, index) for key, value in (self.common | self.own.get(client, {})).items()}


def read_node_configs(given: Overrides, ids: Sequence[str]) -> NodeConfigs:
    """In a mapping or a TOML file, each table holds the values of the client whose id is its name."""
    common: Config = {}
    own: dict[str, Config] = {}
    parts: Sequence[Any] = [given] if isinstance(given, str | Path | Mapping) else given or ()
    for part in parts:
        if isinstance(part, Path) or (isinstance(part, str) and part.endswith(".toml") and "=" not in part):
            part = read_toml(Path(part).expanduser())
        for key, value in (part if isinstance(part, Mapping) else parse_overrides(part)).items():
            if isinstance(value, Mapping):
                own[str(key)] = own.get(str(key), {}) | flatten(value)
            else:
                common |= flatten({key: value})
    if unknown := sorted(own.keys() - set(ids)):
        raise TracekitError(
            f"The node config has tables for {listed(unknown, 5)}, but the fleet has no such client. "
            f"Each table is named after a client's id: {listed(ids, 5)}."
        )
    return NodeConfigs(common, own)


def _filled(value: Any, client: str, index: int) -> Any:
    if value == "{partition-id}":
        return index
    if isinstance(value, str):
        return value.replace("{partition-id}", str(index)).replace("{id}", client)
    return value


def partition_ids(ids: Sequence[str]) -> list[int]:
    """Each client's `partition-id`: its id if the ids are the numbers from 0, or else its place in the fleet."""
    numbers = range(len(ids))
    return [int(client) for client in ids] if set(ids) == set(map(str, numbers)) else list(numbers)
