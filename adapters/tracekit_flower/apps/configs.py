"""The run config and node config that each part of the app is given."""

import copy
import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import Context, Message

from tracekit.errors import TracekitError
from tracekit.planning.assignments import Assignment
from tracekit_flower.apps.keys import BATCH_SIZE, EPOCHS, PARTITIONS, PROXIMAL_MU, ROUNDS, Keys
from tracekit_flower.apps.nodes import NodeConfigs, partition_ids
from tracekit_flower.apps.project import Project
from tracekit_flower.overrides import Config


@dataclass(frozen=True)
class Configs:
    defaults: Config
    overrides: Config
    nodes: NodeConfigs
    ids: Sequence[str]
    partitions: Sequence[int]
    batch_size: Keys
    epochs: Keys
    rounds: int | None = None

    def run_config(self, alone: bool = False) -> Config:
        """`alone` is for a client that is to load all the data, as the only one of its fleet."""
        config = dict(self.defaults)
        PARTITIONS.set(config, 1 if alone else len(self.ids))
        config |= self.overrides
        if self.rounds is not None:
            ROUNDS.set(config, self.rounds)
        return config

    def additions(self, client: int) -> Config:
        return self.nodes.of(self.ids[client], self.partitions[client])

    def context(self, given: Context, client: int, alone: bool) -> Context:
        """A copy of `given` with the same state, since Flower's runtime forbids changing a run config."""
        context = copy.copy(given)
        partition, count = (0, 1) if alone else (self.partitions[client], len(self.ids))
        context.node_config = {"partition-id": partition, "num-partitions": count} | self.additions(client)
        context.node_config["tracekit-id"] = self.ids[client]
        context.run_config = self.run_config(alone)
        return context

    def assign(self, assignment: Assignment, message: Message, context: Context) -> None:
        """Put the batch size and the epochs wherever the app may look for them."""
        for keys, value in ((self.batch_size, assignment.batch_size), (self.epochs, assignment.epochs)):
            if keys.named:
                context.run_config.setdefault(keys.named, value)
            for config in _configs_of(message, context):
                keys.set(config, value)


def make_configs(
    project: Project,
    ids: Sequence[str],
    overrides: Config,
    nodes: NodeConfigs,
    batch_size_key: str | None,
    epochs_key: str | None,
) -> Configs:
    for key in overrides.keys() - project.config.keys():
        close = difflib.get_close_matches(key, project.config, 1)
        hint = f"Did you mean {close[0]}?" if close else f"Its keys: {', '.join(project.config) or 'none'}."
        raise TracekitError(f"--run-config sets {key}, but {project.folder / 'pyproject.toml'} has no such key. {hint}")
    keys = replace(BATCH_SIZE, named=batch_size_key), replace(EPOCHS, named=epochs_key)
    return Configs(project.config, overrides, nodes, list(ids), partition_ids(ids), *keys)


def _configs_of(message: Message, context: Context) -> list[Any]:
    return [context.run_config, context.node_config, *message.content.config_records.values()]


def tell_proximal_mu(mu: float, message: Message, context: Context, reads: bool) -> None:
    """Set μ wherever the app may look for it. If it `reads` μ from the message, then some value must be there."""
    records = message.content.config_records
    for config in _configs_of(message, context):
        PROXIMAL_MU.set(config, mu)
    for name, record in records.items() if reads else ():
        if name == "fitins.config" or "server-round" in record:
            record.update({"proximal-mu": mu, "proximal_mu": mu})
