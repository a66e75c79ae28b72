"""The built-in workload's settings and its ServerApp."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp

from tracekit.errors import TracekitError
from tracekit.planning import Plan
from tracekit_flower.builtin.client import ClientMaker, from_record, to_record
from tracekit_flower.engines.grids import GridWrapper
from tracekit_flower.engines.notes import flower_log_level, quiet_flower
from tracekit_flower.replaying.strategies import StrategyChoice
from tracekit_torch import Setup, evaluate, initial_weights, load_data

DEFAULTS = {"learning-rate": 0.001, "momentum": 0.9, "fraction-evaluate": 0.0}
_MOST = {"learning-rate": math.inf, "momentum": 1, "fraction-evaluate": 1}
_MOST_LAID_OUT = 2**20


class _ForgetfulGrid(GridWrapper):
    """Flower's loop holds a round's replies until it has all of the next round's, which doubles the peak memory."""

    def __init__(self, inner: Grid) -> None:
        super().__init__(inner)
        self._replies: list[Message] = []

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        self._replies.clear()
        self._replies.extend(self.inner.send_and_receive(messages, timeout=timeout))
        return self._replies


@dataclass(frozen=True)
class BuiltinWorkload:
    setup: Setup
    model_seed: int
    strategy: StrategyChoice
    config: Mapping[str, Any]
    threads: int
    """For the central evaluation, during which the workers rest."""

    def __post_init__(self) -> None:
        for key, value in self.config.items():
            if key not in DEFAULTS:
                raise TracekitError(
                    f"The built-in workload has no run-config key {key!r}. It has {', '.join(DEFAULTS)}."
                )
            if isinstance(value, bool | str) or not (0 <= value <= _MOST[key] and math.isfinite(value)):
                limits = "of 0 or more" if math.isinf(_MOST[key]) else "from 0 to 1"
                raise TracekitError(f"The run config's {key} must be a number {limits}, not {value!r}.")
        if self.strategy.name.startswith("fedxgb"):
            raise TracekitError(f"{self.strategy.name} aggregates trees, and the built-in workload trains a network.")
        self._strategy(evaluates=False)

    def describe(self) -> dict[str, Any]:
        return {
            "workload": self.setup.model,
            # A dry run of a large fleet should not have to lay out its synthetic samples.
            "dataset": "synthetic" if self.setup.data == "synthetic" else load_data(self.setup).name,
            "strategy": type(self._strategy(evaluates=False)).__name__,
            "config": {**self.config, "strategy": str(self.strategy)},
        }

    def classes(self) -> tuple[Mapping[str, int], Mapping[str, int]] | None:
        if self.setup.data == "synthetic":
            return None
        data = load_data(self.setup)
        train, test = (
            dict(zip(data.classes, np.bincount(targets, minlength=len(data.classes)).tolist(), strict=True))
            for targets in (data.train_targets, data.test_targets)
        )
        return train, test

    def fitted(self, plan: Plan) -> "BuiltinWorkload":
        """This workload with synthetic data that has the plan's classes. Past what is laid out, it goes on in laps."""
        if self.setup.data != "synthetic":
            return self
        # Coarse sizes, so that a run and the replay of its trace draw from the same pool even if some clients sat out.
        train, test = plan.class_totals()
        most = _MOST_LAID_OUT // len(train)
        needs = tuple(
            (name, min(1 << train[name].bit_length(), most), min(1 << test[name].bit_length(), most)) for name in train
        )
        return replace(self, setup=replace(self.setup, synthetic=needs))

    def label_names(self, plan: Plan) -> Mapping[str, str]:
        numbers = {name: str(number) for number, name in enumerate(load_data(self.setup).classes)}
        return {numbers[name]: label for label, name in plan.label_map.items()}

    def client(self, plan: Plan) -> ClientMaker:
        plan.check_runnable()
        return ClientMaker(self.setup, float(self.config["learning-rate"]), float(self.config["momentum"]))

    def serve(self, grid: Grid, plan: Plan) -> ArrayRecord:
        """Run the ServerApp, and return the final model."""
        app, weights = ServerApp(), to_record(initial_weights(self.setup, self.model_seed))
        strategy = self._strategy(evaluates=plan.turns(1, "evaluate") is not None)

        def central(round: int, arrays: ArrayRecord) -> MetricRecord:
            nonlocal weights
            weights, score = arrays, evaluate(self.setup, from_record(arrays), threads=self.threads)
            return MetricRecord({"accuracy": score.accuracy, "loss": score.loss})

        @app.main()
        def main(grid: Grid, context: Context) -> None:
            strategy.start(_ForgetfulGrid(grid), weights, plan.rounds, evaluate_fn=central)

        app(grid, Context(grid.run.run_id, 0, {}, RecordDict(), dict(self.config)))
        return weights

    def advice(self, factor: str) -> str:
        return "" if factor == "steering" else "The built-in workload should apply every factor, so please report this."

    def _strategy(self, *, evaluates: bool) -> Any:
        with quiet_flower(flower_log_level()):
            return self.strategy.build(
                fraction_evaluate=1.0 if evaluates else float(self.config["fraction-evaluate"]),
                min_evaluate_nodes=1,
                client_learning_rate=float(self.config["learning-rate"]),
            )
