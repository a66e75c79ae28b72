"""The names under which apps usually keep their batch size, epochs and rounds."""

import re
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

# A key in a table such as [server] or [eval] is about something else than the clients' training.
_ELSEWHERE = re.compile(r"server|central|global|pretrain|eval|test|\bval")


@dataclass(frozen=True)
class Keys:
    """The keys of one setting: the one that the user `named`, or else those that match the `usual` pattern."""

    usual: str
    named: str | None = None
    for_clients: bool = True

    def among(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if (key == self.named if self.named else self._is_usual(key))]

    def value(self, config: Mapping[str, Any]) -> int | None:
        """The setting's value in `config`, if it is there as a whole number."""
        return next((int(config[key]) for key in self.among(config) if str(config[key]).isdecimal()), None)

    def set(self, config: MutableMapping[str, Any], value: float) -> None:
        """Change the setting wherever `config` has it. Legacy apps often send numbers as text."""
        for key in self.among(config):
            config[key] = str(value) if isinstance(config[key], str) else value

    def _is_usual(self, key: str) -> bool:
        tables, _, name = key.lower().rpartition(".")
        elsewhere = self.for_clients and _ELSEWHERE.search(tables)
        return not elsewhere and re.fullmatch(self.usual, re.sub(r"[-_ ]", "", name)) is not None


BATCH_SIZE = Keys(r"(local|client|perdevice)?(train|training|fit)?(mini)?batchsize|(local|train)?bs")
EPOCHS = Keys(r"(num|n|max)?(local|client)?(num)?(train|training|fit)?epochs?(perround)?|localep")
ROUNDS = Keys(r"(num|n|total|max)?(server|fl|global|comm|communication)?rounds", for_clients=False)
PARTITIONS = Keys(r"(num|n|total)(partitions|clients|nodes|supernodes)", for_clients=False)
PROXIMAL_MU = Keys(r"(proximal|prox|fedprox)mu", for_clients=False)
WEIGHT = Keys(r"numexamples")
