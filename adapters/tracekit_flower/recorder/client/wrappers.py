"""A recorded stand-in for each kind of Flower client."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp

from tracekit_flower import compat
from tracekit_flower.recorder import wire
from tracekit_flower.recorder.client import declarations, protections, shared
from tracekit_flower.recorder.client.calls import Call
from tracekit_flower.recorder.client.notes import guarded
from tracekit_flower.recorder.client.options import Options
from tracekit_flower.recorder.updates import legacy_model, models_in


def _blank_context() -> Context:
    return Context(run_id=0, node_id=0, node_config={}, state=RecordDict(), run_config={})


class _Recorded:
    """Stands in for the app's own object, whose attributes show through."""

    def __init__(self, inner: Any, options: Options, standing: Callable[[], Mapping[str, Any]]) -> None:
        self._inner, self._options, self._standing = inner, options, standing
        self._own_context = _blank_context()

    def __getattr__(self, name: str) -> Any:
        if name == "_inner" or name.startswith("__"):  # Unpickling looks these up before there is an `_inner`.
            raise AttributeError(name)
        return getattr(self._inner, name)

    def _begin(self, phase: str, context: Context, client: Any = None) -> Call | None:
        """A new call, or None when a wrapper further out is recording already.

        A client, which Flower shows no context, uses the given one only when Flower is not its caller.
        """
        standing = {**self._standing(), **declarations.declared_by(client)}
        if (outer := shared.current_call.get()) is not None:
            outer.join(self._options, standing)
            return None
        app = self._inner
        if not isinstance(app, ClientApp):
            app, context = compat.handling() or (None, context)
        owners = (app, compat.unwrapped(self._inner))
        protection = protections.on_stack() or protections.in_app(owners)
        protection = protection or protections.in_settings(context.run_config, context.node_config)
        call = Call(phase, context, [self._options], {**standing, **declarations.declared_by(context)}, owners)
        call.protect(protection)
        return call


class RecordedApp(_Recorded, ClientApp):
    """Functions and a lifespan registered on it go to the app inside, so `record` may come before the decorators."""

    def __call__(self, message: Message, context: Context) -> Message:
        call, sent = None, {}
        with guarded("begin recording"):
            sent = models_in(message)
            protection = compat.protection_in(message) or protections.in_settings(message.content)
            if call := self._begin(compat.phase_of(message), context):
                call.protect(protection)
        if call is None:
            return self._handle(message, context)
        try:
            reply = call.run(lambda: self._handle(message, context))
            with guarded("report on this client"):
                if not reply.has_error():
                    call.protect(protections.in_settings(reply.content))
                    wire.attach(reply, call.report(sent, models_in(reply), compat.weight_of(reply)))
                elif (client_id := call.id_to_tag) is not None:
                    reply = wire.tagged_reply(message, reply, client_id)
            return reply
        finally:
            call.close()

    def _handle(self, message: Message, context: Context) -> Message:
        if message.metadata.message_type == wire.ID_QUERY:
            return Message(RecordDict(), reply_to=message)
        reply: Message = self._inner(message, context)
        return reply

    def lifespan(self) -> Any:
        return self._inner.lifespan()


class RecordedClientFn(_Recorded):
    def __init__(self, inner: Any, options: Options, standing: Callable[[], Mapping[str, Any]]) -> None:
        super().__init__(inner, options, standing)
        # Flower reads the signature to decide whether to pass a context or a `cid`.
        functools.update_wrapper(self, inner, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        call, blank = None, _blank_context()
        with guarded("begin recording"):
            call = self._begin("setup", blank)
        if call is None:
            return self._inner(*arguments, **keywords)
        try:
            client = call.run(lambda: self._inner(*arguments, **keywords))
        finally:
            call.close()
        declared = call.standing
        if call.context is blank:
            # The app called it, not Flower: what was declared belongs to this client, not to the function.
            declared = {**declared, **call.memory.declared}
        for layer in reversed(call.layers):
            client = recorded_client(client, layer, declared.copy)
        return client


def recorded_client(client: Any, options: Options, standing: Callable[[], Mapping[str, Any]]) -> Any:
    return (RecordedNumPyClient if isinstance(client, NumPyClient) else RecordedClient)(client, options, standing)


class RecordedClient(_Recorded, Client):
    """The report travels in the status, because `start_client` and `start_simulation` carry no further records."""

    def get_properties(self, ins: Any) -> Any:
        return self._inner.get_properties(ins)

    def get_parameters(self, ins: Any) -> Any:
        return self._inner.get_parameters(ins)

    def fit(self, ins: Any) -> Any:
        return self._record("train", self._inner.fit, ins)

    def evaluate(self, ins: Any) -> Any:
        return self._record("evaluate", self._inner.evaluate, ins)

    def _record(self, phase: str, method: Callable[[Any], Any], ins: Any) -> Any:
        call, sent = None, {}
        with guarded("begin recording"):
            sent = {"parameters": legacy_model(ins)}
            protection = protections.in_settings(ins.config)
            if call := self._begin(phase, self._own_context, self._inner):
                call.protect(protection)
        if call is None:
            return method(ins)
        try:
            result = call.run(lambda: method(ins))
            with guarded("report on this client"):
                call.protect(protections.in_settings({"metrics": result.metrics}))
                returned = {"parameters": legacy_model(result)}
                report = call.report(sent, returned, result.num_examples, result.status.code.name != "OK")
                status = replace(result.status, message=wire.status_with(result.status.message, report))
                result = replace(result, status=status)
            return result
        finally:
            call.close()


class RecordedNumPyClient(_Recorded, NumPyClient):
    """Flower runs a NumPyClient only through `to_client`, so that is where recording starts."""

    def to_client(self) -> Client:
        client = RecordedClient(self._inner.to_client(), self._options, self._standing)
        client._own_context = self._own_context
        return client

    def get_properties(self, config: Any) -> Any:
        return self._inner.get_properties(config)

    def get_parameters(self, config: Any) -> Any:
        return self._inner.get_parameters(config)

    def fit(self, parameters: Any, config: Any) -> Any:
        return self._inner.fit(parameters, config)

    def evaluate(self, parameters: Any, config: Any) -> Any:
        return self._inner.evaluate(parameters, config)
