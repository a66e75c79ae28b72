"""The two ways to make a client report on itself."""

from dataclasses import replace
from typing import Any

from flwr.app import Context, Message
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp

from tracekit_flower import compat
from tracekit_flower.recorder import wire
from tracekit_flower.recorder.client import declarations, shared
from tracekit_flower.recorder.client.calls import Call
from tracekit_flower.recorder.client.notes import guarded
from tracekit_flower.recorder.client.options import Options
from tracekit_flower.recorder.client.wrappers import RecordedApp, RecordedClientFn, recorded_client
from tracekit_flower.recorder.updates import models_in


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
    checked = Options(**options)
    if isinstance(app, type) or not (callable(app) or isinstance(app, Client | NumPyClient)):
        raise TypeError(f"Cannot record {app!r:.80}: expected a ClientApp, a client_fn, a Client or a NumPyClient.")
    claim = declarations.Claim()
    if isinstance(app, ClientApp):
        return RecordedApp(app, checked, claim.fields)
    if isinstance(app, Client | NumPyClient):
        return recorded_client(app, checked, claim.fields)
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
        call = Call(compat.phase_of(message), context, [layer], fields)
        try:
            call.seconds, call.steps, call.problems = seconds, steps, problems
            wire.attach(reply, call.report(models_in(message), models_in(reply)))
        finally:
            call.close()
    return reply
