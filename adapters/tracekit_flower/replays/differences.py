"""What differs between a recording and its replay, beside the factors: foreseen before the run, and seen after it.

A difference gets the same sentence both times, so that a study can say it once.
"""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.format.columns import Ints, Text
from tracekit.format.trace import Trace
from tracekit.planning import Plan
from tracekit.planning.factors import LEARNING_RATE
from tracekit.planning.fleet import knows, read_fleet
from tracekit.planning.optimization import Optimization
from tracekit.planning.participation import OK, read_picks
from tracekit.wording import listed, squeezed
from tracekit_flower.replays.strategies import how_to_replay

_NOUNS = {"optimizer": "optimizer", "accumulation": "gradient accumulation (batches in a step)"}


@dataclass(frozen=True)
class Handling:
    """What a workload does about one of the clients' recorded values, such as the optimizer."""

    advice: str
    """What to say if that differs from the recording."""
    instead: Mapping[Any, Any] = field(default_factory=dict)
    """For each recorded value that it is known not to follow, what it uses."""


@dataclass(frozen=True)
class Expected:
    """What a workload will run with, as far as that is known before the run."""

    strategy: str | None
    """As a trace names it."""
    config: Mapping[str, Any]
    """The values of the run config that mean what they did in the recording."""
    handling: Mapping[str, Handling]
    """By field of a profile."""
    strategy_options: str | None = None
    """The strategy as for `--strategy`, if the recording's config has its own in that form too."""
    rate_key: str | None = None
    """The key of `config` that holds the learning rate."""


@dataclass(frozen=True)
class Differences:
    """Compares what is `expected` of a workload with a recording that had this `strategy` and this `config`."""

    strategy: str | None
    config: Mapping[str, Any]
    expected: Expected
    rates: Mapping[str, float] = field(default_factory=dict)
    """The recording's `first_rates`, if it may be one of this workload."""

    def before(self, plan: Plan) -> list[str]:
        """The differences that a replay of `plan` is going to have."""
        foreseen = [sentence for name in _NOUNS for sentence in self._foreseen(plan, name)]
        return [*self._of_strategy(self.expected.strategy), *self._of_config(), *foreseen]

    def after(self, plan: Plan, result: Trace) -> list[str]:
        """The differences that the replay had, by its own trace. What that does not show is as foreseen."""
        sentences = [*self._of_strategy(result.run.strategy), *self._of_config()]
        if plan.optimization.is_known():
            sentences += self._seen(plan, result)
        return sentences + self._of_rates(result)

    def _seen(self, plan: Plan, result: Trace) -> list[str]:
        fleet, picks = read_fleet(result), read_picks(result)["train"]
        clients, rounds = picks.clients[picks.statuses == OK], picks.rounds[picks.statuses == OK]
        rows = plan.roster.rows(Text.of(result.ids).positions_in(plan.ids)[clients], rounds)
        planned, stored = np.unique([rows, fleet.roster.rows(clients, rounds)], axis=1)
        sentences = []
        for name in _NOUNS:
            if knows(result, name):
                sentences += self._of_clients(plan, name, planned, Optimization.of(fleet).column(name)[stored])
            else:
                sentences += self._foreseen(plan, name)
        return sentences

    def _foreseen(self, plan: Plan, name: str) -> list[str]:
        instead = self.expected.handling[name].instead
        used = [instead.get(value) for value in plan.optimization.column(name)] if instead else []
        return self._of_clients(plan, name, np.arange(len(used)), np.array(used, object))

    def _of_strategy(self, used: str | None) -> list[str]:
        recorded, options = self.strategy, self.expected.strategy_options
        flag = self.config.get("strategy") if options else None
        if flag and recorded == used:
            recorded, used = flag, options
        if not recorded or not used or same_value(recorded, used):
            return []
        advice = how_to_replay(recorded, self.config, flag)
        return [f"The strategy differs: {recorded} in the recording, {used} in the replay. {advice}"]

    def _of_config(self) -> list[str]:
        used = self.expected.config
        known = {key: value for key, value in self.config.items() if value is not None}
        changed = {key: value for key, value in known.items() if used.get(key, value) != value}
        if not changed:
            return []
        then, now = (" ".join(f"{key}={json.dumps(config[key])}" for key in changed) for config in (changed, used))
        return [
            f"The run config differs: {then} in the recording, {now} in the replay. "
            f"To replay what was recorded, add --run-config {shlex.quote(then)}."
        ]

    def _of_rates(self, result: Trace) -> list[str]:
        """A common ratio of the rates that the run config does not explain, as when they came from node configs."""
        key, config = self.expected.rate_key, self.expected.config
        if not self.rates or (key and self.config.get(key) not in (None, config[key])):
            return []
        ratios = [rate / self.rates[client] for client, rate in first_rates(result).items() if client in self.rates]
        if not ratios or LEARNING_RATE.agrees(ratios[0], 1, 0) or not LEARNING_RATE.agrees(min(ratios), max(ratios), 0):
            return []
        sentence = f"The learning rate differs: in round 1 the replay's were {ratios[0]:.3g} times the recording's."
        if key and isinstance(config[key], int | float):
            sentence += f" To replay what was recorded, add --run-config {key}={config[key] / ratios[0]:.6g}."
        return [sentence]

    def _of_clients(self, plan: Plan, name: str, rows: Ints, used: NDArray[Any]) -> list[str]:
        """One sentence on all those `rows` of the plan that `used` another value of the field `name`."""
        recorded = plan.optimization.column(name)[rows]
        pairs = list(zip(recorded.tolist(), used.tolist(), strict=True))
        unequal = {pair for pair in set(pairs) if None not in pair and not same_value(*pair)}
        if not unequal:
            return []
        clients = plan.roster.clients_among(rows[[pair in unequal for pair in pairs]])
        then, now = (listed(list(map(str, sorted(set(values)))), 4) for values in zip(*unequal, strict=True))
        return [
            f"The {_NOUNS[name]} differs for {clients:,} of {len(plan.ids):,} clients: {then} in the recording, "
            f"{now} in the replay. {self.expected.handling[name].advice}"
        ]


def same_value(a: object, b: object) -> bool:
    """Whether two optimizers' names, or two numbers, are the same but for their spelling."""
    return squeezed(str(a)) == squeezed(str(b))


def of_built_in(trace: Trace, plan: Plan, described: Mapping[str, Any], *, is_own: bool) -> Differences:
    """The differences of the built-in workload. Its config means something to a trace only if that `is_own`."""
    config = {key: value for key, value in described["config"].items() if is_own and key != "fraction-evaluate"}
    options = config.pop("strategy", None)
    advice = "The built-in workload {}. To replay what was recorded, use --app."
    handling = {
        "optimizer": Handling(advice.format("has only SGD"), dict.fromkeys(plan.optimization.names, "SGD")),
        "accumulation": Handling(
            advice.format("takes a step for each batch"), dict.fromkeys(recorded_accumulations(trace), 1)
        ),
    }
    return Differences(trace.run.strategy, trace.run.config, Expected(described["strategy"], config, handling, options))


def first_rates(trace: Trace) -> dict[str, float]:
    """The learning rates above 0 of the clients that trained in round 1."""
    if not knows(trace, LEARNING_RATE.field):
        return {}
    picks = read_picks(trace)["train"]
    clients = picks.clients[(picks.rounds == 1) & (picks.statuses == OK)]
    rates = trace.client_table.numbers(LEARNING_RATE.field).floats()[clients]
    return {trace.ids[client]: rate for client, rate in zip(clients.tolist(), rates.tolist(), strict=True) if rate > 0}


def recorded_accumulations(trace: Trace) -> list[int]:
    """The distinct values that the clients of `trace` had."""
    tables = (trace.client_table, trace.client_table.table("changes"))
    columns = [table.numbers("accumulation") for table in tables]
    return sorted({int(value) for column in columns for value in np.unique(column.values[column.mask])})
