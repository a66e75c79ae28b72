"""The built-in workload: an ordinary Flower app, server and client, that trains the thesis's CNN or a small MLP."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from numpy.typing import NDArray

from tracekit.errors import TracekitError
from tracekit.planning.assignments import Assignment, SamplePool
from tracekit.planning.factors import training_work
from tracekit.seeds import derive_seed
from tracekit_flower.engines.logs import flower_log_level, quiet_flower
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.recorder.client import attach_report
from tracekit_flower.recorder.server.messages import phase_of
from tracekit_flower.recorder.updates import view
from tracekit_flower.replays.strategies import StrategyChoice
from tracekit_flower.replays.workload import assignment_in, take_assignment
from tracekit_torch import Job, JobOutcome, Setup, evaluate, initial_weights, load_data, train

if TYPE_CHECKING:  # Workers run only the client, and should not wait for SciPy.
    from tracekit.planning import Plan

DEFAULTS = {"learning-rate": 0.001, "momentum": 0.9, "fraction-evaluate": 0.0}
_MOST = {"learning-rate": math.inf, "momentum": 1, "fraction-evaluate": 1}
_MOST_LAID_OUT = 2**20


@dataclass(frozen=True)
class BuiltinWorkload:
    """A `Workload` whose `config` has the keys of `DEFAULTS`."""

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

    def fitted(self, plan: "Plan") -> "BuiltinWorkload":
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

    def label_names(self, plan: "Plan") -> Mapping[str, str]:
        numbers = {name: str(number) for number, name in enumerate(load_data(self.setup).classes)}
        return {numbers[name]: label for label, name in plan.label_map.items()}

    def client(self, plan: "Plan") -> "BuiltinClientFactory":
        plan.check_runnable()
        return BuiltinClientFactory(self.setup, float(self.config["learning-rate"]), float(self.config["momentum"]))

    def serve(self, grid: Grid, plan: "Plan") -> ArrayRecord:
        """Run the ServerApp, and return the final model."""
        app, weights = ServerApp(), to_record(initial_weights(self.setup, self.model_seed))
        strategy = self._strategy(evaluates=plan.turns(1, "evaluate") is not None)

        def central(round: int, arrays: ArrayRecord) -> MetricRecord:
            nonlocal weights
            weights, score = arrays, evaluate(self.setup, from_record(arrays), threads=self.threads)
            return MetricRecord({"accuracy": score.accuracy, "loss": score.loss})

        @app.main()
        def main(grid: Grid, context: Context) -> None:
            strategy.start(_ReleasingGrid(grid), weights, plan.rounds, evaluate_fn=central)

        app(grid, Context(grid.run.run_id, 0, {}, RecordDict(), dict(self.config)))
        return weights

    def advice(self, factor: str) -> str:
        return "" if factor == "steering" else "The built-in workload should apply every factor, so please report this."

    def weighs_by_batches(self) -> bool:
        return False

    def decides_epochs(self, *, fewer: bool) -> bool:
        return False

    def _strategy(self, *, evaluates: bool) -> Any:
        with quiet_flower(flower_log_level()):
            return self.strategy.build(
                fraction_evaluate=1.0 if evaluates else float(self.config["fraction-evaluate"]),
                min_evaluate_nodes=1,
                client_learning_rate=float(self.config["learning-rate"]),
            )


class _ReleasingGrid(GridWrapper):
    """Frees a round's replies before the next ones come. Flower's loop would hold both, and double the peak memory."""

    def __init__(self, inner: Grid) -> None:
        super().__init__(inner)
        self._replies: list[Message] = []

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        self._replies.clear()
        self._replies.extend(self.inner.send_and_receive(messages, timeout=timeout))
        return self._replies


def to_record(weights: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    return ArrayRecord({name: Array(values) for name, values in weights.items()})


def from_record(record: ArrayRecord) -> dict[str, NDArray[Any]]:
    return {name: cast(NDArray[Any], view(array.data)) for name, array in record.items()}


@dataclass(frozen=True)
class BuiltinClientFactory:
    """Makes the ClientApp, and tells the local engine how best to feed it."""

    setup: Setup
    learning_rate: float
    momentum: float

    def __call__(self) -> ClientApp:
        return BuiltinClient(self)

    @property
    def batched(self) -> bool:
        return self.setup.device != "cpu"

    def cost(self, message: Message) -> float:
        assignment = assignment_in(message)
        if phase_of(message) != "train":
            return assignment.samples("evaluate")
        return float(training_work(assignment.values, assignment.samples("train")))


class BuiltinClient(ClientApp):
    """Does what each message's assignment says, and reports what the trainer counted."""

    def __init__(self, factory: BuiltinClientFactory) -> None:
        super().__init__()
        self.factory, self.setup = factory, factory.setup
        self.train()(lambda message, context: self._train([message], [context])[0])
        self.evaluate()(self._evaluate)

    def handle_all(self, messages: Sequence[Message], contexts: Sequence[Context]) -> list[Message]:
        """Answer several messages, training their clients together."""
        if all(phase_of(message) == "train" for message in messages):
            return self._train(messages, contexts)
        return list(map(self, messages, contexts))

    def _train(self, messages: Sequence[Message], contexts: Sequence[Context]) -> list[Message]:
        assignments = list(map(take_assignment, messages))
        jobs = list(map(self._job, messages, assignments))
        return list(map(_trained, messages, contexts, assignments, jobs, train(self.setup, jobs)))

    def _job(self, message: Message, assignment: Assignment) -> Job:
        return Job(
            weights=from_record(message.content.array_records["arrays"]),
            indices=_pool(self.setup, "train", assignment.seed, self.setup.changed_at).indices(assignment.train),
            batch_size=assignment.batch_size,
            epochs=assignment.epochs,
            steps=assignment.steps,
            seed=derive_seed(assignment.seed, "train", assignment.id, assignment.round),
            learning_rate=self.factory.learning_rate * assignment.values.get("learning_rate", 1),
            momentum=self.factory.momentum,
            proximal_mu=float(str(message.content["config"].get("proximal-mu", 0.0))),
        )

    def _evaluate(self, message: Message, context: Context) -> Message:
        assignment = take_assignment(message)
        indices = _pool(self.setup, "test", assignment.seed, self.setup.changed_at).indices(assignment.evaluate)
        started = time.perf_counter()
        score = evaluate(self.setup, from_record(message.content.array_records["arrays"]), indices)
        seconds = time.perf_counter() - started
        metrics = {"accuracy": score.accuracy, "loss": score.loss, "num-examples": int(score.class_counts.sum())}
        reply = Message(RecordDict({"metrics": MetricRecord({**metrics})}), reply_to=message)
        counts = _by_number(score.class_counts)
        return attach_report(
            message, reply, context, client_id=assignment.id, seconds=seconds, eval_label_counts=counts
        )


def _trained(message: Message, context: Context, assignment: Assignment, job: Job, outcome: JobOutcome) -> Message:
    """The reply to a training message, with its report."""
    # `train_loss` is the name that Flower's QFedAvg looks for.
    metrics = MetricRecord({"train_loss": outcome.loss, "num-examples": int(outcome.class_counts.sum())})
    return attach_report(
        message,
        Message(RecordDict({"arrays": to_record(outcome.weights), "metrics": metrics}), reply_to=message),
        context,
        client_id=assignment.id,
        seconds=outcome.seconds,
        steps=outcome.steps,
        batch_size=outcome.batch_size,
        epochs=outcome.epochs,
        label_counts=_by_number(outcome.class_counts),
        optimizer="SGD",
        learning_rate=job.learning_rate,
    )


@lru_cache(2)
def _pool(setup: Setup, split: str, seed: int, changed_at: int) -> SamplePool:
    """A split's shuffled samples. `changed_at` is in the key so that a worker notices new data."""
    data = load_data(setup)
    samples = getattr(data, split)
    return SamplePool(samples.targets, data.classes, seed, samples.endless)


def _by_number(counts: NDArray[Any]) -> dict[int, int]:
    return {int(number): int(counts[number]) for number in counts.nonzero()[0]}
