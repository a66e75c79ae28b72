"""One recorded call of an app: watching it, and reporting on it."""

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from flwr.app import Context

from tracekit_flower.recorder import wire
from tracekit_flower.recorder.client import announcements, memory, options, privacy, protections, shared
from tracekit_flower.recorder.client.notes import guarded, say
from tracekit_flower.recorder.client.options import Options, Policy
from tracekit_flower.recorder.client.profiles import LABEL_FIELDS, Inferred, assemble
from tracekit_flower.recorder.client.pytorch import Loop, infer, watching
from tracekit_flower.recorder.updates import Model, update_norm

T = TypeVar("T")
PHASES = ("train", "evaluate")


class Call:
    """A client's handling of one message. Wrappers inside the outermost one only add to its `layers`."""

    def __init__(
        self,
        phase: str,
        context: Context,
        layers: list[Options],
        standing: Mapping[str, Any],
        owners: Sequence[Any] = (),
    ) -> None:
        self.phase = phase
        self.context = context
        self.layers = layers
        self.memory = memory.take(context)
        self.standing = dict(standing)
        self.problems: list[str] = []
        self.seconds = 0.0
        self.steps: int | None = None
        self._loop: Loop | None = None
        self._owners = owners

    @property
    def id(self) -> str | None:
        return options.client_id(self.layers, self.context.node_config)

    @property
    def id_to_tag(self) -> str | None:
        """The id for an error's text, which is left alone once the server has had a report."""
        return None if self.memory.introduced else self.id

    def protect(self, protection: str | None) -> None:
        self.memory.protection = self.memory.protection or protection

    def declare(self, fields: Mapping[str, Any], problems: list[str]) -> None:
        self.protect(protections.on_stack())
        self.memory.declared.update(fields)
        self.problems += problems

    def join(self, layer: Options, standing: Mapping[str, Any]) -> None:
        self.layers.append(layer)
        self.standing.update(standing)

    def run(self, work: Callable[[], T]) -> T:
        """Run the app's code. Its result and its exceptions pass through."""
        with ExitStack() as stack:
            stack.callback(shared.current_call.reset, shared.current_call.set(self))
            if self.phase in PHASES:
                with guarded("watch the training loop"):
                    untaught = self.phase == "evaluate" and self.memory.loss is None
                    self._loop = Loop(self.phase, lambda: self._policy().label_key, untaught)
                    stack.enter_context(watching(self._loop))
            started = time.perf_counter()
            try:
                return work()
            except Exception as error:
                tagged = error
                with guarded("name the client in its error"):
                    if (client_id := self.id_to_tag) is not None:
                        tagged = wire.tagged_exception(error, client_id)
                if tagged is error:
                    raise
                raise tagged from error
            finally:
                self.seconds = time.perf_counter() - started

    def close(self) -> None:
        with guarded("keep this client's state"):
            memory.put(self.context, self.memory)

    def report(
        self,
        sent: Mapping[str, Model],
        returned: Mapping[str, Model],
        weight: float | None = None,
        failed: bool = False,
    ) -> str:
        """The JSON text for the server."""
        report: dict[str, Any] = {"id": self.id}
        if self.phase in PHASES:
            inferred = self._inferred(weight)
            policy = self._policy()
            report.update(seconds=self.seconds, failed=failed, private=not policy.update_norms)
            if self._protection() is not None:
                report["protected"] = True
            if not failed:
                report["steps"] = inferred.steps if self.steps is None else self.steps
                if self.phase == "train" and policy.update_norms:
                    with guarded("measure the update"):
                        report["update_norm"] = update_norm(sent, returned)
                with guarded("describe this client"):
                    report["profile"] = self._profile(inferred, policy)
                    if all(layer.announce for layer in self.layers):
                        self._announce(report, policy, inferred)
                self.memory.trained |= self.phase == "train"
        self.memory.introduced = True
        return json.dumps(report)

    def _inferred(self, weight: float | None) -> Inferred:
        if self._loop is not None:
            self.protect(self._loop.protection)
            with guarded("infer values from the training loop"):
                self.memory.loss = self._loop.loss or self.memory.loss
                return infer(self._loop, self.memory.loss, weight)
        return Inferred()

    def _protection(self) -> str | None:
        # Only training shows whether Opacus is really used, and an evaluation may come first.
        undecided = self._owners and self.phase == "evaluate" and not (self.memory.trained or self.memory.protection)
        return protections.OPACUS if undecided and protections.may_use_opacus(self._owners) else self.memory.protection

    def _policy(self) -> Policy:
        return options.resolve(self.layers, self.context.node_config, self._protection() is not None)

    def _declared(self) -> dict[str, Any]:
        return {**self.standing, **self.memory.declared}

    def _profile(self, inferred: Inferred, policy: Policy) -> dict[str, Any]:
        profile = assemble(self.phase, self._declared(), inferred)
        for name in LABEL_FIELDS:
            if name in profile or name.startswith("eval_") == (self.phase == "evaluate"):
                privacy.release(profile, name, policy, self.memory.noised)
        return profile

    def _announce(self, report: Mapping[str, Any], policy: Policy, inferred: Inferred) -> None:
        lines = [(problem, logging.WARNING) for problem in (policy.problem, *self.problems)]
        lines.append(
            (announcements.what_is_unknown(self.phase, report["profile"], inferred.why_no_labels), logging.INFO)
        )
        lines.append((announcements.what_is_sent(self.phase, report, policy, self._protection()), logging.INFO))
        if policy.labels != "none":
            lines.append((announcements.what_is_counted(self.phase, self._declared(), inferred), logging.INFO))
        for text, level in lines:
            if text and text not in self.memory.said:
                self.memory.said.append(text)
                say(text if report["id"] is None else f"Client {report['id']}: {text}", level)
