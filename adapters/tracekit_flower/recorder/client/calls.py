"""One recorded call of an app: watching it, the report on it, and what the node's log says of that report."""

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from flwr.app import ConfigRecord, Context

from tracekit_flower.recorder import wire
from tracekit_flower.recorder.client import privacy, protections
from tracekit_flower.recorder.client.declarations import CUSTOM, KEYWORDS, LABEL_FIELDS, current_call
from tracekit_flower.recorder.client.frameworks.hooks import listening
from tracekit_flower.recorder.client.frameworks.inference import infer
from tracekit_flower.recorder.client.frameworks.uses import Use
from tracekit_flower.recorder.client.log import guarded, say
from tracekit_flower.recorder.client.privacy import ClientOptions, Policy
from tracekit_flower.recorder.client.pytorch.hooks import watching
from tracekit_flower.recorder.client.pytorch.inference import Inferred, infer_evaluation, infer_training
from tracekit_flower.recorder.client.pytorch.labels import TrainingLabels
from tracekit_flower.recorder.client.pytorch.loop import Loop
from tracekit_flower.recorder.updates import Model, update_norm

T = TypeVar("T")
_PHASES = {"train": "training", "evaluate": "evaluation"}
_MEMORY_KEY = "tracekit.memory"


@dataclass
class ClientMemory:
    """What a client keeps between messages. It lives in `Context.state`, as a SuperNode starts a process a message."""

    declared: dict[str, Any] = field(default_factory=dict)
    noised: dict[str, dict[str, int]] = field(default_factory=dict)  # The run's one release of each kind of counts.
    said: list[str] = field(default_factory=list)
    protection: str | None = None  # The privacy mechanism that the app was seen to use.
    training_labels: TrainingLabels | None = None
    reported: bool = False
    trained: bool = False


def take_memory(context: Context) -> ClientMemory:
    """Remove the memory from the state, so that the app finds there only what it put there itself."""
    record = context.state.pop(_MEMORY_KEY, None)
    return ClientMemory() if record is None else ClientMemory(**json.loads(str(record["json"])))


def put_memory(context: Context, memory: ClientMemory) -> None:
    context.state[_MEMORY_KEY] = ConfigRecord({"json": json.dumps(vars(memory))})


class RecordedCall:
    """A client's handling of one message. Leaving its `with` block puts the client's memory back.

    `early` is what was declared before the message came. `owners` are the app and the client.
    """

    def __init__(
        self, phase: str, context: Context, options: ClientOptions, early: Mapping[str, Any], owners: Sequence[Any] = ()
    ) -> None:
        self.phase = phase
        self.context = context
        self.layers = [options]
        self.memory = take_memory(context)
        self.early = dict(early)
        self.problems: list[str] = []
        self.seconds = 0.0
        self.steps: int | None = None
        self._loop: Loop | None = None
        self._uses: list[Use] = []
        self._owners = owners

    def __enter__(self) -> "RecordedCall":
        return self

    def __exit__(self, *_: object) -> None:
        with guarded("keep this client's state"):
            put_memory(self.context, self.memory)

    @property
    def id(self) -> str | None:
        return privacy.client_id(self.layers, self.context.node_config)

    @property
    def id_to_tag(self) -> str | None:
        """The id for an error's text, which is left alone once the server has had a report."""
        return None if self.memory.reported else self.id

    def protect(self, protection: str | None) -> None:
        """Note a privacy mechanism. The first one holds for the rest of the run."""
        self.memory.protection = self.memory.protection or protection

    def declare(self, fields: Mapping[str, Any], problems: list[str]) -> None:
        self.protect(protections.on_stack())
        self.memory.declared.update(fields)
        self.problems += problems

    def join(self, layer: ClientOptions, early: Mapping[str, Any]) -> None:
        """Take in a wrapper further in, which makes no call of its own."""
        self.layers.append(layer)
        self.early.update(early)

    def run(self, work: Callable[[], T]) -> T:
        """Run the app's code. Its result and its exceptions pass through."""
        with ExitStack() as stack:
            stack.callback(current_call.reset, current_call.set(self))
            if self.phase in _PHASES:
                with guarded("watch the training loop"):
                    self._loop = Loop(self.phase)
                    stack.enter_context(watching(self._loop))
                    stack.enter_context(listening(self._uses))
            started = time.perf_counter()
            try:
                return work()
            except Exception as error:
                tagged = error
                with guarded("name the client in its error"):
                    if self.id_to_tag is not None:
                        tagged = wire.tagged_exception(error, self.id_to_tag)
                if tagged is error:
                    raise
                raise tagged from error
            finally:
                self.seconds = time.perf_counter() - started

    def report(
        self, sent: Mapping[str, Model], returned: Mapping[str, Model], weight: Any = None, failed: bool = False
    ) -> str:
        """The JSON text for the server."""
        report: dict[str, Any] = {"id": self.id}
        if self.phase in _PHASES:
            protection = self._protection()
            policy = privacy.resolve(self.layers, self.context.node_config, protection is not None)
            inferred = self._inferred(policy.label_key, weight)
            report.update(seconds=self.seconds, failed=failed)
            if protection is not None:
                report["protected"] = True
            if not failed:
                report["steps"] = inferred.steps if self.steps is None else self.steps
                if self.phase == "train" and policy.update_norms:
                    with guarded("measure the update"):
                        report["update_norm"] = update_norm(sent, returned)
                with guarded("describe this client"):
                    report["profile"] = self._profile(inferred, policy)
                    if all(layer.announce for layer in self.layers):
                        self._announce(report, policy, inferred, protection)
                self.memory.trained |= self.phase == "train"
        self.memory.reported = True
        return json.dumps(report)

    def _protection(self) -> str | None:
        if self._loop is not None:
            self.protect(self._loop.protection)
        # Only training shows whether Opacus is really used, and an evaluation may come first.
        undecided = self._owners and self.phase == "evaluate" and not (self.memory.trained or self.memory.protection)
        return protections.OPACUS if undecided and protections.may_use_opacus(self._owners) else self.memory.protection

    def _inferred(self, label_key: str | None, weight: Any) -> Inferred:
        inferred = self._inferred_from_pytorch(label_key, weight)
        if self._uses:
            with guarded("infer values from the framework's calls"):
                return infer(self.phase, self._uses, weight, inferred)
        return inferred

    def _inferred_from_pytorch(self, label_key: str | None, weight: Any) -> Inferred:
        if self._loop is not None:
            with guarded("infer values from the training loop"):
                if self.phase == "evaluate":
                    return infer_evaluation(self._loop, label_key, self.memory.training_labels, weight)
                self.memory.training_labels = {}
                return infer_training(self._loop, label_key, self.memory.training_labels)
        return Inferred()

    def _profile(self, inferred: Inferred, policy: Policy) -> dict[str, Any]:
        profile = true_profile(self.phase, self.early | self.memory.declared, inferred)
        for name in LABEL_FIELDS:
            if name in profile or name == _counts_field(self.phase):
                privacy.release(profile, name, policy, self.memory.noised)
        return profile

    def _announce(self, report: Mapping[str, Any], policy: Policy, inferred: Inferred, protection: str | None) -> None:
        """Log what is wrong, unknown, sent and counted, unless this client has said so before."""
        warnings = [policy.problem, *self.problems]
        lines = [*warnings, _what_is_unknown(self.phase, report["profile"], inferred.why_no_labels)]
        lines.append(_what_is_sent(self.phase, report, policy, protection))
        is_declared = _counts_field(self.phase) in self.early | self.memory.declared
        if policy.labels != "none" and inferred.label_column and not is_declared:
            lines.append(
                f"The {_PHASES[self.phase]} labels are counted from {inferred.label_column} of each batch. "
                "If they are elsewhere, set tracekit-label-key in the node config."
            )
        prefix = "" if report["id"] is None else f"Client {report['id']}: "
        for line in lines:
            if line and line not in self.memory.said:
                self.memory.said.append(line)
                say(prefix + line, logging.WARNING if line in warnings else logging.INFO)


def true_profile(phase: str, declared: Mapping[str, Any], inferred: Inferred) -> dict[str, Any]:
    """The profile before any privacy level applies. Declared values win over inferred ones."""
    values = {**inferred.values, **declared}
    origins = dict.fromkeys(inferred.values, "inferred") | dict.fromkeys(inferred.partial, "partial")
    origins |= dict.fromkeys(declared, "declared")
    for counts, volume in LABEL_FIELDS.items():
        if counts not in values:
            continue
        total = sum(values[counts].values())
        if counts in declared and total >= declared.get(volume, 0):
            values[volume] = total
            origins[volume] = "declared"
        elif total < values[volume]:
            origins[counts] = "partial"
        elif total > values[volume]:
            del values[counts]  # They were counted on something other than the declared volume.
    profile: dict[str, Any] = {"origins": {}}
    for name, value in values.items():
        if phase == "evaluate" and not name.startswith("eval_"):
            continue
        if name.startswith(CUSTOM):
            profile.setdefault("custom", {})[name.removeprefix(CUSTOM)] = value
        else:
            profile[name] = value
            profile["origins"][name] = origins[name]
    return profile


def _counts_field(phase: str) -> str:
    return "label_counts" if phase == "train" else "eval_label_counts"


def _what_is_sent(phase: str, report: Mapping[str, Any], policy: Policy, protection: str | None) -> str:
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
    text = f"After {_PHASES[phase]} this node sends: {', '.join(names)}."
    if policy.labels != "none":
        return f"{text} To send less, set tracekit-labels in the node config to noised, distinct or none."
    if protection is None:
        return f"{text} It sends nothing about labels."
    return (
        f"{text} It sends nothing about labels (the app uses {protection}). To send them anyway, pass "
        '`labels="exact"` to the client\'s record(), or `--labels exact` to `tracekit record`.'
    )


def _what_is_unknown(phase: str, profile: Mapping[str, Any], why_no_labels: str | None) -> str | None:
    wanted = {keyword: row.field or keyword for keyword, row in KEYWORDS.items() if row.asked_for == phase}
    missing = [keyword for keyword, name in wanted.items() if name not in profile["origins"]]
    if not missing:
        return None
    reason = f" ({why_no_labels})" if why_no_labels and missing[-1].endswith("labels") else ""
    call = ", ".join(f"{keyword}=..." for keyword in missing)
    return (
        f"Unknown, and recorded as such: {', '.join(missing)}{reason}. "
        f"Supply what applies with tracekit_flower.declare({call}) in the {_PHASES[phase]} code."
    )
