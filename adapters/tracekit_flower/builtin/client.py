"""The built-in ClientApp."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from numpy.typing import NDArray

from tracekit.planning.assignments import SamplePool
from tracekit.seeds import derive_seed
from tracekit_flower.probe import attach_report
from tracekit_flower.probe.updates import view
from tracekit_flower.recorder import phase_of
from tracekit_flower.replaying.envelope import peek, unseal
from tracekit_torch import Job, Setup, evaluate, load_data, train


def to_record(weights: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    return ArrayRecord({name: Array(values) for name, values in weights.items()})


def from_record(record: ArrayRecord) -> dict[str, NDArray[Any]]:
    return {name: cast(NDArray[Any], view(array.data)) for name, array in record.items()}


@dataclass(frozen=True)
class ClientMaker:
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
        assignment = peek(message)
        if phase_of(message) != "train":
            return sum(count for _, count in assignment.evaluate.values())
        # A step costs about as much as 16 more samples would.
        samples = assignment.epochs * sum(count for _, count in assignment.train.values())
        return samples * (1 + 16 / assignment.batch_size)


class BuiltinClient(ClientApp):
    def __init__(self, maker: ClientMaker) -> None:
        super().__init__()
        self.maker, self.setup = maker, maker.setup
        self.train()(lambda message, context: self._train([message], [context])[0])
        self.evaluate()(self._evaluate)

    def handle_all(self, messages: Sequence[Message], contexts: Sequence[Context]) -> list[Message]:
        """Answer several messages, training their clients together."""
        if all(phase_of(message) == "train" for message in messages):
            return self._train(messages, contexts)
        return [self(message, context) for message, context in zip(messages, contexts, strict=True)]

    def _train(self, messages: Sequence[Message], contexts: Sequence[Context]) -> list[Message]:
        assignments = [unseal(message) for message in messages]
        jobs = [
            Job(
                from_record(message.content.array_records["arrays"]),
                _pool(self.setup, "train", assignment.seed, self.setup.changed_at).indices(assignment.train),
                assignment.batch_size,
                assignment.epochs,
                derive_seed(assignment.seed, "train", assignment.id, assignment.round),
                self.maker.learning_rate,
                self.maker.momentum,
                float(str(message.content["config"].get("proximal-mu", 0.0))),
            )
            for message, assignment in zip(messages, assignments, strict=True)
        ]
        replies, outcomes = [], train(self.setup, jobs)
        for message, context, assignment, outcome in zip(messages, contexts, assignments, outcomes, strict=True):
            # `train_loss` is the name that Flower's QFedAvg looks for.
            metrics = MetricRecord({"train_loss": outcome.loss, "num-examples": int(outcome.class_counts.sum())})
            reply = Message(RecordDict({"arrays": to_record(outcome.weights), "metrics": metrics}), reply_to=message)
            replies.append(
                attach_report(
                    message,
                    reply,
                    context,
                    client_id=assignment.id,
                    seconds=outcome.seconds,
                    steps=outcome.steps,
                    batch_size=outcome.batch_size,
                    epochs=outcome.epochs,
                    label_counts=_by_number(outcome.class_counts),
                    optimizer="SGD",
                    learning_rate=self.maker.learning_rate,
                )
            )
        return replies

    def _evaluate(self, message: Message, context: Context) -> Message:
        assignment = unseal(message)
        indices = _pool(self.setup, "test", assignment.seed, self.setup.changed_at).indices(assignment.evaluate)
        started = time.perf_counter()
        score = evaluate(self.setup, from_record(message.content.array_records["arrays"]), indices)
        seconds = time.perf_counter() - started
        metrics = MetricRecord(
            {"accuracy": score.accuracy, "loss": score.loss, "num-examples": int(score.class_counts.sum())}
        )
        reply, counts = Message(RecordDict({"metrics": metrics}), reply_to=message), _by_number(score.class_counts)
        return attach_report(
            message, reply, context, client_id=assignment.id, seconds=seconds, eval_label_counts=counts
        )


@lru_cache(2)
def _pool(setup: Setup, split: str, seed: int, changed_at: int) -> SamplePool:
    data = load_data(setup)
    samples = getattr(data, split)
    return SamplePool(samples.targets, data.classes, seed, samples.endless)


def _by_number(counts: NDArray[Any]) -> dict[int, int]:
    return {int(number): int(counts[number]) for number in counts.nonzero()[0]}
