"""Reported profiles, checked against the schema, and what they add up to over a run: a client and its changes."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from tracekit.format.consistency import DATA_FIELDS, VOLUME_OF, consistent
from tracekit.schema import Change, Client, Origin, Phase, Profile
from tracekit_flower.recorder.server import values
from tracekit_flower.recorder.server.clients import without_labels


class Fact(NamedTuple):
    """One field's value, and how it was obtained."""

    value: Any
    origin: str | None


Facts = dict[str, Fact]
_ORIGINS = get_args(Origin)
_STRENGTH = {"withheld": 0, "unverified": 1, "partial": 2}


def read_profile(reported: Mapping[str, Any]) -> Profile:
    """The values of a reported profile that make sense."""
    return Profile.model_validate(_fields(facts_in(reported)))


def facts_in(reported: Mapping[str, Any], label_names: Mapping[str, str] | None = None) -> Facts:
    """The reported values that make sense, with their origins. Counts that contradict the volume do not."""
    origins = reported["origins"] if isinstance(reported.get("origins"), dict) else {}
    facts = {}
    for name, (clean, adapter) in _readers().items():
        origin = origins.get(name) if origins.get(name) in _ORIGINS else None
        value = None if origin == "withheld" or name not in reported else clean(reported[name])
        if value is not None:
            if label_names and name in VOLUME_OF:
                value = _relabelled(value, label_names)
            with suppress(ValidationError):
                facts[name] = Fact(adapter.validate_python(value), origin)
        elif origin == "withheld":
            facts[name] = Fact(None, origin)
    return _repaired(facts)


@cache
def _readers() -> dict[str, tuple[Callable[[Any], Any], TypeAdapter[Any]]]:
    """For each value of a `Profile`: what cuts it down to what a trace can hold, and the schema's own check."""
    by_name: dict[str, Any] = {"custom": _custom, **dict.fromkeys(VOLUME_OF, _counts)}
    by_type: dict[Any, Any] = {int: _whole, float: values.number, str: values.name}
    readers = {}
    for name, field in Profile.model_fields.items():
        kind = field.annotation
        while get_origin(kind) in (Annotated, Union, UnionType):
            kind = get_args(kind)[0]
        readers[name] = (
            by_name.get(name) or by_type.get(kind, lambda value: value),
            TypeAdapter(field.rebuild_annotation()),
        )
    del readers["origins"]
    return readers


def _whole(value: Any) -> int | None:
    found = values.number(value)
    return int(found) if found is not None and found.is_integer() and abs(found) <= values.MAX_COUNT else None


def _counts(value: Any) -> dict[str, int] | None:
    if not isinstance(value, dict):
        return None
    counts = {values.text(label): values.count(sent) for label, sent in value.items()}
    if len(counts) < len(value) or None in counts.values():
        return None
    return {label: found for label, found in counts.items() if found}


def _custom(value: Any) -> dict[str, Any] | None:
    if not isinstance(value, dict) or len(value) > values.MAX_METRICS:
        return None
    settings = ((values.text(key), values.setting(sent)) for key, sent in value.items())
    return {key: setting for key, setting in settings if setting is not None} or None


def _relabelled(counts: Mapping[str, int], names: Mapping[str, str]) -> dict[str, int]:
    renamed: dict[str, int] = {}
    for label, found in counts.items():
        name = names.get(label, label)
        renamed[name] = renamed.get(name, 0) + found
    return renamed


def with_weight(facts: Facts, phase: Phase, weight: float | None) -> Facts:
    """`facts` with the aggregation weight for a volume, if they say nothing about the data."""
    volume, counts = DATA_FIELDS[phase][:2]
    samples = values.count(weight)
    if samples is None or volume in facts or counts in _fields(facts):
        return facts
    guessed = {**facts, volume: Fact(samples, "unverified")}
    return guessed if consistent(_fields(guessed), counts) else facts


def _repaired(facts: Facts) -> Facts:
    """`facts` without what they say about the labels of any data that they contradict themselves on."""
    fields = _fields(facts)
    wrong = [name for group in DATA_FIELDS.values() if not consistent(fields, group[1]) for name in group[1:]]
    return {name: fact for name, fact in facts.items() if name not in wrong}


def _fields(facts: Facts) -> dict[str, Any]:
    """`facts` as the fields of a `Profile`."""
    origins = {name: fact.origin for name, fact in facts.items() if fact.origin}
    return {name: fact.value for name, fact in facts.items() if fact.value is not None} | {"origins": origins}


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
            merged = old.value | new.value if old.value and new.value else old.value
            if merged != old.value:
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
        merged = _fields(current | better | changed)
        # The fields of one set of data change together, so that counts are never left with another's volume.
        for group in DATA_FIELDS.values():
            if any(name in changed for name in group) or not consistent(merged, group[1]):
                outdated += group
        self._fill_in({name: fact for name, fact in better.items() if name not in outdated})
        if changed or outdated:
            kept = {name: fact for name, fact in self.stages[-1][1].items() if name not in outdated}
            facts = kept | changed | {name: reported[name] for name in outdated if name in reported}
            self._set(len(self.stages) - (number <= since), max(number, since), _repaired(facts))

    def withhold_labels(self) -> None:
        for position, (since, facts) in enumerate(self.stages):
            self._set(position, since, facts_in(without_labels(_fields(facts))))

    def _fill_in(self, better: Facts) -> None:
        """Put `better` into the latest profile, and into the earlier ones that knew no more than it did."""
        before = self.stages[-1][1]
        for position in reversed(range(len(self.stages))):
            since, facts = self.stages[position]
            for group in DATA_FIELDS.values():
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
        return Change(round=since, **_fields(facts))

    def client(self, name: str) -> Client:
        changes = [self.change(position) for position in range(1, len(self.stages))]
        return Client(id=name, changes=changes, **_fields(self.stages[0][1] if self.stages else {}))
