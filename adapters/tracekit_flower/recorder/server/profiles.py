"""A client's profile over a run: which reports fill it in, and which are changes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

from tracekit.schema import Change, Client, Origin, Phase
from tracekit_flower.recorder.server import values


class Fact(NamedTuple):
    """One field's value, and how it was obtained."""

    value: Any
    origin: str | None


Facts = dict[str, Fact]
# The fields that describe one set of data. They change together, so that counts are never left with another's volume.
_DATA = {"train": ("volume", "label_counts", "distinct_labels"), "evaluate": ("eval_volume", "eval_label_counts")}
_STRENGTH = {"withheld": 0, "unverified": 1, "partial": 2}
_UNSURE = ("noised", "unverified")
_UNKNOWN = Fact(None, None)


def _positive(value: Any) -> int | None:
    return values.count(value) or None


def _name(value: Any) -> str | None:
    return values.text(value) if isinstance(value, str) and value else None


def _counts(value: Any) -> dict[str, int] | None:
    if not isinstance(value, dict):
        return None
    counts = {values.text(label): found for label, sent in value.items() if (found := values.count(sent)) is not None}
    return {label: found for label, found in counts.items() if found} if len(counts) == len(value) else None


def _custom(value: Any) -> dict[str, Any] | None:
    if not isinstance(value, dict) or len(value) > values.MAX_METRICS:
        return None
    return {values.text(key): kept for key, sent in value.items() if (kept := values.setting(sent)) is not None} or None


_READERS: dict[str, Callable[[Any], Any]] = {
    "batch_size": _positive,
    "epochs": values.count,
    "accumulation": _positive,
    "volume": values.count,
    "label_counts": _counts,
    "distinct_labels": values.count,
    "eval_volume": values.count,
    "eval_label_counts": _counts,
    "optimizer": _name,
    "learning_rate": values.amount,
    "epsilon": values.amount,
    "min_count": _positive,
    "custom": _custom,
}


def facts_in(claims: Mapping[str, Any], label_names: Mapping[str, str] | None = None) -> Facts:
    """The values of a reported profile that make sense. Counts that contradict the volume do not."""
    origins = claims["origins"] if isinstance(claims.get("origins"), dict) else {}
    facts = {}
    for name, read in _READERS.items():
        origin = origins.get(name) if origins.get(name) in get_args(Origin) else None
        value = None if origin == "withheld" or name not in claims else read(claims[name])
        if value is not None and label_names and read is _counts:
            value = _relabelled(value, label_names)
        if value is not None or origin == "withheld":
            facts[name] = Fact(value, origin)
    return _repaired(facts)


def _repaired(facts: Facts) -> Facts:
    for group in _DATA.values():
        if not _coherent(facts, group):
            facts = {name: fact for name, fact in facts.items() if name not in group[1:]}
    return facts


def _relabelled(counts: Mapping[str, int], names: Mapping[str, str]) -> dict[str, int]:
    renamed: dict[str, int] = {}
    for label, found in counts.items():
        name = names.get(label, label)
        renamed[name] = renamed.get(name, 0) + found
    return renamed


def with_weight(facts: Facts, phase: Phase, weight: float | None) -> Facts:
    """`facts` with the aggregation weight for a volume, if they say nothing about the data."""
    volume, counts = _DATA[phase][:2]
    if volume in facts or _value(facts, counts) is not None or (samples := values.count(weight)) is None:
        return facts
    guessed = {**facts, volume: Fact(samples, "unverified")}
    return guessed if _coherent(guessed, _DATA[phase]) else facts


def without_labels(facts: Facts) -> Facts:
    """`facts` with all that they say about labels withheld, except for noised counts."""
    names = [name for group in _DATA.values() for name in group[1:] if name in facts]
    return facts | {name: Fact(None, "withheld") for name in names if facts[name].origin != "noised"}


def fields_of(facts: Facts) -> dict[str, Any]:
    """`facts` as the fields of a `Profile`."""
    origins = {name: fact.origin for name, fact in facts.items() if fact.origin}
    return {name: fact.value for name, fact in facts.items() if fact.value is not None} | {"origins": origins}


def _value(facts: Facts, name: str) -> Any:
    return facts[name].value if name in facts else None


def _contradict(first: Fact, second: Fact) -> bool:
    """Whether two accounts of one number differ in a way that their origins do not explain."""
    if first.value is None or second.value is None or first.value == second.value:
        return False
    low, high = sorted((first, second), key=lambda fact: fact.value)
    return high.origin not in _UNSURE and low.origin not in (*_UNSURE, "partial", "suppressed")


def _coherent(facts: Facts, group: tuple[str, ...]) -> bool:
    """The format's rules for one set of data. The validator's own take a millisecond a client."""
    volume, counts, distinct = (facts.get(name, _UNKNOWN) for name in (*group, "")[:3])
    if _contradict(distinct, volume) and distinct.value > volume.value:
        return False
    if counts.value is None:
        return True
    if counts.origin == "suppressed" and any(n < (_value(facts, "min_count") or 0) for n in counts.value.values()):
        return False
    total, held = Fact(_size(counts), counts.origin), Fact(len(counts.value), counts.origin)
    return not _contradict(total, volume) and not _contradict(held, distinct)


def _size(fact: Fact) -> Any:
    return sum(fact.value.values()) if isinstance(fact.value, dict) else fact.value


def _sort(current: Facts, reported: Facts) -> tuple[Facts, Facts]:
    """The reported facts that improve on what is known, and those that contradict it."""
    better: Facts = {}
    changed: Facts = {}
    for name, new in reported.items():
        old = current.get(name)
        if old is None:
            better[name] = new
        elif name == "custom":
            if old.value and new.value and (merged := old.value | new.value) != old.value:
                (better if old.value.items() <= merged.items() else changed)[name] = Fact(merged, new.origin)
        elif gain := _STRENGTH.get(new.origin or "", 3) - _STRENGTH.get(old.origin or "", 3):
            if gain > 0:
                better[name] = new
        elif new.origin == "partial":
            # Each round sees another part of the same data. The largest part seen stands for all of them.
            if _size(new) > _size(old):
                better[name] = new
        elif new.value != old.value:
            changed[name] = new
    return better, changed


class Timeline:
    """A client's profiles, each with the round in which it began to hold."""

    def __init__(self) -> None:
        self.stages: list[tuple[int, Facts]] = []
        self.unsaved: int | None = 0
        """The first stage that was edited since the client was last stored."""

    def observe(self, number: int, reported: Facts) -> None:
        """Take in what was reported in round `number`. What was not reported is as it was."""
        if not reported:
            return
        if not self.stages:
            self._set(0, number, reported)
            return
        since, current = self.stages[-1]
        better, changed = _sort(current, reported)
        outdated: list[str] = []
        for group in _DATA.values():
            if any(name in changed for name in group) or not _coherent(current | better | changed, group):
                outdated += group
        self._fill_in({name: fact for name, fact in better.items() if name not in outdated})
        if changed or outdated:
            kept = {name: fact for name, fact in self.stages[-1][1].items() if name not in outdated}
            facts = kept | changed | {name: reported[name] for name in outdated if name in reported}
            self._set(len(self.stages) - (number <= since), max(number, since), _repaired(facts))

    def withhold_labels(self) -> None:
        for position, (since, facts) in enumerate(self.stages):
            self._set(position, since, without_labels(facts))

    def _fill_in(self, better: Facts) -> None:
        """Put `better` into the latest profile, and into the earlier ones that knew no more than it did."""
        before = self.stages[-1][1]
        for position in reversed(range(len(self.stages))):
            since, facts = self.stages[position]
            for group in _DATA.values():
                if any(facts.get(name) != before.get(name) for name in group):
                    better = {name: fact for name, fact in better.items() if name not in group}
            better = {name: fact for name, fact in better.items() if facts.get(name) == before.get(name)}
            if not better:
                return
            self._set(position, since, _repaired(facts | better))

    def _set(self, position: int, since: int, facts: Facts) -> None:
        self.stages[position : position + 1] = [(since, facts)]
        self.unsaved = position if self.unsaved is None else min(self.unsaved, position)

    def change(self, position: int) -> Change:
        since, facts = self.stages[position]
        return Change(round=since, **fields_of(facts))

    def client(self, name: str) -> Client:
        changes = [self.change(position) for position in range(1, len(self.stages))]
        return Client(id=name, changes=changes, **fields_of(self.stages[0][1] if self.stages else {}))
