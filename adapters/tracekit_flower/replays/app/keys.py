"""Which keys of a config hold a setting, such as the epochs, going by their names, their tables and their rivals."""

import re
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from tracekit.planning.factors import Scalar
from tracekit.wording import squeezed

_ANY_SETTING = (
    "app|run|task|exp|experiment|general|common|main|defaults?|config|cfg|settings?|options?|args|setup"
    "|hyper|hyperparams|hyperparameters|hparams|algo|algorithm|method|strategy|train|training|trainer|fit"
    "|fl|flwr|flower|fed[a-z]*|sim|simulation"
)
_CLIENTS = "clients?|local|train|training|trainer|fit"
_TRAINING = "model|net|network|optim|optimizer|sgd|data|dataset|dataloader|loader|params|parameters"
_NOT_CLIENTS = r"server|central|global|pretrain|eval|test|\bval"
_NOTHING = "(?!)"


class _Fit(IntEnum):
    """How surely a key holds a setting."""

    NONE = 0
    DOUBTFUL = 1  # generator.epochs, num-nodes
    LIKELY = 2  # mnist.local-epochs
    PLAIN = 3  # epochs
    CLEAR = 4  # local-epochs, client.epochs
    CHOSEN = 5


@dataclass(frozen=True)
class Keys:
    """The keys of one setting: the one that the user `named`, or else those that fit it best.

    Names are matched in lower case without `-` and `_`, and tables word by word.
    """

    standard: str
    """The name in Flower's own apps."""
    clear: str = _NOTHING
    """Names that say whose setting it is."""
    plain: str = _NOTHING
    """Names that do not, and so depend on their table."""
    vague: str = _NOTHING
    """Names that other things have just as often."""
    home: str = _NOTHING
    """Tables that say whose setting it is."""
    neutral: str = _NOTHING
    """Tables that are no sign against it, beside those for any setting."""
    foreign: str = _NOTHING
    """Tables whose keys are someone else's, whatever their names."""
    noun: str = _NOTHING
    """What the name of any such quantity has in it, whoever's it is."""
    named: str | None = None
    chosen: Mapping[str, Any] = field(default_factory=dict)
    """The keys of the app's run config that hold the setting, with the app's values."""
    others: Mapping[str, Any] = field(default_factory=dict)
    """Those that hold such a quantity for something else."""

    def among(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that hold the setting. In a mapping the values count too, and equal rivals must agree."""
        if self.named:
            return [key for key in keys if key == self.named]
        fits = {key: self._fit(key) for key in self.candidates(keys)}
        best = max([_Fit.LIKELY, *fits.values()])
        found = [key for key in fits if fits[key] == best]
        if not isinstance(keys, Mapping) or best == _Fit.CHOSEN:
            return found
        values = {_number(keys[key]) for key in found}
        if len(values) > 1:
            values = {_number(keys[key]) for key in found if squeezed(key) == squeezed(self.standard)}
        return [key for key in found if _number(keys[key]) in values]

    def candidates(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that may hold the setting."""
        found = [key for key in keys if self._fit(key)]
        return [key for key in found if self._may_hold(key, keys[key])] if isinstance(keys, Mapping) else found

    def is_plain(self, key: str) -> bool:
        """Whether neither the name of `key` nor its table says whose setting it is."""
        return self._fit(key) == _Fit.PLAIN

    def settled(self, config: Mapping[str, Any], proven: Collection[str] = (), wrong: Collection[str] = ()) -> "Keys":
        """These keys for an app with the run config `config`, which tells what its other configs mean too.

        `proven` keys had the setting's value in a recorded run, and `wrong` ones are known to mean something else.
        """
        left = {key: config[key] for key in self.candidates(config) if key not in wrong}
        likely = {key: value for key, value in left.items() if self._fit(key) >= _Fit.LIKELY}
        if likely:
            found = self.among({key: likely[key] for key in likely if key in proven} or likely)
        else:
            found = [key for key in left if key in proven]
            found = found if len(found) == 1 else []
        alike = list(likely)
        if found:
            alike = [key for key in config if key in left or re.search(self.noun, squeezed(key))]
        others = {key: config[key] for key in (*alike, *wrong) if key not in found}
        return replace(self, chosen={key: config[key] for key in found}, others=others)

    def value(self, config: Mapping[str, Any]) -> int | None:
        """The setting's value in `config`, if it is there as a whole number."""
        return next((int(config[key]) for key in self.among(config) if str(config[key]).isdecimal()), None)

    def set(self, config: MutableMapping[str, Any], value: float, table: str = "", *, times: bool = False) -> None:
        """Change the setting wherever `config`, which is part of `table`, has it: to `value`, or that many `times`."""
        keys = {f"{table}.{key}" if table and not self.named else key: key for key in config}
        for found in self.among({full: config[key] for full, key in keys.items()}):
            key = keys[found]
            new = float(config[key]) * value if times else value
            config[key] = str(new) if isinstance(config[key], str) else new  # Legacy apps send numbers as text.

    def _may_hold(self, key: str, value: Any) -> bool:
        """Whether `value` can be the setting's. One that a server passes on is known by its key, or its number."""
        number = _number(value)
        if number is None or (key in self.others and _number(self.others[key]) == number):
            return False
        if not self.chosen or self._fit(key) >= _Fit.CLEAR:
            return True
        return number in map(_number, self.chosen.values()) or number not in map(_number, self.others.values())

    def _fit(self, key: str) -> _Fit:
        if key in self.chosen:
            return _Fit.CHOSEN
        tables, _, name = key.lower().rpartition(".")
        if re.search(self.foreign, tables):
            return _Fit.NONE
        name, words = squeezed(name), re.findall("[a-z]+", tables)
        known = all(re.fullmatch(f"{self.home}|{self.neutral}|{_ANY_SETTING}", word) for word in words)
        at_home = any(re.fullmatch(self.home, word) for word in words)
        if re.fullmatch(self.clear, name):
            return _Fit.CLEAR if known else _Fit.LIKELY
        if re.fullmatch(self.plain, name):
            if not known:
                return _Fit.DOUBTFUL
            return _Fit.CLEAR if at_home else _Fit.PLAIN
        if known and re.fullmatch(self.vague, name):
            return _Fit.PLAIN if at_home else _Fit.DOUBTFUL
        return _Fit.NONE


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return None


def keys_of(scalar: Scalar) -> Keys:
    """The keys under which an app may have a scalar factor."""
    return Keys(**scalar.keys._asdict(), home=_CLIENTS, neutral=_TRAINING, foreign=_NOT_CLIENTS)


ROUNDS = Keys(
    "num-server-rounds",
    clear=r"(num|n|total|max)?(server|fl|global|comm|communication)rounds",
    plain=r"(num|n|total|max)?rounds",
    home="server|global|strategy|fl|federation|federated",
)
PARTITIONS = Keys(
    "num-partitions",
    plain=r"(num|n|total)(partitions|clients|supernodes)",
    vague=r"(num|n|total)nodes",
    home="fl|federation|federated|fleet",
    neutral="server|clients?|data|dataset|partition|partitions|partitioner|partitioning|split",
)
PROXIMAL_MU = Keys(
    "proximal-mu",
    clear=r"(proximal|fedprox)mu",
    plain="proxmu",
    vague="mu",
    home="fedprox",
    neutral=f"server|{_CLIENTS}|{_TRAINING}",
)
OPTIMIZER = Keys(
    "optimizer",
    clear=r"(local|client|train|training)(opt|optim|optimi[sz]er)(name|type|class)?",
    plain=r"(opt|optim|optimi[sz]er)(name|type|class)?",
    vague="name|type|class|kind",
    home="optim|optimi[sz]er",
    neutral=f"{_CLIENTS}|{_TRAINING}",
    foreign=_NOT_CLIENTS,
)
ACCUMULATION = Keys(
    "accumulation-steps",
    clear=r"(local|client)?(num|n)?((grad|gradient)?accum(ulate|ulation)?|gradacc)(grad)?(steps?|batches|iters?)?",
    neutral=f"{_CLIENTS}|{_TRAINING}",
    foreign=_NOT_CLIENTS,
)
WEIGHT = Keys("num-examples", clear="numexamples", foreign=_NOT_CLIENTS)
