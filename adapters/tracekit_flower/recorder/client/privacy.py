"""How much a client tells: the app's options, which the node's config can only lower, and what each level lets out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from secrets import randbelow
from typing import Any

from tracekit.labels import MAX_LABELS, class_name, whole

LEVELS = ("none", "distinct", "noised", "exact")
ID_KEY = "tracekit-id"


@dataclass(frozen=True)
class ClientOptions:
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
    problem: str | None = None  # What is wrong with the node's config.


def client_id(layers: Sequence[ClientOptions], node_config: Mapping[str, Any]) -> str | None:
    """The id that the client reports. None leaves it to the server, which uses the node id."""
    choices = (node_config.get(ID_KEY), *(layer.client_id for layer in layers), node_config.get("partition-id"))
    return next((str(choice) for choice in choices if choice is not None), None)


def resolve(layers: Sequence[ClientOptions], node_config: Mapping[str, Any], protected: bool) -> Policy:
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


def _strictest(limits: Sequence[Mapping[str, Any]]) -> Policy:
    """The policy that keeps to every one of `limits`. Their order matters only for the label key."""

    def given(name: str) -> list[Any]:
        return [limit[name] for limit in limits if limit.get(name) is not None]

    levels = {"exact", *given("labels")}
    if given("epsilon"):
        levels.add("noised")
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


def _node_values(node_config: Mapping[str, Any]) -> dict[str, Any]:
    given = {}
    for key, value in node_config.items():
        if key.lower().startswith("tracekit") and key != ID_KEY:
            name = key[len("tracekit-") :].lower().replace("-", "_")
            if name not in _READERS:
                raise ValueError(f"{key} is not a known key.")
            given[name] = value
    return _checked(given)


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


def _level(value: Any) -> str:
    level = str(value).strip().lower()
    if level not in LEVELS:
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
    text = str(value).strip().lower()
    if text not in ("true", "false"):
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


def release(profile: dict[str, Any], field: str, policy: Policy, noised: dict[str, dict[str, int]]) -> None:
    """Replace the true counts under `field` by what the policy lets out. `noised` holds the earlier releases."""
    origins = profile["origins"]
    counts = profile.pop(field, None)
    if policy.labels == "exact":
        if counts is None:
            return
        shown = suppress(counts, policy.min_count) if policy.min_count else counts
        if shown != counts:
            profile["min_count"] = policy.min_count
            origins[field] = "suppressed" if shown else "withheld"
        if shown or not counts:
            profile[field] = shown
    elif policy.labels == "noised":
        assert policy.label_list and policy.epsilon
        # Fresh noise could be averaged away, and the old noise on new counts would show exactly what changed.
        if field not in noised and counts is not None:
            noised[field] = add_noise(counts, policy.label_list, policy.epsilon)
        if field in noised:
            profile[field] = {name: count for name, count in noised[field].items() if count >= (policy.min_count or 1)}
            profile["epsilon"] = policy.epsilon
            origins[field] = "noised"
            if policy.min_count:
                profile["min_count"] = policy.min_count
    else:
        # A minimum count hides the rare labels, and their number would give them away.
        has_rare = any(count < (policy.min_count or 0) for count in (counts or {}).values())
        if policy.labels == "distinct" and field == "label_counts" and counts is not None and not has_rare:
            profile["distinct_labels"] = len(counts)
            origins["distinct_labels"] = origins[field]
        origins[field] = "withheld"


def suppress(counts: Mapping[str, int], min_count: int) -> dict[str, int]:
    """Leave out the cells below `min_count`, and as many of the next smallest as it takes to hide them.

    The server knows the volume, if only from the aggregation weight, and so the sum of what is left out. That sum
    gives away no label's count once it is made of unequal cells, since swapping those leaves the same report.
    """
    rising = sorted(counts, key=counts.__getitem__)
    hidden = sum(count < min_count for count in counts.values())
    while 0 < hidden < len(rising) and (
        counts[rising[0]] == counts[rising[hidden - 1]] or sum(counts[name] for name in rising[:hidden]) < min_count
    ):
        hidden += 1
    shown = set(rising[hidden:])
    return {name: count for name, count in counts.items() if name in shown}


def add_noise(counts: Mapping[str, int], label_list: Sequence[str], epsilon: float) -> dict[str, int]:
    """ε-private counts of every listed label."""
    scale = 2 / Fraction(epsilon)  # Changing one sample's label moves two cells by one each.
    return {name: max(0, counts.get(name, 0) + discrete_laplace(scale)) for name in label_list}


def discrete_laplace(scale: Fraction) -> int:
    """An integer k with probability proportional to exp(-|k| / scale).

    After Canonne, Kamath and Steinke (2020), Algorithms 1 and 2. Only integers are used, because floating-point
    samplers leak through their rounding. The randomness is the system's, so that no seed reveals the noise and no
    generator of the app's moves.
    """
    while True:
        remainder = randbelow(scale.numerator)
        if not _coin(remainder, scale.numerator):
            continue
        multiples = 0
        while _coin(1, 1):
            multiples += 1
        size = (remainder + scale.numerator * multiples) // scale.denominator
        negative = randbelow(2)
        if size or not negative:  # Zero would otherwise be drawn under both signs.
            return -size if negative else size


def _coin(numerator: int, denominator: int) -> bool:
    """True with probability exp(-numerator / denominator), for a ratio of at most 1."""
    tosses = 1
    while randbelow(denominator * tosses) < numerator:
        tosses += 1
    return tosses % 2 == 1
