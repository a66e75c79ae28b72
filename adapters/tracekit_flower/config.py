"""The values of `--run-config` and `--node-config`, written as for `flwr run`."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit.wording import listed

Config = dict[str, bool | int | float | str]
Overrides = str | Sequence[str] | Mapping[str, Any] | None

# Flower's own parser skips whatever it cannot match, so a typing mistake would go unnoticed there.
_PAIR = re.compile(r"""\s*([^\s=]+)=('[^']*'|"(?:[^"\\]|\\.)*"|(?!['"])\S+)(?:\s+|$)""")


def parse_overrides(given: Overrides) -> Config:
    """A flat config from a mapping, from text such as `lr=0.1 path='a b'`, or from the name of a TOML file.

    A value that is not TOML is text, since the shell removes the quotes of `path='data'`.
    """
    if given is None or isinstance(given, Mapping):
        return flatten(given or {})
    config: Config = {}
    for text in [given] if isinstance(given, str) else given:
        is_file = text.endswith(".toml") and "=" not in text
        config |= flatten(read_toml(Path(text).expanduser()) if is_file else _pairs(text.strip()))
    return config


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
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return float(text) if re.fullmatch(r"-?\.\d+|-?\d+\.", text) else text.strip('"')
    return value if isinstance(value, int | float | str | list) else text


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
