"""What is left of a profile's labels at each privacy level."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from tracekit_flower.recorder.client.noise import discrete_laplace
from tracekit_flower.recorder.client.options import Policy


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
    """Changing one sample's label moves two cells by one each, hence the scale of 2/ε."""
    scale = 2 / Fraction(epsilon)
    return {name: max(0, counts.get(name, 0) + discrete_laplace(scale)) for name in label_list}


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
