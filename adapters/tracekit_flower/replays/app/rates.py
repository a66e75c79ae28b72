"""How an app comes by its learning rate, found by a rehearsal, and so how a replay is to multiply that rate."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import median
from typing import Any, cast

from flwr.app import Context, Message
from flwr.serverapp import Grid

from tracekit.errors import TracekitError
from tracekit.planning import Plan
from tracekit.planning.assignments import Assignment
from tracekit.planning.factors import LEARNING_RATE
from tracekit_flower import compat, engines
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.recorder.server.messages import phase_of, read_report
from tracekit_flower.replays import workload
from tracekit_flower.replays.app.client import AppClient, AppClientMaker
from tracekit_flower.replays.app.configs import Configs, RateMeans, Scaling, training_configs
from tracekit_flower.replays.app.loading import DATA_SEED, AppImport
from tracekit_flower.replays.app.rehearsal import FunctionApp, SavedCall, Stopped, has_model, no_appending
from tracekit_flower.replays.app.server import run_server
from tracekit_flower.replays.app.source import SourceCode
from tracekit_flower.replays.grids import Participation
from tracekit_flower.replays.sampling import planned_sampling

_TRIED_MULTIPLES = (0.5, 4.0)


def extreme_turns(plan: Plan) -> list[Assignment]:
    """Of the clients' first turns with anything to train on, those with the lowest and the highest multiple."""
    rounds: dict[int, int] = {}
    for round in range(plan.rounds, 0, -1):
        rounds |= {turn.client: round for turn in plan.turns(round) if turn.status == "ok"}
    turns = [plan.assignment(client, round) for client, round in rounds.items()]
    turns = [turn for turn in turns if turn.epochs and turn.samples("train")]
    turns.sort(key=lambda turn: turn.learning_rate)
    return [turns[0], turns[-1]] if turns else []


def find_means(maker: AppClientMaker, call: SavedCall, turns: Sequence[Assignment]) -> RateMeans | None:
    """How to multiply the app's rate, or None if the two `turns` get different rates anyway. This needs a sandbox."""
    with no_appending(maker.mirror.folder):
        rehearsal = _RateRehearsal(maker, call, turns)
        means = RateMeans(sent=rehearsal.sent_multiples())
        own = rehearsal.rates(means, (1.0, 1.0))
        if not own:
            return means
        if not LEARNING_RATE.agrees(own[0], own[1], 0):
            return None
        scalings: list[Scaling | None] = [None, "when made", "in steps"] if rehearsal.client.loaders else []
        if scalings and SourceCode(maker.project.folder).assigns_item("lr"):  # It may do so after the first step.
            scalings.remove("when made")
        for scaling in scalings:
            tried = replace(means, scaling=scaling)
            found = zip(rehearsal.rates(tried, _TRIED_MULTIPLES) or (0, 0), _TRIED_MULTIPLES, strict=True)
            if all(LEARNING_RATE.agrees(rate, own[0] * multiple, 0) for rate, multiple in found):
                return tried
        return means


class _RateRehearsal:
    """Plays the beginning of some `turns`, each with the server's own message to its client or else with `call`."""

    def __init__(self, maker: AppClientMaker, call: SavedCall, turns: Sequence[Assignment]) -> None:
        self._maker, self._call, self._turns = maker, call, turns
        self._calls: dict[int, SavedCall] = {}
        self._sent: dict[int, float | None] = {}

    @cached_property
    def client(self) -> AppClient:
        return AppClient(self._maker)

    def sent_multiples(self) -> dict[int, float]:
        """By client, the rate that the server sends it over the median one. Empty if it sends all the same."""
        configs = self._maker.configs
        if _rate_in(self._call.unpack()[0], configs) is None:
            return {}
        # A server may well fail when all its clients do.
        with suppress(Stopped, TracekitError):
            engines.run("local", self._serve, partial(FunctionApp, self._handle), len(configs.ids), workers=1)
        rates = {client: rate for client, rate in self._sent.items() if rate}
        if len(set(rates.values())) < 2:
            return {}
        usual = median(rates.values())
        return {client: rate / usual for client, rate in rates.items()}

    def rates(self, means: RateMeans, multiples: Sequence[float]) -> list[float]:
        """The rate with which each turn begins if it is given its multiple by these means. Empty if one is not seen."""
        self.client.maker = replace(self._maker, configs=replace(self._maker.configs, rate_means=means))
        rates = [
            self._first_rate(replace(turn, values={**turn.values, LEARNING_RATE.field: multiple}))
            for turn, multiple in zip(self._turns, multiples, strict=True)
        ]
        return [float(rate) for rate in rates] if all(rates) else []

    def _first_rate(self, turn: Assignment) -> Any:
        """A PyTorch optimizer's rate in its first step, or else the one in the client's report."""
        rates = []

        def stop(optimizer: Any, *args: Any) -> None:
            rates.append(optimizer.param_groups[0].get("lr"))
            raise Stopped

        message, context = self._calls.get(turn.index, self._call).unpack()
        workload.add_assignment(message, turn)
        with suppress(Stopped), ExitStack() as stack:
            if self.client.loaders is not None:
                from torch.optim.optimizer import register_optimizer_step_post_hook

                stack.enter_context(register_optimizer_step_post_hook(stop))
            report = read_report(self.client.handle(message, context))
            rates.append(report.profile.get(LEARNING_RATE.field) if report else None)
        return rates[0]

    def _serve(self, grid: Grid) -> None:
        maker = self._maker
        config = replace(maker.configs, rounds=1).run_config()
        with planned_sampling(cast(Participation, _AllNodes(sorted(grid.get_node_ids())))):
            imported = AppImport(maker.project, maker.mirror)
            run_server(imported, _OneRoundGrid(grid, self._sent), config, 1, DATA_SEED, rehearsal=True)

    def _handle(self, message: Message, context: Context) -> Message:
        """Note each request to train. What comes before is answered, since a server may go by the answers."""
        if not (phase_of(message) and has_model(message)):
            return self.client.handle(message, context)
        if phase_of(message) == "train":
            client = int(context.node_config["partition-id"])
            self._sent[client] = _rate_in(message, self._maker.configs)
            if any(turn.index == client for turn in self._turns):
                self._calls[client] = SavedCall(compat.pack(message), compat.pack_records(context.state))
        return compat.error_reply(message, compat.RAISED, "This round only looks for the learning rates.")


def _rate_in(message: Message, configs: Configs) -> float | None:
    for table, record in training_configs(message):
        named = {f"{table}.{key}".lstrip("."): value for key, value in record.items()}
        for key in configs.keys[LEARNING_RATE].among(named):
            return float(named[key])
    return None


@dataclass
class _AllNodes:
    """Takes the place of a plan's participation, so that a strategy writes to every node."""

    nodes: list[int]

    def pick(self, size: int, during: object, among: object = None) -> list[int]:
        return self.nodes if during else self.nodes[:size]

    def check(self) -> None:
        """Nothing is planned, so nothing can be amiss."""


class _OneRoundGrid(GridWrapper):
    """Stops the server when it goes on after its requests to train, which fill `sent`."""

    def __init__(self, inner: Grid, sent: dict[int, float | None]) -> None:
        super().__init__(inner)
        self._sent, self._nodes = sent, sorted(inner.get_node_ids())

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.inner.push_messages(self._checked(messages))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.inner.send_and_receive(self._checked(messages))

    def _checked(self, messages: Iterable[Message]) -> list[Message]:
        messages, asked = list(messages), {self._nodes[client] for client in list(self._sent)}
        if any(message.metadata.dst_node_id in asked for message in messages):
            raise Stopped
        return messages
