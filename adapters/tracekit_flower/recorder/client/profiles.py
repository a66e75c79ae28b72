"""A client's profile, from what it declared and what was inferred."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

CUSTOM = "custom."
"""Marks the app's own keywords among the declared fields."""
LABEL_FIELDS = {"label_counts": "volume", "eval_label_counts": "eval_volume"}


@dataclass
class Inferred:
    """What was seen of the app's loop."""

    values: dict[str, Any] = field(default_factory=dict)
    partial: set[str] = field(default_factory=set)
    steps: int | None = None
    label_column: str | None = None
    """Where in a batch the labels were counted, in words."""
    why_no_labels: str | None = None


def assemble(phase: str, declared: Mapping[str, Any], inferred: Inferred) -> dict[str, Any]:
    """The true profile, before any privacy level applies."""
    known = {
        **{
            name: (value, "partial" if name in inferred.partial else "inferred")
            for name, value in inferred.values.items()
        },
        **{name: (value, "declared") for name, value in declared.items()},
    }
    for counts, volume in LABEL_FIELDS.items():
        if counts not in known:
            continue
        total = sum(known[counts][0].values())
        if counts in declared and total >= declared.get(volume, 0):
            known[volume] = (total, "declared")
        elif total < known[volume][0]:
            known[counts] = (known[counts][0], "partial")
        elif total > known[volume][0]:
            del known[counts]  # They were counted on something other than the declared volume.
    profile: dict[str, Any] = {"origins": {}}
    for name, (value, origin) in known.items():
        if phase == "evaluate" and not name.startswith("eval_"):
            continue
        if name.startswith(CUSTOM):
            profile.setdefault("custom", {})[name.removeprefix(CUSTOM)] = value
        else:
            profile[name], profile["origins"][name] = value, origin
    return profile
