"""A client's recorded optimizer and gradient accumulation, given to an app through the keys that it has for them."""

from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracekit.planning.assignments import Assignment
from tracekit.planning.optimization import FIELDS
from tracekit.wording import squeezed
from tracekit_flower.config import Config
from tracekit_flower.replays.app.keys import ACCUMULATION, OPTIMIZER
from tracekit_flower.replays.app.source import SourceCode
from tracekit_flower.replays.differences import Handling, same_value

_CLASSES = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD LBFGS Muon NAdam RAdam RMSprop Rprop SGD SparseAdam"
_STANDARD = {squeezed(name): name for name in _CLASSES.split()}


@dataclass(frozen=True)
class OptimizationKeys:
    """How an app takes the two settings. The default changes no optimizer."""

    user_keys: Mapping[str, str] = field(default_factory=dict)
    """By field, the key with which the user has set it for all clients. The replay leaves such a setting alone."""
    node_defaults: Config = field(default_factory=dict)
    """The keys for either that the app looks for in its node config, with its defaults."""
    spellings: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """For a value of the app's config, squeezed, and a recorded optimizer: what the source calls the latter, or ""."""

    def keys_in(self, config: Mapping[str, Any], name: str) -> list[str]:
        """The keys of the run config `config` that hold the field `name`."""
        if name == "accumulation":
            return ACCUMULATION.among(config)
        return OPTIMIZER.among([key for key, value in config.items() if _optimizer_in(value)])

    def set(self, config: MutableMapping[str, Any], assignment: Assignment, table: str = "") -> None:
        """Give `config`, which is part of `table`, the assignment's values."""
        wanted = {name: value for name, value in assignment.values.items() if name not in self.user_keys}
        keys = {f"{table}.{key}" if table else key: key for key in config}
        named = {full: config[key] for full, key in keys.items()}
        if "accumulation" in wanted and not _shows_as(ACCUMULATION.value(named), assignment):
            ACCUMULATION.set(config, wanted["accumulation"], table)
        for full in self.keys_in(named, "optimizer") if "optimizer" in wanted else ():
            config[keys[full]] = self.spelled(wanted["optimizer"], named[full])

    def add_to_node(self, node_config: MutableMapping[str, Any], assignment: Assignment) -> None:
        """Add the assignment's values under the keys that the app looks for. Those that are there are the user's."""
        values = dict(self.node_defaults)
        self.set(values, assignment)
        for key, value in values.items():
            if value != self.node_defaults[key]:
                node_config.setdefault(key, value)

    def spelled(self, recorded: str, own: str) -> str:
        """What to put in place of the app's value `own`, in its style. That is `own` if the app has no such word."""
        module, dot, name = own.rpartition(".")
        spelling = self.spellings.get((squeezed(name), recorded))
        if spelling is None:
            return own
        if not spelling:
            spelling = _STANDARD.get(squeezed(recorded), recorded)
            if name.islower():
                spelling = spelling.lower()
            elif name.isupper() and name != _STANDARD[squeezed(name)]:
                spelling = spelling.upper()
            elif name.istitle() and name != _STANDARD[squeezed(name)]:
                spelling = spelling.title()
        return module + dot + spelling


def _optimizer_in(value: Any) -> str | None:
    """The standard optimizer that a config's value names. Any other text may mean more than a class."""
    return _STANDARD.get(squeezed(value.rpartition(".")[2])) if isinstance(value, str) else None


def _shows_as(own: int | None, assignment: Assignment) -> bool:
    """Whether the app's `own` accumulation was recorded as less only because the client has so few batches."""
    recorded = assignment.accumulation
    return own is not None and own > recorded >= assignment.samples("train") // assignment.batch_size


def find_keys(
    config: Config, overrides: Config, source: SourceCode, recorded: Sequence[str], made: Collection[str]
) -> OptimizationKeys:
    """The keys of an app with this config, for the `recorded` optimizers. It `made` these in a rehearsal."""
    plain = OptimizationKeys()
    defaults = source.node_defaults
    node_defaults = {key: defaults[key] for name in FIELDS for key in plain.keys_in(defaults, name)}
    texts = [key for key, value in config.items() if isinstance(value, str)]
    found = {"optimizer": OPTIMIZER.among(texts), "accumulation": plain.keys_in(config, "accumulation")}
    user_keys = {name: key for name, keys in found.items() for key in keys if key in overrides}
    own = [_optimizer_in(config[key]) for key in plain.keys_in(config, "optimizer")]
    own += map(_optimizer_in, node_defaults.values())
    spellings = {}
    for name in recorded:
        literals = sorted(text for text in source.strings if same_value(text, name))
        for value, standard in _STANDARD.items():
            # With "sgd", an app may well make a variant of its own.
            is_variant = standard in own and standard not in made and name in made
            if not (same_value(value, name) or is_variant) and (literals or _can_make(source, name, value)):
                spellings[value, name] = _in_the_style(literals, source, value)
    return OptimizationKeys(user_keys, node_defaults, spellings)


def _can_make(source: SourceCode, name: str, own: str) -> bool:
    """Whether an app can make an optimizer that it has no string for: in an `else`, or by looking its class up."""
    looks_up = not any(same_value(text, own) for text in source.strings) or "getattr" in source.words
    return squeezed(name) in _STANDARD and (squeezed(name) in source.words or looks_up)


def _in_the_style(literals: Sequence[str], source: SourceCode, own: str) -> str:
    """The source's string for an optimizer, if it has one way to spell that and the app's `own` alike."""
    rivals = [text for text in source.strings if same_value(text, own)]
    return literals[0] if len(literals) == 1 and len(rivals) == 1 else ""


def optimizer_handling(
    keys: OptimizationKeys,
    config: Config,
    source: SourceCode,
    recorded: Iterable[str],
    made: Sequence[str],
    is_own: bool,
) -> Handling:
    """What the app will do about the `recorded` optimizers. If the trace `is_own`, its code may choose by site."""
    config = keys.node_defaults | config
    own = [str(config[key]) for key in keys.keys_in(config, "optimizer")]
    used = made[-1] if made else next(map(_optimizer_in, own), None)
    others = [name for name in recorded if used and not any(same_value(name, each) for each in (used, *made))]
    if key := keys.user_keys.get("optimizer"):
        return Handling(_overruled(key), dict.fromkeys(others, used))
    if own:
        others = [name for name in others if keys.spelled(name, own[0]) == own[0]]
    if is_own:
        others = [name for name in others if squeezed(name) not in source.words]
    advice = 'An app follows it if it makes the optimizer that a key of its config names, as in `optimizer = "sgd"`.'
    return Handling(advice, dict.fromkeys(others, used))


def accumulation_handling(
    keys: OptimizationKeys, config: Config, source: SourceCode, recorded: Sequence[int], is_own: bool
) -> Handling:
    """What the app will do about the `recorded` accumulations. If the trace `is_own`, they may be in its code."""
    if key := keys.user_keys.get("accumulation"):
        return Handling(_overruled(key), dict.fromkeys(recorded, ACCUMULATION.value(config)))
    advice = "An app follows it if it reads a key of its config such as accumulation-steps."
    if is_own or max(recorded, default=1) == 1 or any("accum" in word for word in source.words):
        return Handling(advice)
    return Handling(advice, dict.fromkeys(recorded, 1))


def _overruled(key: str) -> str:
    return f"To replay what was recorded, leave {key} out of --run-config and --node-config."
