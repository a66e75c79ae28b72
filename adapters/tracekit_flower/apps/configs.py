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
    kept: tuple[str, ...] = ()
    """Which of batch-size and epochs the app keeps as it has them."""
    rounds: int | None = None

    def run_config(self, alone: bool = False) -> Config:
        """`alone` is for a client that is to load all the data, as the only one of its fleet."""
        config = dict(self.defaults)
        PARTITIONS.set(config, 1 if alone else len(self.ids))
        config |= self.overrides
        if self.rounds is not None:
            ROUNDS.set(config, self.rounds)
        return config

    def common(self) -> Config:
        """The run config without the keys that a replay sets."""
        config = self.run_config()
        own = {"batch-size": self.batch_size, "epochs": self.epochs}
        planned = [ROUNDS, PARTITIONS, *(keys for name, keys in own.items() if name not in self.kept)]
        return {key: value for key, value in config.items() if not any(keys.among([key]) for keys in planned)}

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

    def settings(self, assignment: Assignment) -> tuple[int | None, int | None]:
        """The batch size and the epochs, or None where the app keeps its own."""
        return (
            None if "batch-size" in self.kept else assignment.batch_size,
            None if "epochs" in self.kept else assignment.epochs,
        )

    def assign(self, assignment: Assignment, message: Message, context: Context) -> None:
        """Put the batch size and the epochs wherever the app may look for them."""
        for keys, value in zip((self.batch_size, self.epochs), self.settings(assignment), strict=True):
            if value is None:
                continue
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
