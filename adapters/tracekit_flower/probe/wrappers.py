"""Recording each kind of Flower client."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp

from . import declarations, internals, protections, shared, wire
from .calls import Call
from .notes import guarded
from .options import Options
from .updates import Model, models_in


def record_client(app: Any, **options: Any) -> Any:
    """Return a ClientApp, `client_fn`, Client or NumPyClient that works as `app` does, and reports on itself.

    Parameters
    ----------
    labels : "exact", "noised", "distinct" or "none"
        What is sent about labels. By default exact counts, but nothing under SecAgg, a DP mod or Opacus.
    min_count : int
        Suppress label counts below this.
    epsilon : float
        The privacy parameter of noised counts.
    label_list : sequence, or str such as "0,1,2"
        Every possible label. Noised counts need it.
    label_key : str or int
        Where a batch holds its labels: a mapping's key or a tuple's position.
    update_norms : bool
        Whether the norm of the update is kept. By default yes, but not under SecAgg, a DP mod or Opacus.
    client_id : str
        The id of a client that has no node config, as under `start_client`.
    announce : bool
        False keeps the node's log quiet, for simulations.
    """
    checked = Options(**options)
    if isinstance(app, type) or not (callable(app) or isinstance(app, Client | NumPyClient)):
        raise TypeError(f"Cannot record {app!r:.80}: expected a ClientApp, a client_fn, a Client or a NumPyClient.")
    claim = declarations.Claim()
    if isinstance(app, ClientApp):
        return RecordedApp(app, checked, claim.fields)
    if isinstance(app, Client | NumPyClient):
        return _recorded_client(app, checked, claim.fields)
    return RecordedClientFn(app, checked, claim.fields)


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
        layer = Options(client_id=client_id, announce=bool(problems))
        if (outer := shared.current_call.get()) is not None:
            outer.join(replace(layer, announce=True), fields)
            outer.steps = steps
            return reply
        call = Call(internals.phase_of(message), context, [layer], fields)
        try:
            call.seconds, call.steps, call.problems = seconds, steps, problems
            wire.attach(reply, call.report(models_in(message), models_in(reply)))
        finally:
            call.close()
    return reply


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
            app, context = internals.handling() or (None, context)
        owners = (app, internals.unwrapped(self._inner))
        protection = protections.on_stack() or protections.in_app(owners)
        call = Call(phase, context, [self._options], {**standing, **declarations.declared_by(context)}, owners)
        call.protect(protection)
        return call


class RecordedApp(_Recorded, ClientApp):
    """Functions and a lifespan registered on it go to the app inside, so `record` may come before the decorators."""

    def __call__(self, message: Message, context: Context) -> Message:
        call, sent = None, {}
        with guarded("begin recording"):
            sent, protection = models_in(message), internals.protection_in(message)
            if call := self._begin(internals.phase_of(message), context):
                call.protect(protection)
        if call is None:
            return self._handle(message, context)
        try:
            reply = call.run(lambda: self._handle(message, context))
            with guarded("report on this client"):
                if not reply.has_error():
                    wire.attach(reply, call.report(sent, models_in(reply), internals.weight_of(reply)))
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
            client = _recorded_client(client, layer, declared.copy)
        return client


def _recorded_client(client: Any, options: Options, standing: Callable[[], Mapping[str, Any]]) -> Any:
    return (RecordedNumPyClient if isinstance(client, NumPyClient) else RecordedClient)(client, options, standing)


class RecordedClient(_Recorded, Client):
    """The report travels as a metric, because `start_client` and `start_simulation` carry nothing else."""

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
            sent = _models_of(ins)
            call = self._begin(phase, self._own_context, self._inner)
        if call is None:
            return method(ins)
        try:
            result = call.run(lambda: method(ins))
            with guarded("report on this client"):
                report = call.report(sent, _models_of(result), result.num_examples, result.status.code.name != "OK")
                result = replace(result, metrics={**result.metrics, wire.REPORT_KEY: report})
            return result
        finally:
            call.close()


def _models_of(carrier: Any) -> dict[str, Model]:
    tensors = carrier.parameters.tensors if hasattr(carrier, "parameters") else ()
    return {"parameters": {str(position): data for position, data in enumerate(tensors)}}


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
