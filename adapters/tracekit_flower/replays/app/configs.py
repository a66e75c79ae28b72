"""The run config, node config and messages that each part of an app is given, with the plan's values in them."""

import copy
import difflib
import json
import re
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from flwr.app import Context, Message

from tracekit.errors import TracekitError
from tracekit.format.trace import Trace
from tracekit.planning.assignments import Assignment
from tracekit.planning.factors import BATCH_SIZE, SCALARS, Scalar
from tracekit.planning.fleet import knows
from tracekit.planning.optimization import FIELDS
from tracekit.schema import Run
from tracekit_flower.config import Config, NodeConfigs, parse_overrides, partition_ids, read_node_configs
from tracekit_flower.project import Component, Project
from tracekit_flower.recorder.server.messages import phase_of
from tracekit_flower.replays.app.keys import PARTITIONS, PROXIMAL_MU, ROUNDS, Keys, keys_of
from tracekit_flower.replays.app.optimization import OptimizationKeys
from tracekit_flower.replays.settings import Settings

Scaling = Literal["when made", "in steps"]


@dataclass(frozen=True)
class RateMeans:
    """How a client gets its multiple of the app's learning rate."""

    scaling: Scaling | None = None
    """When its PyTorch optimizers are scaled. With None, the rates in its configs are."""
    sent: Mapping[int, float] = field(default_factory=dict)
    """By client, the multiple that the server has already put into the rate that it sends."""


@dataclass(frozen=True)
class Partitioning:
    """What an app's clients are told about their partitions."""

    count: int
    partitions: Sequence[int]
    """Each client's."""
    fewest: int = 1
    """A client that is to load all the data runs as the first of this many. Some apps insist on their number."""
    alone: bool = False
    """Whether every client must do that."""
    separate: bool = False
    """Whether each partition has data of its own, and is no slice of one data set."""


@dataclass(frozen=True)
class Configs:
    """An app's configs for one fleet, and the keys in them that a replay sets."""

    defaults: Config
    overrides: Config
    nodes: NodeConfigs
    ids: Sequence[str]
    partitions: Sequence[int]
    split: Partitioning
    keys: Mapping[Scalar, Keys]
    """Where the app has each scalar factor."""
    round_keys: Keys
    fleet_keys: Keys
    kept: tuple[Scalar, ...]
    """The scalar factors that the app keeps as it has them."""
    recorded: tuple[str, ...]
    """The fields "optimizer" and "accumulation", if the trace has them."""
    optimization: OptimizationKeys = field(default_factory=OptimizationKeys)
    rate_means: RateMeans = field(default_factory=RateMeans)
    rounds: int | None = None

    def run_config(self, fleet: int | None = None) -> Config:
        """The app's run config, for a `fleet` of another size if that is given."""
        config = dict(self.defaults)
        self.fleet_keys.set(config, fleet or len(self.ids))
        config |= self.overrides
        if self.rounds is not None:
            self.round_keys.set(config, self.rounds)
        return config

    def common(self) -> Config:
        """The run config without the keys that a replay sets."""
        config = self.run_config()
        planned = [self.round_keys, self.fleet_keys, *self.replaced().values()]
        replaced = {key for keys in planned for key in keys.among(config)}
        replaced |= self.optimization_keys() - self.overrides.keys()
        return {key: value for key, value in config.items() if key not in replaced}

    def optimization_keys(self) -> set[str]:
        """The keys of the run config that hold a recorded optimizer or accumulation."""
        return {key for name in self.recorded for key in self.optimization.keys_in(self.run_config(), name)}

    def additions(self, client: int) -> Config:
        """What the user adds to the client's node config."""
        return self.nodes.of(self.ids[client], self.partitions[client])

    def data_key(self, client: int) -> str:
        """The same for all clients that draw from the same data."""
        partition = self.split.partitions[client] if self.split.separate else None
        return json.dumps([self.additions(client), partition], sort_keys=True)

    def context(self, given: Context, client: int, alone: bool) -> Context:
        """A copy of `given` with the client's configs. Flower's runtime forbids changing the original's."""
        context = copy.copy(given)
        partition, count = (0, self.split.fewest) if alone else (self.split.partitions[client], self.split.count)
        context.node_config = {"partition-id": partition, "num-partitions": count} | self.additions(client)
        context.node_config["tracekit-id"] = self.ids[client]
        context.run_config = self.run_config(count)
        return context

    def keeping(self, scalar: Scalar) -> "Configs":
        """These configs, but with `scalar` left to the app."""
        return replace(self, kept=(*self.kept, scalar))

    def replaced(self) -> dict[Scalar, Keys]:
        """The scalar factors whose values a replay replaces, with their keys."""
        return {scalar: keys for scalar, keys in self.keys.items() if not (scalar.relative or scalar in self.kept)}

    def values(self, assignment: Assignment) -> dict[str, Any]:
        """The assignment's values by field, without those that the app keeps."""
        return {scalar.field: assignment.values[scalar.field] for scalar in self.replaced()}

    def assign(self, assignment: Assignment, message: Message, context: Context) -> None:
        """Put the assignment's values wherever the app may look for them."""
        for table, config in [("", context.run_config), *training_configs(message)]:
            self.optimization.set(config, assignment, table)
        self.optimization.add_to_node(context.node_config, assignment)
        for scalar, keys in self.keys.items():
            value = assignment.values.get(scalar.field)
            if value is None or scalar in self.kept:
                continue
            if keys.named:
                context.run_config.setdefault(keys.named, value)
            if not scalar.relative:
                _set_everywhere(keys, value, message, context)
            elif not self.rate_means.scaling:
                keys.set(context.run_config, value, times=True)
                keys.set(context.node_config, value, times=True)
                for table, record in training_configs(message):
                    keys.set(record, value / self.rate_means.sent.get(assignment.index, 1), table, times=True)

    def scaled_optimizers(self, assignment: Assignment) -> AbstractContextManager[None]:
        """Inside the block, a PyTorch app with a hard-coded learning rate has the assignment's multiple."""
        if not self.rate_means.scaling:
            return nullcontext()
        from tracekit_torch.steering.rates import scaled_in_steps, scaled_when_made

        scaled = scaled_when_made if self.rate_means.scaling == "when made" else scaled_in_steps
        return scaled(assignment.learning_rate)


def make_configs(
    project: Project, ids: Sequence[str], settings: Settings, trace: Trace, kept: Collection[Scalar]
) -> Configs:
    """The app's configs. If `trace` is a recording of this app, it helps to tell which keys hold what a replay sets."""
    nodes = read_node_configs(settings.node_config, ids)
    overrides = parse_overrides(settings.run_config)
    for key in overrides.keys() - project.config.keys():
        close = difflib.get_close_matches(key, project.config, 1)
        hint = f"Did you mean {close[0]}?" if close else f"Its keys: {', '.join(project.config) or 'none'}."
        raise TracekitError(f"--run-config sets {key}, but {project.folder / 'pyproject.toml'} has no such key. {hint}")
    config = project.config | overrides
    recorded = tuple(name for name in FIELDS if knows(trace, name))
    if not is_recording_of(project, trace.run):
        trace = Trace([])
    named = settings.named_keys()
    return Configs(
        defaults=project.config,
        overrides=overrides,
        nodes=nodes,
        ids=list(ids),
        partitions=partition_ids(ids),
        split=Partitioning(len(ids), partition_ids(ids)),
        keys={each: replace(_scalar_keys(each, project, config, trace), named=named.get(each)) for each in SCALARS},
        round_keys=_round_keys(project, config, trace),
        fleet_keys=PARTITIONS.settled(config, _proven(trace, [len(trace.ids)])),
        kept=tuple(kept),
        recorded=recorded,
    )


def is_recording_of(project: Project, run: Run) -> bool:
    """Whether `run` has the app's name or, since it may be named after its model or not at all, the app's keys."""
    recorded, own = run.config.keys(), project.config.keys()
    has_its_keys = bool(recorded and own) and (recorded <= own or own <= recorded)
    return run.workload == project.name or has_its_keys


def _scalar_keys(scalar: Scalar, project: Project, config: Config, trace: Trace) -> Keys:
    keys = keys_of(scalar)
    column = trace.client_table.numbers(scalar.field)
    proven = _proven(trace, set(column.values[column.mask].tolist()))
    if scalar == BATCH_SIZE and "torch" in project.libraries:
        # A DataLoader gets its batch size anyway, so a number as common as 32 need not vouch for a doubtful key.
        proven = [key for key in proven if keys.among([key])]
    return keys.settled(config, proven)


def _proven(trace: Trace, values: Collection[int]) -> list[str]:
    """The keys that had one of these values in the recorded run."""
    return [key for key, value in trace.run.config.items() if value in values]


def _round_keys(project: Project, config: Config, trace: Trace) -> Keys:
    """The keys of the number of rounds.

    Boosting has rounds too, so a plain `num-rounds` is not the server's if the code or the trace speaks against it.
    """
    numbers = trace.round_table.numbers("round").values
    last = [int(numbers.max())] if trace.run.finished and len(numbers) else []
    proven, wrong = _proven(trace, last), []
    boosts = not project.imports.isdisjoint(("xgboost", "lightgbm", "catboost"))
    for key in filter(ROUNDS.is_plain, config.keys() - proven):
        contradicted = bool(last) and trace.run.config.get(key) is not None
        if _mentions(project, "serverapp", key):
            # A loop of the app's own may have stopped early. A strategy runs all of its rounds.
            speaks_against = contradicted and trace.run.strategy is not None
        else:
            speaks_against = contradicted or boosts or _mentions(project, "clientapp", key)
        if speaks_against:
            wrong.append(key)
    return ROUNDS.settled(config, proven, wrong)


def _mentions(project: Project, component: Component, key: str) -> bool:
    module = project.components[component].partition(":")[0].replace(".", "/")
    files = [project.folder / root / f"{module}{end}" for root in project.roots for end in (".py", "/__init__.py")]
    texts = (file.read_text("utf-8", "replace") for file in files if file.is_file())
    return any(re.search(f"[\"']{re.escape(key)}[\"']", text) for text in texts)


def _set_everywhere(keys: Keys, value: float, message: Message, context: Context) -> None:
    keys.set(context.run_config, value)
    keys.set(context.node_config, value)
    for table, record in training_configs(message):
        keys.set(record, value, table)


def training_configs(message: Message) -> list[tuple[str, MutableMapping[str, Any]]]:
    """A message's configs, each with the table that its keys count as part of."""
    # What a server sends with an evaluation, such as the epochs of fine-tuning, is not about training.
    records = message.content.config_records if phase_of(message) == "train" else {}
    return [
        ("" if len(records) == 1 or name == "fitins.config" or "server-round" in record else name, record)
        for name, record in records.items()
    ]


def tell_proximal_mu(mu: float, message: Message, context: Context, reads: bool) -> None:
    """Set μ wherever the app may look for it. If it `reads` μ from the message, then some value must be there."""
    _set_everywhere(PROXIMAL_MU, mu, message, context)
    for name, record in message.content.config_records.items():
        if reads and (name == "fitins.config" or "server-round" in record):
            record.update({"proximal-mu": mu, "proximal_mu": mu})
