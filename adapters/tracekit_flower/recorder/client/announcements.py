"""The words in which a node tells its operator what it sends, and what it could not see."""

from collections.abc import Mapping
from typing import Any

from tracekit_flower.recorder.client.options import Policy
from tracekit_flower.recorder.client.profiles import Inferred

_KEYWORDS = {
    "train": {"batch_size": "batch_size", "epochs": "epochs", "volume": "volume", "label_counts": "labels"},
    "evaluate": {"eval_volume": "eval_volume", "eval_label_counts": "eval_labels"},
}
_ACTIVITY = {"train": "training", "evaluate": "evaluation"}


def what_is_sent(phase: str, report: Mapping[str, Any], policy: Policy, protection: str | None) -> str:
    profile = report["profile"]
    level = f"noised, epsilon {policy.epsilon:g}" if policy.labels == "noised" else "exact"
    if policy.min_count:
        level += f", none below {policy.min_count}"
    names = [name for name in ("id", "seconds", "steps", "update_norm") if report.get(name) is not None]
    names += [
        f"{name} ({level})" if name.endswith("label_counts") else name
        for name in profile
        if name not in ("origins", "custom", "epsilon", "min_count")
    ]
    names += profile.get("custom", ())
    text = f"After {_ACTIVITY[phase]} this node sends: {', '.join(names)}."
    if policy.labels != "none":
        return f"{text} To send less, set tracekit-labels in the node config to noised, distinct or none."
    if protection is None:
        return f"{text} It sends nothing about labels."
    return (
        f"{text} It sends nothing about labels (the app uses {protection}). To send them anyway, pass "
        '`labels="exact"` to the client\'s record(), or `--labels exact` to `tracekit record`.'
    )


def what_is_counted(phase: str, declared: Mapping[str, Any], inferred: Inferred) -> str | None:
    if inferred.label_column is None or ("label_counts" if phase == "train" else "eval_label_counts") in declared:
        return None
    return (
        f"The {_ACTIVITY[phase]} labels are counted from {inferred.label_column} of each batch. "
        "If they are elsewhere, set tracekit-label-key in the node config."
    )


def what_is_unknown(phase: str, profile: Mapping[str, Any], why_no_labels: str | None) -> str | None:
    missing = [keyword for name, keyword in _KEYWORDS[phase].items() if name not in profile["origins"]]
    if not missing:
        return None
    reason = f" ({why_no_labels})" if why_no_labels and missing[-1].endswith("labels") else ""
    call = ", ".join(f"{keyword}=..." for keyword in missing)
    return (
        f"Unknown, and recorded as such: {', '.join(missing)}{reason}. "
        f"Supply what applies with tracekit_flower.declare({call}) in the {_ACTIVITY[phase]} code."
    )
