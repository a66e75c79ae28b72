"""How much a client tells: the app's options, which the node's own config can only lower."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tracekit.labels import MAX_LABELS, class_name, whole

LEVELS = ("none", "distinct", "noised", "exact")
ID_KEY = "tracekit-id"


@dataclass(frozen=True)
class Options:
    """The keywords of `record_client`. None means that nothing was asked for. Wrong ones raise ValueError."""

    labels: str | None = None
    min_count: int | None = None
    epsilon: float | None = None
    label_list: Sequence[Any] | None = None
    label_key: str | int | None = None
    update_norms: bool | None = None
    client_id: str | int | None = None
    announce: bool = True

    def __post_init__(self) -> None:
        vars(self).update(_checked(vars(self)))
        if self.epsilon is not None and self.labels != "noised":
            raise ValueError(f"epsilon applies to noised labels, but labels is {self.labels!r}. Leave one of them out.")
        if self.labels == "noised" and (self.epsilon is None or self.label_list is None):
            raise ValueError(
                "Noised labels need an epsilon and a label list that names every possible label, such as '0,1,2'."
            )


@dataclass(frozen=True)
class Policy:
    """What this client sends."""

    labels: str
    update_norms: bool
    min_count: int | None = None
    epsilon: float | None = None
    label_list: Sequence[str] | None = None
    label_key: str | None = None
    problem: str | None = None
    """Why the node's config closed everything."""


def _level(value: Any) -> str:
    if (level := str(value).strip().lower()) not in LEVELS:
        raise ValueError(f"must be one of {', '.join(reversed(LEVELS))}")
    return level


def _epsilon(value: Any) -> float:
    if isinstance(value, bool) or not 1e-6 <= float(value) < math.inf:
        raise ValueError("must be a finite number, 0.000001 or more")
    return float(value)


def _label_list(value: Any) -> tuple[str, ...]:
    labels = [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value
    names = tuple(dict.fromkeys(map(class_name, labels)))
    if not 2 <= len(names) <= MAX_LABELS:
        raise ValueError(f"must name 2 to {MAX_LABELS:,} labels, such as '0,1,2'")
    return names


def _switch(value: Any) -> bool:
    if (text := str(value).strip().lower()) not in ("true", "false"):
        raise ValueError("must be true or false")
    return text == "true"


_READERS: dict[str, Any] = {
    "labels": _level,
    "min_count": lambda value: whole(float(value) if isinstance(value, str) else value, 1),
    "epsilon": _epsilon,
    "label_list": _label_list,
    "label_key": str,
    "update_norms": _switch,
}


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, read in _READERS.items():
        if given.get(name) is not None:
            try:
                values[name] = read(given[name])
            except (ValueError, TypeError) as error:
                raise ValueError(f"{name} cannot be {given[name]!r:.80}: {error}.") from None
    if "epsilon" in values:
        values.setdefault("labels", "noised")
    return values


def _node_values(node_config: Mapping[str, Any]) -> dict[str, Any]:
    given = {}
    for key, value in node_config.items():
        if key.lower().startswith("tracekit") and key != ID_KEY:
            if (name := key[len("tracekit-") :].lower().replace("-", "_")) not in _READERS:
                raise ValueError(f"{key} is not a known key.")
            given[name] = value
    return _checked(given)


def _strictest(limits: Sequence[Mapping[str, Any]]) -> Policy:
    """The policy that keeps to every one of `limits`. Their order matters only for the label key."""

    def given(name: str) -> list[Any]:
        return [limit[name] for limit in limits if limit.get(name) is not None]

    levels = {"exact", *given("labels"), *(["noised"] if given("epsilon") else [])}
    # Whoever asks for noise wants its guarantee, and a true number of distinct labels has none.
    level = "none" if {"distinct", "noised"} <= levels else min(levels, key=LEVELS.index)
    label_lists = given("label_list") or [()]
    listed = set(label_lists[0]).intersection(*label_lists[1:])
    return Policy(
        labels=level,
        update_norms=all(given("update_norms")),
        min_count=max(given("min_count"), default=None),
        epsilon=min(given("epsilon"), default=None),
        label_list=[name for name in label_lists[0] if name in listed],
        label_key=next(reversed(given("label_key")), None),
    )


def resolve(layers: Sequence[Options], node_config: Mapping[str, Any], protected: bool) -> Policy:
    """The strictest of the options of every wrapper around the app, and of the node's config."""
    limits: list[Mapping[str, Any]] = [vars(layer) for layer in layers]
    if protected and not any(layer.labels for layer in layers):
        limits.append({"labels": "none"})
    if protected and not any(layer.update_norms for layer in layers):
        limits.append({"update_norms": False})
    try:
        policy = _strictest([*limits, _node_values(node_config)])
    except ValueError as error:
        return Policy("none", False, problem=f"In the node config, {error} No labels and no update norm are sent.")
    if policy.labels == "noised" and not (policy.epsilon and policy.label_list):
        problem = (
            "Noised labels need tracekit-epsilon in the node config, and a tracekit-label-list that shares labels "
            "with the app's list, if it has one. No labels are sent."
        )
        return replace(policy, labels="none", problem=problem)
    return policy


def client_id(layers: Sequence[Options], node_config: Mapping[str, Any]) -> str | None:
    """None leaves it to the server, which uses the node id."""
    choices = (node_config.get(ID_KEY), *(layer.client_id for layer in layers), node_config.get("partition-id"))
    return next((str(choice) for choice in choices if choice is not None), None)
