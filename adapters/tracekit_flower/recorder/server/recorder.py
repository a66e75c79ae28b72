"""The recorder of one run, and the options that its user has.

What it sees goes to one callable, `emit`, as records: dicts that JSON can hold, and that are never changed afterwards.
Nothing comes back. What is withheld is left out of them, but an app may show its differential privacy only after some
rounds, and then `withhold` asks for what was already sent to be dropped.

==========  ================================  ==========================================================================
`kind`      Other keys                        Meaning
==========  ================================  ==========================================================================
start       run, label_names                  The fields of the trace's `Run`, and the trace's names for reported labels
run         run                               Those fields, once they have changed
clients     renamed, since, reports           New ids by old id, for the rounds from `since` on, or None for a client
                                              that is gone. Then, by id, the profiles that clients have newly reported.
round       round                             The fields of a `Round`. It replaces an earlier one with its number.
late        round, entry                      What has since been learnt of one `ClientRound` of an emitted round
metrics     round, group, metrics             Metrics of an earlier round, which fill in those that it lacks
withhold    what                              Drop the "labels", or the update "norms", that have been emitted
end         ids                               The run is over, and this is the order of its clients
==========  ================================  ==========================================================================
"""

import logging
import platform
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import flwr
from flwr.server import ClientManager
from flwr.serverapp import Grid

from tracekit.patches import patched
from tracekit_flower.recorder.server import values
from tracekit_flower.recorder.server.clients import Clients
from tracekit_flower.recorder.server.grid import RecordingGrid, RecordingProxies
from tracekit_flower.recorder.server.guard import Guard, passing_errors
from tracekit_flower.recorder.server.rounds import Emit, Fields, Rounds
from tracekit_flower.recorder.server.strategies import StrategyWatcher, current_watcher

log = logging.getLogger("tracekit")


@dataclass(frozen=True)
class ServerOptions:
    """The keywords of `record` on a server."""

    keep_config: Collection[str] = ()
    dataset: str | None = None
    workload: str | None = None
    keep_labels: bool = False
    keep_update_norms: bool = False
    roll_call: bool = False

    def describe(self, simulated: bool, config: Mapping[str, Any], app: str | None) -> Fields:
        """The fields of the trace's `Run`, without the strings of `config` that are not to be kept."""
        workload = self.workload or app
        return {
            "source": "simulation" if simulated else "deployment",
            "config": values.settings(config, self.keep_config),
            "dataset": values.text(str(self.dataset)) if self.dataset else None,
            "workload": values.text(str(workload)) if workload else None,
        }


class Recorder:
    """Records the run inside its `with` block, whose messages go through `grid(...)`.

    Parameters
    ----------
    emit
        Takes each record.
    run
        The known fields of the trace's `Run`. The start, the versions and the strategy are added.
    client_ids
        The clients' ids by node id, where they are known in advance. All are listed, in this order.
    label_names
        The trace's name for each label that clients report.
    amend
        Changes a round's fields before they are emitted, which in a loop of the app's own can happen more than once.
    on_round
        Called once with each finished round's fields. Its exceptions, and those of `amend`, reach the app.
    """

    def __init__(
        self,
        emit: Emit,
        run: Fields | None = None,
        *,
        client_ids: Mapping[int, str] | None = None,
        label_names: Mapping[str, str] | None = None,
        amend: Callable[[Fields], Fields] = lambda round: round,
        on_round: Callable[[Fields], object] = lambda round: None,
    ) -> None:
        self._emit, self._label_names = emit, dict(label_names or {})
        self._run = _started(run or {"source": "deployment"})
        self._guard = Guard()
        self._rounds = Rounds(emit, Clients(client_ids or {}), passing_errors(amend), passing_errors(on_round))
        self._watcher = StrategyWatcher(self._rounds, self._guard, self._name_strategy)
        self._patches = ExitStack()
        self._grids: list[RecordingGrid] = []

    def __enter__(self) -> "Recorder":
        self._guard(self._emit, {"kind": "start", "run": self._run, "label_names": self._label_names})
        self._patches.enter_context(self._watcher.watching())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        finished = False
        try:
            if kind is None:
                for grid in self._grids:
                    self._guard(grid.collect_late_names)
                self._guard(self._rounds.conclude)
                finished = True
        finally:
            self._patches.close()
            self.update_run(finished=finished)
            self._guard(self._rounds.emit_clients)
            self._guard(self._emit, {"kind": "end", "ids": [member.name for member in self._rounds.clients.members()]})
            self._guard.closed = True

    def grid(self, inner: Grid, *, roll_call: bool = False) -> Grid:
        """A Grid that works as `inner` does, and is recorded. A `roll_call` asks recorded clients for their ids."""
        grid = RecordingGrid(inner, self._rounds, self._guard, roll_call)
        self._guard(self._patches.enter_context, grid.watch_polls())
        self._rounds.list_nodes = lambda: list(inner.get_node_ids())
        self._grids.append(grid)
        return grid

    def watch_proxies(self, manager: ClientManager) -> None:
        """Record a legacy Server, which calls a proxy for each client that its strategy picks from `manager`."""
        proxies = RecordingProxies(manager, self._rounds, self._guard, self._patches, self.grid)
        self._rounds.list_nodes = proxies.online
        self._watcher.on_instructions = proxies.watch

    def begin_round(self, number: int) -> None:
        """Say that the messages from now on are those of round `number`, whatever they say themselves."""
        self._guard(self._rounds.announce, number)

    def update_run(self, **fields: Any) -> None:
        """Change fields of the trace's `Run`. They are stored with the next round, and at the end."""
        if self._run | fields != self._run:
            self._run = self._run | fields
            self._guard(self._emit, {"kind": "run", "run": self._run})

    def _name_strategy(self, name: str) -> None:
        self.update_run(strategy=self._run.get("strategy") or values.text(name))

    def respect_privacy(self, options: ServerOptions, config: Mapping[str, Any]) -> None:
        """Look for differential privacy in `config`, and in the run from now on.

        Clients may not see that the app adds noise, so what they would have withheld is then left out here.
        """

        def withhold(sign: str) -> None:
            if not options.keep_update_norms:
                self._rounds.withhold_norms()
            if not options.keep_labels:
                self._rounds.withhold_labels()
                log.warning(
                    "The app uses differential privacy, to judge by %s, so by default the trace has no label counts "
                    "and no update norms. To keep them, pass `--labels exact --update-norms` to `tracekit record`; or "
                    'else `labels="exact", update_norms=True` to the client\'s record() and `keep_labels=True, '
                    "keep_update_norms=True` to the server's.",
                    sign,
                )

        self._rounds.on_privacy = withhold
        self._guard(self._rounds.look_for_privacy, config)

    @property
    def has_trained(self) -> bool:
        """Whether any client has trained."""
        return self._rounds.has_trained

    def advise(self) -> None:
        """After the run, log what could not be seen, and how to have it recorded."""
        rounds, members = self._rounds, self._rounds.clients.members()
        if not rounds.has_trained:
            log.warning("No client trained, so the trace says nothing about training.")
        elif not rounds.has_reports:
            log.warning(
                "No client sent a report, so batch sizes, epochs and labels are unknown and volumes are unverified. "
                "To record them, add `app = record(app)` to the ClientApp."
            )
        elif nameless := sum(member.claim is None for member in members):
            log.info(
                "%d of %d clients go by their node id, because they gave no id of their own. A node gives one when it "
                "first answers, if its node config has `tracekit-id` or its record() has `client_id`.",
                nameless,
                len(members),
            )
        if rounds.number and not rounds.has_central_metrics and not self._watcher.saw_strategy:
            log.info("No central metrics were seen. In a loop of your own, pass them to `record_metrics({...})`.")


def _started(run: Fields) -> Fields:
    software = {"python": platform.python_version(), "flwr": flwr.__version__}
    with suppress(PackageNotFoundError):
        software["tracekit"] = version("fl-tracekit")
    if torch := getattr(sys.modules.get("torch"), "__version__", None):
        software["torch"] = str(torch)
    started = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime())
    return run | {"started": started, "finished": False, "software": software}


def record_metrics(metrics: Mapping[str, Any]) -> None:
    """Add central metrics to the round in progress, from a loop that evaluates the model by itself.

    Before the first round they go into round 0. When nothing is being recorded, this does nothing.
    """
    if watcher := current_watcher():
        watcher.guard(watcher.rounds.add_metrics, "central", metrics)
        watcher.guard(watcher.rounds.checkpoint)


class _ToFlower(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("flwr").log(record.levelno, "tracekit: %s", record.getMessage())


@contextmanager
def in_flower_log() -> Iterator[None]:
    """Show tracekit's notes in the run's own log, unless the app has given them a place."""
    with ExitStack() as stack:
        if not log.handlers:
            handler = _ToFlower()
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
            stack.callback(log.setLevel, log.level)
            log.setLevel(log.level or logging.INFO)
            stack.enter_context(patched(log, "propagate", False))
        yield
