"""The values of `--run-config` and `--node-config`, written as for `flwr run`."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit.files import PathLike
from tracekit.wording import listed

Config = dict[str, bool | int | float | str]
Overrides = str | Sequence[str] | Mapping[str, Any] | None
"""A mapping, or one or more texts: pairs such as `lr=0.1 path='a b'`, or the name of a TOML file."""

# Flower's own parser skips whatever it cannot match, so a typing mistake would go unnoticed there.
_PAIR = re.compile(r"""\s*([^\s=]+)=('[^']*'|"(?:[^"\\]|\\.)*"|(?!['"])\S+)(?:\s+|$)""")


def parse_overrides(given: Overrides) -> Config:
    """A run config, in which later values replace earlier ones."""
    return {key: value for table in _tables(given) for key, value in flatten(table).items()}


@dataclass(frozen=True)
class NodeConfigs:
    """What to add to the node config of every client, and to those of single clients, by id."""

    common: Config
    own: dict[str, Config]

    def of(self, client: str, index: int) -> Config:
        """The additions for the client with this id, whose `partition-id` is `index`."""
        return {key: _filled(value, client, index) for key, value in (self.common | self.own.get(client, {})).items()}


def read_node_configs(given: Overrides, ids: Sequence[str]) -> NodeConfigs:
    """The node configs. A table within a mapping or a TOML file is for the client whose id is its name."""
    common: Config = {}
    own: dict[str, Config] = {}
    for table in _tables(given):
        for key, value in table.items():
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


def files_named(given: Overrides) -> list[PathLike]:
    """The TOML files that `given` names."""
    return [part for part in _parts(given) if _is_file_name(part)]


def flatten(table: Mapping[str, Any], prefix: str = "") -> Config:
    """`table` with its nested tables spelled as dotted keys, as Flower hands it to an app."""
    config: Config = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            config |= flatten(value, f"{prefix}{key}.")
        elif isinstance(value, bool | int | float | str | Path):
            config[f"{prefix}{key}"] = str(value) if isinstance(value, Path) else value
        else:
            raise TracekitError(f"The config value {prefix}{key} must be a number, true, false or text, not {value!r}.")
    return config


def read_toml(path: Path) -> dict[str, Any]:
    """The tables of a TOML file."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise TracekitError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise TracekitError(f"{path} is not valid TOML: {error}.") from None


def _parts(given: Overrides) -> Sequence[Any]:
    return [given] if isinstance(given, str | Path | Mapping) else given or ()


def _is_file_name(part: object) -> bool:
    return isinstance(part, Path) or (isinstance(part, str) and part.endswith(".toml") and "=" not in part)


def _tables(given: Overrides) -> Iterator[Mapping[str, Any]]:
    for part in _parts(given):
        if _is_file_name(part):
            yield read_toml(Path(part).expanduser())
        else:
            yield part if isinstance(part, Mapping) else _pairs(part.strip())


def _pairs(text: str) -> dict[str, Any]:
    pairs, position = {}, 0
    while position < len(text):
        match = _PAIR.match(text, position)
        if not match:
            raise TracekitError(
                f"Cannot read {text[position:]!r} as key=value. Write pairs such as \"lr=0.1 data-path='my data'\"."
            )
        pairs[match[1]] = _value(match[2])
        position = match.end()
    return pairs


def _value(text: str) -> Any:
    """A value that is not TOML is text, since the shell removes the quotes of `path='data'`."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return float(text) if re.fullmatch(r"-?\.\d+|-?\d+\.", text) else text.strip('"')
    return value if isinstance(value, int | float | str | list) else text
