"""XGBoost's calls. `xgb.train` and its scikit-learn classes all come down to these methods of a booster."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

from tracekit.patches import patched
from tracekit_flower.recorder.client.frameworks import uses
from tracekit_flower.recorder.client.frameworks.uses import Use
from tracekit_flower.recorder.client.log import guarded

MODULE = "xgboost.core"


@contextmanager
def hooked(core: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, describe in _METHODS.items():
            stack.enter_context(patched(core.Booster, name, _hook(getattr(core.Booster, name), describe)))
        yield


def _hook(method: Callable[..., Any], describe: Callable[..., list[Use]]) -> Callable[..., Any]:
    @wraps(method)
    def hook(booster: Any, *args: Any, **named: Any) -> Any:
        with uses.holding(uses.listeners, ()):
            result = method(booster, *args, **named)
        if uses.listeners.get():
            with guarded("follow XGBoost"):
                for use in describe(booster, *args, **named):
                    uses.note(use)
        return result

    return hook


def _round(booster: Any, dtrain: Any, *_: Any, **__: Any) -> list[Use]:
    """One round of boosting is one pass over the samples, and so an epoch."""
    may_stop = booster.attr("best_iteration") is not None  # Early stopping notes it after each round.
    return [replace(_on_matrix(booster, dtrain), kind="fit", steps=1, may_stop=may_stop)]


def _scores(booster: Any, evals: Any, *_: Any, **__: Any) -> list[Use]:
    return [_on_matrix(booster, matrix) for matrix, _name in evals]


def _prediction(booster: Any, data: Any, *_: Any, **__: Any) -> list[Use]:
    if hasattr(data, "get_label"):
        return [_on_matrix(booster, data)]
    return [Use("predict", booster, uses.size_of(data), classifies=_classifies(_learner(booster)))]


def _on_matrix(booster: Any, matrix: Any) -> Use:
    """The labels and settings are read once, and not again in each round of boosting."""
    earlier = reversed(uses.listeners.get()[-1])
    if known := next((use for use in earlier if use.model is booster and use.source is matrix), None):
        return replace(known, kind="predict" if known.targets is None else "score")
    learner, labels = _learner(booster), matrix.get_label()
    use = Use("predict", booster, matrix.num_row(), classifies=_classifies(learner), source=matrix)
    if len(labels):
        use.kind, use.targets = "score", labels
    use.values["epochs"] = 1
    if rate := learner["gradient_booster"].get("tree_train_param", {}).get("eta"):
        use.values["learning_rate"] = uses.from_float32(rate)
    return use


def _learner(booster: Any) -> Any:
    return json.loads(booster.save_config())["learner"]


def _classifies(learner: Any) -> bool:
    return bool(learner["objective"]["name"].startswith(("binary:", "multi:")))


_METHODS: dict[str, Callable[..., list[Use]]] = {
    "update": _round,
    "boost": _round,
    "eval_set": _scores,
    "predict": _prediction,
    "inplace_predict": _prediction,
}
