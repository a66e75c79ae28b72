"""scikit-learn's calls: an estimator's methods, and the metrics of a classifier's predictions."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from tracekit.patches import intercepted, patched
from tracekit_flower.recorder.client.frameworks import uses
from tracekit_flower.recorder.client.frameworks.uses import Kind, Use
from tracekit_flower.recorder.client.log import guarded

MODULE = "sklearn.base"
_TASK = "follow scikit-learn"
_METHODS: dict[str, Kind | None] = {
    "fit": "fit",
    "partial_fit": "batch",
    "score": "score",
    **dict.fromkeys(("predict", "predict_proba", "predict_log_proba", "decision_function"), "predict"),
    "transform": None,  # It is hooked so that the estimators inside it are passed over.
}
_METRICS = {
    *("accuracy_score", "balanced_accuracy_score", "top_k_accuracy_score", "log_loss", "hinge_loss", "zero_one_loss"),
    *("f1_score", "precision_score", "recall_score", "precision_recall_fscore_support", "roc_auc_score"),
    *("average_precision_score", "brier_score_loss", "matthews_corrcoef", "classification_report", "confusion_matrix"),
}
_AUTOMATIC_BATCH = 200


@contextmanager
def hooked(base: Any) -> Iterator[None]:
    with ExitStack() as stack:
        hooks = {name: partial(_call, base, kind) for name, kind in _METHODS.items()}
        stack.enter_context(intercepted(base.BaseEstimator, hooks))
        # Apps import the metrics by name, so the hook is on the check of arguments with which each begins.
        checks = sys.modules.get("sklearn.utils._param_validation")
        if check := getattr(checks, "validate_parameter_constraints", None):
            stack.enter_context(patched(checks, "validate_parameter_constraints", partial(_check, check)))
        yield


def _call(base: Any, kind: Kind | None, estimator: Any, method: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    if not uses.listeners.get():
        return method(*args, **named)
    last = _last_step(estimator)
    is_apps = not sys._getframe(1).f_globals.get("__name__", "").startswith("sklearn.")
    if kind == "fit" and type(last).__module__.startswith("xgboost."):
        return method(*args, **named)  # Its booster tells more.
    use = None
    with guarded(_TASK):
        if kind and is_apps and _is_model(last):
            use = _use(kind, estimator, base.is_classifier(last), *args, **named)
    with uses.holding(uses.listeners, ()), ExitStack() as stack:
        epochs = (uses.overrides.get() or {}).get("epochs")
        if use and kind == "fit" and epochs and _goes_on(last):
            stack.enter_context(patched(last, "max_iter", epochs))
        result = method(*args, **named)
        if use and kind in ("fit", "batch"):
            with guarded(_TASK):
                _add_settings(use, last)
    if use:
        uses.note(use)
    return result


def _last_step(estimator: Any) -> Any:
    while hasattr(type(estimator), "named_steps") and estimator.steps:
        estimator = estimator.steps[-1][1]
    return estimator


def _is_model(estimator: Any) -> bool:
    """Scalers do not predict. Some feature selectors do, with the estimator inside them."""
    return hasattr(type(estimator), "predict") and not hasattr(type(estimator), "get_support")


def _goes_on(estimator: Any) -> bool:
    """Whether each fit adds `max_iter` passes to the model that is there."""
    return getattr(estimator, "warm_start", False) is True and hasattr(estimator, "max_iter")


def _use(kind: Kind, estimator: Any, classifies: bool, /, X: Any = None, y: Any = None, *_: Any, **__: Any) -> Use:
    use = Use(kind, estimator, uses.size_of(X), None if kind == "predict" else uses.as_array(y), classifies)
    use.blank = uses.is_blank(X)
    if kind == "batch" or (kind == "fit" and uses.hashing.get()):
        use.rows = uses.row_hashes(X)
    return use


def _add_settings(use: Use, estimator: Any) -> None:
    settings, values = vars(estimator), use.values
    limit, done = settings.get("max_iter"), settings.get("n_iter_")
    # A limit that a fit from scratch does not reach says nothing about its work.
    if use.kind == "fit" and limit and done is not None and (_goes_on(estimator) or np.max(done) == limit):
        values["epochs"] = int(limit)
    solver = "sgd" if "eta0" in settings else settings.get("solver")
    if type(estimator).__module__.startswith("sklearn.") and isinstance(solver, str) and solver != "auto":
        values["optimizer"] = {"sgd": "SGD", "adam": "Adam", "lbfgs": "LBFGS"}.get(solver, solver)
    rate = settings.get("learning_rate")
    if rate in ("constant", "invscaling", "adaptive") and solver != "lbfgs":
        rate = settings.get("eta0", settings.get("learning_rate_init"))
    if isinstance(rate, int | float):
        values["learning_rate"] = float(rate)
    size = _AUTOMATIC_BATCH if settings.get("batch_size") == "auto" else settings.get("batch_size")
    if isinstance(size, int) and solver in ("sgd", "adam") and use.size:
        values["batch_size"] = size
        if use.kind == "batch":
            use.steps = math.ceil(use.size / size)


def _check(check: Callable[..., None], constraints: Any, params: Any, caller_name: str) -> None:
    check(constraints, params, caller_name)
    if caller_name in _METRICS and uses.listeners.get():
        with guarded(_TASK):
            if _has_predictions():
                targets = params.get("y_true")
                uses.note(Use("metric", None, uses.size_of(targets), uses.as_array(targets)))


def _has_predictions() -> bool:
    return any(use.kind == "predict" for use in uses.listeners.get()[-1])
