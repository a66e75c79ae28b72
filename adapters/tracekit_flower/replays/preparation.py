"""From a trace and settings to a workload and its plan. Every mistake in the call shows here, before anything runs."""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tracekit.errors import TracekitError
from tracekit.format.trace import Trace
from tracekit.planning import Plan, available_factors, default_seed, plan
from tracekit.planning.amounts import BATCH_SIZE, EPOCHS
from tracekit.planning.limits import check_whole
from tracekit_flower.config import parse_overrides
from tracekit_flower.engines import usable_cores
from tracekit_flower.replays.builtin import DEFAULTS, BuiltinWorkload
from tracekit_flower.replays.settings import Settings
from tracekit_flower.replays.strategies import parse_strategy
from tracekit_flower.replays.workload import Workload
from tracekit_torch import DATA_NAMES, MODELS, Setup, check_device, default_device

if TYPE_CHECKING:
    from tracekit_flower.replays.app.workload import AppWorkload

log = logging.getLogger("tracekit")


@dataclass(frozen=True)
class Prepared:
    """A run that is ready to start."""

    workload: Workload
    plan: Plan
    model_seed: int
    insisted: tuple[str, ...]
    """Factors whose common value the user chose."""
    workers: int | None
    app: "AppWorkload | None" = None
    """The workload again, if it is the user's app."""
    kept: tuple[str, ...] = ()
    """Factors of which neither the trace nor the user says anything, so that an app keeps its own values."""


def prepare(trace: Trace, settings: Settings, *, dry_run: bool = False) -> Prepared:
    """What a replay with these settings would run."""
    check_whole("--workers", settings.workers)
    check_whole("--model-seed", settings.model_seed, 0)
    options = vars(settings)
    planned = {name: options[name] for name in options.keys() & inspect.signature(plan).parameters}
    unused = ("model", "device") if settings.app else ("node_config", "batch_size_key", "epochs_key", "allow_write")
    for name in unused:
        if options[name]:
            whose = "the built-in workload, and --app replaces that" if settings.app else "an app, so it needs --app"
            raise TracekitError(f"--{name.replace('_', '-')} is for {whose}.")
    chosen = {"batch-size": settings.batch_size, "epochs": settings.epochs, "volume": settings.scale != 1}
    insisted = tuple(factor for factor, value in chosen.items() if value)
    if settings.app:
        # The app's classes are not known yet, and finding them takes a rehearsal.
        outline = plan(trace, **{name: value for name, value in planned.items() if name != "label_map"})
        if not dry_run:
            outline.check_runnable()
        return _with_app(trace, settings, outline.ids, planned, insisted)

    # A trace of the built-in workload says how it was set up, and a replay of it should be set up alike.
    known = trace.run.config if trace.run.workload in MODELS else {}
    config = {key: default if known.get(key) is None else known[key] for key, default in DEFAULTS.items()}
    strategy = parse_strategy(settings.strategy or str(known.get("strategy") or "fedavg"))
    check_device(device := settings.device or default_device())
    model = settings.model or (trace.run.workload if trace.run.workload in MODELS else "cnn")
    setup, seed = Setup(_data(trace, settings), str(model), device), _model_seed(trace, settings)
    workload = BuiltinWorkload(
        setup, seed, strategy, config | parse_overrides(settings.run_config), settings.workers or usable_cores()
    )
    result = plan(trace, classes=workload.classes(), **planned)
    # One process feeds a GPU best, since it can then train a round's clients together.
    workers = settings.workers or (None if device == "cpu" else 1)
    return Prepared(workload.fitted(result), result, seed, insisted, workers)


def _data(trace: Trace, settings: Settings) -> str:
    named = trace.run.dataset
    if settings.data is not None:
        return str(settings.data)
    if named and named.lower() in DATA_NAMES:
        return named.lower()
    if named:
        log.info("The trace's data set, %s, is not a built-in one. Give it with --data PATH if you have it.", named)
    return "synthetic"


def _model_seed(trace: Trace, settings: Settings) -> int:
    """The model's own seed, else the trace's, else that of the run."""
    default = default_seed(trace)
    return next(
        seed for seed in (settings.model_seed, trace.run.model_seed, settings.seed, default) if seed is not None
    )


def _with_app(
    trace: Trace, settings: Settings, ids: Sequence[str], planned: dict[str, Any], insisted: tuple[str, ...]
) -> Prepared:
    from tracekit_flower.replays.app.workload import AppWorkload

    seed = _model_seed(trace, settings)
    kept = tuple(name for name in ("batch-size", "epochs") if name not in (*available_factors(trace), *insisted))
    workload = AppWorkload(
        Path(settings.app or ""),
        ids=ids,
        run_config=settings.run_config,
        node_config=settings.node_config,
        strategy=settings.strategy,
        data=settings.data,
        batch_size_key=settings.batch_size_key,
        epochs_key=settings.epochs_key,
        kept=kept,
        allow_write=settings.allowed_paths(),
        model_seed=seed,
        trace=trace,
    )
    # The clock assumes that the recorded clients had the planner's defaults, so those leave their times unscaled.
    unsaid = {
        "rounds": None if len(trace.rounds) else workload.rounds,
        "batch_size": BATCH_SIZE if "batch-size" in kept else None,
        "epochs": EPOCHS if "epochs" in kept else None,
    }
    planned = planned | {name: value for name, value in unsaid.items() if planned[name] is None}
    result = plan(trace, classes=workload.classes(), **planned)
    result = replace(result, notes=(*result.notes, *workload.notes(trace.run)))
    for name, field, own in (("batch-size", "batch_sizes", workload.batch_size), ("epochs", "epochs", workload.epochs)):
        if name in kept:
            unknown = {"unknown": (*result.unknown, name.replace("-", "_"))}
            shown: dict[str, Any] = {field: np.full_like(getattr(result, field), own)} if own else unknown
            note = f"The trace has no {field.replace('_', ' ')}, so the app keeps its own."
            result = replace(result, notes=(*result.notes, note), **shown)
    return Prepared(workload, result, seed, insisted, settings.workers, workload, kept)
