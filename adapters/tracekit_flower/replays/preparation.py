"""From a trace and settings to a workload and its plan. Every mistake in the call shows here, before anything runs."""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tracekit.errors import TracekitError
from tracekit.format.trace import Trace
from tracekit.planning import Plan, default_seed, plan
from tracekit.planning.limits import check_whole
from tracekit_flower.config import parse_overrides
from tracekit_flower.engines import usable_cores
from tracekit_flower.replays.builtin import DEFAULTS, BuiltinWorkload
from tracekit_flower.replays.differences import Differences, of_built_in
from tracekit_flower.replays.settings import Settings
from tracekit_flower.replays.strategies import parse_strategy, recorded_choice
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
    workers: int | None
    differences: Differences
    app: "AppWorkload | None" = None
    """The workload again, if it is the user's app."""


def prepare(trace: Trace, settings: Settings, *, dry_run: bool = False) -> Prepared:
    """What a replay with these settings would run."""
    check_whole("--workers", settings.workers)
    check_whole("--model-seed", settings.model_seed, 0)
    if settings.app:
        _refuse(settings, ["model", "device"], "the built-in workload, and --app replaces that")
        return _with_app(trace, settings, dry_run)
    keys = [f"{scalar.field}_key" for scalar in settings.named_keys()]
    _refuse(settings, ["leave", "node_config", *keys, "allow_write"], "an app, so it needs --app")
    return _built_in(trace, settings)


def plan_options(settings: Settings) -> dict[str, Any]:
    """Those of `settings` that are keywords of `plan`."""
    keywords = inspect.signature(plan).parameters
    return {name: value for name, value in vars(settings).items() if name in keywords}


def _refuse(settings: Settings, names: Sequence[str], whose: str) -> None:
    for name in names:
        if getattr(settings, name):
            raise TracekitError(f"--{name.replace('_', '-')} is for {whose}.")


def _built_in(trace: Trace, settings: Settings) -> Prepared:
    # A trace of the built-in workload says how it was set up, and a replay of it should be set up alike.
    is_own = trace.run.workload in MODELS
    known = trace.run.config if is_own else {}
    config = {key: default if known.get(key) is None else known[key] for key, default in DEFAULTS.items()}
    recorded = known.get("strategy") or recorded_choice(trace.run.strategy, trace.run.config)
    strategy = parse_strategy(settings.strategy or str(recorded or "fedavg"))
    device = settings.device or default_device()
    check_device(device)
    model = settings.model or (trace.run.workload if is_own else "cnn")
    setup = Setup(_data(trace, settings), str(model), device)
    seed = _model_seed(trace, settings)
    config |= parse_overrides(settings.run_config)
    workload = BuiltinWorkload(setup, seed, strategy, config, settings.workers or usable_cores())
    result = plan(trace, classes=workload.classes(), **plan_options(settings))
    # One process feeds a GPU best, since it can then train a round's clients together.
    workers = settings.workers or (None if device == "cpu" else 1)
    differences = of_built_in(trace, result, workload.describe(), is_own=is_own)
    return Prepared(workload.fitted(result), result, seed, workers, differences)


def _with_app(trace: Trace, settings: Settings, dry_run: bool) -> Prepared:
    from tracekit_flower.replays.app.workload import AppWorkload

    # The app's classes are not known yet, and finding them takes a rehearsal.
    outline = plan(trace, app_values={}, **plan_options(replace(settings, label_map=None)))
    if not dry_run:
        outline.check_runnable()
    seed = _model_seed(trace, settings)
    workload = AppWorkload(trace, settings, outline, seed)
    if settings.rounds is None and not len(trace.rounds):
        settings = replace(settings, rounds=workload.rounds)
    classes, values, samples = workload.classes(), workload.own_values(), workload.samples()
    result = plan(trace, classes=classes, app_values=values, app_samples=samples, **plan_options(settings))
    return Prepared(workload, result, seed, settings.workers, workload.differences(trace), workload)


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
