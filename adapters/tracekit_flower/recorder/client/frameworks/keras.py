"""Keras's calls: a model's `fit`, `evaluate` and `predict`, and their kin for one batch."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np

from tracekit.patches import patched
from tracekit_flower.recorder.client.frameworks import uses
from tracekit_flower.recorder.client.frameworks.uses import Kind, Use
from tracekit_flower.recorder.client.log import guarded

MODULE = "keras"
_TASK = "follow Keras"
_METHODS: dict[str, Kind] = {
    "fit": "fit",
    "train_on_batch": "batch",
    "evaluate": "score",
    "test_on_batch": "score",
    "predict": "predict",
    "predict_on_batch": "predict",
}
_STEPS = {"fit": "train_step", "score": "test_step"}
_DEFAULT_BATCH = 32


@contextmanager
def hooked(keras: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, kind in _METHODS.items():
            stack.enter_context(patched(keras.Model, name, _hook(keras, kind, getattr(keras.Model, name))))
        yield


def _hook(keras: Any, kind: Kind, method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def hook(model: Any, *args: Any, **named: Any) -> Any:
        if not uses.listeners.get():
            return method(model, *args, **named)
        call = None
        with guarded(_TASK):
            bound = inspect.signature(method).bind(model, *args, **named)
            call = _KerasCall(keras, kind, model, bound.arguments)
            if uses.overrides.get():
                args, named = bound.args[1:], bound.kwargs
        with uses.holding(uses.listeners, ()), call.watching_batches() if call else ExitStack():
            result = method(model, *args, **named)
        if call:
            with guarded(_TASK):
                uses.note(call.finished(result))
        return result

    return hook


class _KerasCall:
    """One call of a model's method. A replay's overrides are put into `arguments`."""

    def __init__(self, keras: Any, kind: Kind, model: Any, arguments: dict[str, Any]) -> None:
        self._keras, self._model, self._arguments = keras, model, arguments
        self._inputs = _first(arguments.get("x"))
        self._is_arrays = hasattr(self._inputs, "shape")
        self._batches: list[tuple[int, Any]] = []
        self._use = use = Use(kind, model, None, classifies=_classifies(model), wraps_pytorch=True)
        if self._is_arrays:
            self._read_arrays()
        if kind == "fit":
            use.asked_epochs = arguments.get("epochs", 1) - arguments.get("initial_epoch", 0)
            self._override(uses.overrides.get() or {})
        if kind in ("fit", "batch"):
            use.values = self._settings()
            self._steps_before = int(self._number(model.optimizer.iterations))

    def _read_arrays(self) -> None:
        use = self._use
        targets: Any = self._arguments.get("y")
        if self._arguments.get("validation_data") is None:
            use.held_out = self._arguments.get("validation_split") or 0.0
        use.size = math.floor(self._inputs.shape[0] * (1.0 - use.held_out))
        # An autoencoder's targets are as large as its inputs, and are not worth a copy.
        if hasattr(targets, "shape") and len(targets.shape) <= 2 and (use.classifies or len(targets.shape) == 1):
            use.targets = uses.as_array(targets[: use.size])
        use.blank = uses.is_blank(self._inputs)
        if use.kind == "batch" or (use.kind == "fit" and uses.hashing.get()):
            use.rows = uses.row_hashes(self._inputs)

    def _override(self, overrides: Mapping[str, int]) -> None:
        arguments = self._arguments
        if "batch_size" in overrides and self._is_arrays:
            arguments["batch_size"] = overrides["batch_size"]
        if "epochs" in overrides:
            arguments["epochs"] = arguments.get("initial_epoch", 0) + overrides["epochs"]

    def _settings(self) -> dict[str, Any]:
        arguments, optimizer = self._arguments, self._model.optimizer
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        values: dict[str, Any] = {"optimizer": type(optimizer).__name__}
        values["accumulation"] = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        if not any(hasattr(callback, "schedule") for callback in arguments.get("callbacks") or ()):
            values["learning_rate"] = uses.from_float32(self._number(optimizer.learning_rate))
        if self._use.kind == "batch":
            return values
        if self._use.size is None:
            size = getattr(self._inputs, "batch_size", None)
        elif steps := arguments.get("steps_per_epoch"):
            size = arguments.get("batch_size") or math.ceil(self._use.size / steps)
        else:
            size = arguments.get("batch_size") or _DEFAULT_BATCH
        return values | ({"batch_size": int(size)} if size else {})

    def _number(self, value: Any) -> Any:
        return self._keras.ops.convert_to_numpy(value) if hasattr(self._keras, "ops") else value.numpy()

    @contextmanager
    def watching_batches(self) -> Iterator[None]:
        """See the first pass over a data set or a loader. Only the torch back end runs each step in Python."""
        name = _STEPS.get(self._use.kind)
        with ExitStack() as stack:
            with guarded(_TASK):
                is_eager = self._keras.backend.backend() == "torch" and not self._model.jit_compile
                if name and is_eager and not self._is_arrays and (count := self._batches_in_a_pass()):
                    kind = type(self._model)
                    stack.enter_context(patched(kind, name, self._step_hook(getattr(kind, name), count)))
            yield

    def _batches_in_a_pass(self) -> int | None:
        try:
            return len(self._inputs)
        except (TypeError, NotImplementedError):
            return None

    def _step_hook(self, step: Callable[..., Any], count: int) -> Callable[..., Any]:
        @wraps(step)
        def hook(model: Any, data: Any) -> Any:
            if model is self._model and len(self._batches) < count:
                with guarded(_TASK):
                    parts = data if isinstance(data, list | tuple) else [data]
                    targets: Any = parts[1] if self._use.classifies and len(parts) > 1 else None
                    is_column = hasattr(targets, "shape") and len(targets.shape) <= 2
                    self._batches.append((len(_first(parts[0])), uses.as_array(targets) if is_column else None))
            return step(model, data)

        return hook

    def finished(self, result: Any) -> Use:
        use = self._use
        if use.kind in ("fit", "batch"):
            use.steps = int(self._number(self._model.optimizer.iterations)) - self._steps_before
        if use.kind == "fit":
            use.values["epochs"] = len(result.epoch)
            use.may_stop = any(type(one).__name__ == "EarlyStopping" for one in self._arguments.get("callbacks") or ())
        if self._batches:
            sizes, targets = zip(*self._batches, strict=True)
            use.size = sum(sizes)
            use.targets = None if any(one is None for one in targets) else np.concatenate(targets)
            use.partial = len(sizes) != self._batches_in_a_pass() or getattr(self._inputs, "drop_last", False)
            if use.kind == "fit":
                use.values.setdefault("batch_size", max(sizes))
        elif use.kind == "score" and self._arguments.get("steps"):
            use.size = None  # It may have stopped before the last sample.
        return use


def _first(inputs: Any) -> Any:
    """The first input of a model that has several."""
    while isinstance(inputs, list | tuple | dict) and inputs:
        inputs = next(iter(inputs.values())) if isinstance(inputs, dict) else inputs[0]
    return inputs


def _classifies(model: Any) -> bool:
    """Whether the model has one loss, and that is one of Keras's for classes."""
    loss = getattr(model, "loss", None)
    if not isinstance(loss, str):
        named = loss if inspect.isfunction(loss) else type(loss)
        loss = named.__name__ if named.__module__.startswith("keras.") else ""
    return any(word in loss.lower() for word in ("crossentropy", "hinge"))
