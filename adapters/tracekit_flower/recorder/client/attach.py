"""Making a client report on itself: `record_client`, and a recorded stand-in for each kind of Flower client."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp

from tracekit_flower import compat
from tracekit_flower.recorder import wire
from tracekit_flower.recorder.client import declarations, protections
from tracekit_flower.recorder.client.calls import RecordedCall
from tracekit_flower.recorder.client.log import guarded
from tracekit_flower.recorder.client.privacy import ClientOptions
from tracekit_flower.recorder.updates import legacy_model, models_in

Early = Callable[[], Mapping[str, Any]]
"""Gives what was declared for a client before its message came."""


def record_client(app: Any, **options: Any) -> Any:
    """Return a ClientApp, `client_fn`, Client or NumPyClient that works as `app` does, and reports on itself.

    Parameters
    ----------
    labels : "exact", "noised", "distinct" or "none"
        What is sent about labels. By default exact counts, but nothing under SecAgg or differential privacy.
    min_count : int
        Suppress label counts below this.
    epsilon : float
        The privacy parameter of noised counts.
    label_list : sequence, or str such as "0,1,2"
        Every possible label. Noised counts need it.
    label_key : str or int
        Where a batch holds its labels: a mapping's key or a tuple's position.
    update_norms : bool
        Whether the norm of the update is kept. By default yes, but not under SecAgg or differential privacy.
    client_id : str
        The id of a client that has no node config, as under `start_client`.
    announce : bool
        False keeps the node's log quiet, for simulations.
    """
    checked = ClientOptions(**options)
    if isinstance(app, type) or not (callable(app) or isinstance(app, Client | NumPyClient)):
        raise TypeError(f"Cannot record {app!r:.80}: expected a ClientApp, a client_fn, a Client or a NumPyClient.")
    early = declarations.EarlyDeclarations().fields
    if isinstance(app, ClientApp):
        return RecordedApp(app, checked, early)
    if isinstance(app, Client | NumPyClient):
        return _recorded_client(app, checked, early)
    return RecordedClientFn(app, checked, early)


def attach_report(
    message: Message,
    reply: Message,
    context: Context,
    *,
    seconds: float,
    steps: int | None = None,
    client_id: str | None = None,
    **declared: Any,
) -> Message:
    """Add a report to `reply`, for a caller that trains several clients at once and so cannot be watched.

    The further keywords are those of `declare`. They hold for this reply only.
    """
    with guarded("report on this client"):
        fields, problems = declarations.read(declared)
        layer = ClientOptions(client_id=client_id, announce=bool(problems))
        if outer := declarations.current_call.get():
            outer.join(replace(layer, announce=True), fields)
            outer.steps = steps
            return reply
        with RecordedCall(compat.category_of(message), context, layer, fields) as call:
            call.seconds = seconds
            call.steps = steps
            call.problems = problems
            wire.attach(reply, call.report(models_in(message), models_in(reply)))
    return reply


class _Recorded:
    """Stands in for the app's own object, whose attributes show through."""

    def __init__(self, inner: Any, options: ClientOptions, early: Early) -> None:
        self._inner = inner
        self._options = options
        self._early = early
        self._own_context = _blank_context()

    def __getattr__(self, name: str) -> Any:
        if name == "_inner" or name.startswith("__"):  # Unpickling looks these up before there is an `_inner`.
            raise AttributeError(name)
        return getattr(self._inner, name)

    def _begin(self, phase: str, context: Context, sign: str | None = None, client: Any = None) -> RecordedCall | None:
        """A new call, or None when a wrapper further out is recording already.

        `sign` is the privacy mechanism that the message shows. A client, which Flower shows no context, uses the given
        one only when Flower is not its caller.
        """
        early = {**self._early(), **declarations.declared_by(client)}
        if outer := declarations.current_call.get():
            outer.join(self._options, early)
            return None
        app = self._inner
        if not isinstance(app, ClientApp):
            app, context = compat.handling() or (None, context)
        owners = (app, compat.unwrapped(self._inner))
        protection = protections.on_stack() or protections.in_app(owners)
        protection = protection or protections.in_settings(context.run_config, context.node_config)
        call = RecordedCall(phase, context, self._options, early | declarations.declared_by(context), owners)
        call.protect(protection or sign)
        return call


class RecordedApp(_Recorded, ClientApp):
    """A recorded ClientApp. What is registered on it goes to the app inside, so `record` may precede the decorators."""

    def __call__(self, message: Message, context: Context) -> Message:
        call, sent = None, {}
        with guarded("begin recording"):
            sent = models_in(message)
            sign = compat.protection_in(message) or protections.in_settings(message.content)
            call = self._begin(compat.category_of(message), context, sign)
        if call is None:
            return self._handle(message, context)
        with call:
            reply = call.run(lambda: self._handle(message, context))
            with guarded("report on this client"):
                if not reply.has_error():
                    call.protect(protections.in_settings(reply.content))
                    wire.attach(reply, call.report(sent, models_in(reply), compat.weight_of(reply)))
                elif call.id_to_tag is not None:
                    reply = wire.tagged_reply(message, reply, call.id_to_tag)
            return reply

    def _handle(self, message: Message, context: Context) -> Message:
        if message.metadata.message_type == wire.ID_QUERY:
            return Message(RecordDict(), reply_to=message)
        reply: Message = self._inner(message, context)
        return reply

    def lifespan(self) -> Any:
        return self._inner.lifespan()


class RecordedClientFn(_Recorded):
    """A `client_fn` that makes recorded clients."""

    def __init__(self, inner: Any, options: ClientOptions, early: Early) -> None:
        super().__init__(inner, options, early)
        # Flower reads the signature to decide whether to pass a context or a `cid`.
        functools.update_wrapper(self, inner, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        call, blank = None, _blank_context()
        with guarded("begin recording"):
            call = self._begin("setup", blank)
        if call is None:
            return self._inner(*arguments, **keywords)
        with call:
            client = call.run(lambda: self._inner(*arguments, **keywords))
        declared = call.early
        if call.context is blank:
            # The app called it, not Flower: what was declared belongs to this client, not to the function.
            declared = {**declared, **call.memory.declared}
        for layer in reversed(call.layers):
            client = _recorded_client(client, layer, declared.copy)
        return client


def _recorded_client(client: Any, options: ClientOptions, early: Early) -> Any:
    return (RecordedNumPyClient if isinstance(client, NumPyClient) else RecordedClient)(client, options, early)


class RecordedClient(_Recorded, Client):
    """A recorded Client. It reports in the status, as `start_client` and `start_simulation` carry no more records."""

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
            call = self._begin(phase, self._own_context, protections.in_settings(ins.config), self._inner)
        if call is None:
            return method(ins)
        with call:
            result = call.run(lambda: method(ins))
            with guarded("report on this client"):
                call.protect(protections.in_settings({"metrics": result.metrics}))
                returned = {"parameters": legacy_model(result)}
                report = call.report(sent, returned, result.num_examples, result.status.code.name != "OK")
                status = replace(result.status, message=wire.status_with(result.status.message, report))
                result = replace(result, status=status)
            return result


class RecordedNumPyClient(_Recorded, NumPyClient):
    """A recorded NumPyClient. Flower runs one only through `to_client`, so that is where recording starts."""

    def to_client(self) -> Client:
        client = RecordedClient(self._inner.to_client(), self._options, self._early)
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


def _blank_context() -> Context:
    return Context(run_id=0, node_id=0, node_config={}, state=RecordDict(), run_config={})
