"""What recorded optimizer steps add to the factor epochs.

A turn has a *cap* if it was a number of steps and not of passes. The cap takes the place of the epochs, and holds
whatever volume and batch size the plan gives the client. With the factor off, a fleet in which every turn was capped
gets the mean cap, and any other fleet gets none.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tracekit.format.columns import Ints, Mask
from tracekit.format.trace import Trace
from tracekit.planning.factors import training_work
from tracekit.planning.fleet import Fleet
from tracekit.planning.participation import OK, Picks
from tracekit.planning.rounding import Floats, medians, nearest


@dataclass(frozen=True, eq=False)
class Caps:
    """The steps of a plan's capped turns, with NaN for the others."""

    usual: Floats
    """For each row of the plan's roster."""
    picks: Picks
    recorded: Floats
    """For each of `picks`. These hold where the plan has that very turn."""
    sources: Ints
    """For each client of the plan, its position in the trace."""

    def of(self, round: int, clients: Ints, rows: Ints) -> Floats:
        """The caps of these clients, which have these rows in that round."""
        span, sources = self.picks.span(round), self.sources[clients]
        if span.start == span.stop:
            return self.usual[rows]
        turns = np.minimum(span.start + np.searchsorted(self.picks.clients[span], sources), span.stop - 1)
        known = (self.picks.clients[turns] == sources) & ~np.isnan(self.recorded[turns])
        return np.where(known, self.recorded[turns], self.usual[rows])


def capped_work(values: Mapping[str, Any], volume: Any, cap: Any) -> Any:
    """`training_work`, with the passes that `cap` comes to in place of the epochs, unless it is None or NaN."""
    if cap is None:
        return training_work(values, volume)
    passes = cap / np.maximum(np.ceil(volume / values["batch_size"]), 1)
    return training_work({**values, "epochs": np.where(np.isnan(cap), values["epochs"], passes)}, volume)


class RecordedSteps:
    """Each training turn's steps, beside the profile that its client had. Unknown values are NaN."""

    def __init__(self, trace: Trace, fleet: Fleet, picks: Picks) -> None:
        self._trace, self._fleet, self._picks = trace, fleet, picks
        steps = trace.client_round_table.numbers("steps").floats()[picks.entries]
        self._turns = np.flatnonzero((picks.statuses == OK) & (steps > 0))
        rows = fleet.roster.rows(picks.clients[self._turns], picks.rounds[self._turns])
        values = fleet.values
        known = (values["epochs"] * values["batch_size"] * values["volume"] > 0) & (values["partial_volume"] == 0)
        self._turns, self._rows = self._turns[known[rows]], rows[known[rows]]
        self._steps, self._epochs = steps[self._turns], self._value("epochs")
        self._accumulation = np.nan_to_num(self._value("accumulation"), nan=1)
        a_pass = self._value("volume") / self._value("batch_size") / self._accumulation
        # A pass may drop its last batch, and the batches that do not fill a last accumulated step.
        self._most, self._fewest = np.ceil(a_pass), np.floor(a_pass)

    def _value(self, name: str) -> Floats:
        return self._fleet.values[name][self._rows]

    def with_epochs_of_one_model(self) -> Fleet:
        """The fleet with the passes of the optimizer whose steps were recorded as its epochs.

        Some traces count the passes of all of a turn's models together. Their steps are always those of fewer passes.
        """
        if not len(self._rows) or not self._value("inferred_epochs").all():
            return self._fleet
        config = self._trace.run.config
        settings = [value for key, value in config.items() if "epoch" in key.lower() and isinstance(value, int)]
        if np.isin(self._epochs, settings).all():
            return self._fleet
        for a_pass in (self._most, np.maximum(self._fewest, 1)):
            epochs = self._steps / a_pass
            fits = (epochs % 1 == 0).all() and (epochs <= self._epochs).all()
            if fits and (self._short().any() or np.isin(epochs, settings).all()):
                usual = self._by_row(epochs)
                corrected = np.where(np.isnan(usual), self._fleet.values["epochs"], usual)
                return replace(self._fleet, values={**self._fleet.values, "epochs": corrected})
        return self._fleet

    def caps(self) -> Floats:
        """The batches that each of the picks trained on, if it was capped."""
        caps = np.full(len(self._picks.clients), np.nan)
        capped = self._capped()
        caps[self._turns[capped]] = (self._steps * self._accumulation)[capped]
        return caps

    def row_values(self) -> dict[str, Floats]:
        """For each row: its usual `cap`, and the `batches` of a pass if its batch size may be their mean size."""
        caps = self.caps()[self._turns]
        batches = self._steps / self._epochs
        is_mean = np.abs(self._value("volume") / batches - self._value("batch_size")) <= 0.5
        is_mean &= (batches % 1 == 0) & np.isnan(caps)
        return {"cap": self._by_row(caps), "batches": self._by_row(np.where(is_mean, batches, np.nan))}

    def mean_cap(self) -> float:
        """The mean of the caps if every turn had one, or else NaN."""
        caps = self.caps()[self._turns]
        return float(nearest(caps.mean())) if len(caps) and not np.isnan(caps).any() else np.nan

    def _short(self) -> Mask:
        return self._steps < self._epochs * self._fewest

    def _capped(self) -> Mask:
        capped = (self._value("partial_epochs") > 0) | (self._short() & (self._value("inferred_epochs") == 0))
        if not capped.any():
            return capped
        # In a fleet with caps, one may also happen to end where a pass does.
        whole = (self._steps == self._epochs * self._most) | (self._steps == self._epochs * self._fewest)
        return capped | ~whole | np.isin(self._steps, self._steps[capped])

    def _by_row(self, values: Floats) -> Floats:
        """The rounded median of each row's known values."""
        known = ~np.isnan(values)
        return np.floor(medians(self._rows[known], values[known], len(self._fleet.roster.owner))[:-1] + 0.5)


def with_steps(trace: Trace, fleet: Fleet, picks: Picks) -> Fleet:
    """`fleet` with what the steps of its training turns show: see `with_epochs_of_one_model` and `row_values`."""
    fleet = RecordedSteps(trace, fleet, picks).with_epochs_of_one_model()
    return replace(fleet, values={**fleet.values, **RecordedSteps(trace, fleet, picks).row_values()})


def plan_caps(trace: Trace, recorded: Fleet, picks: Picks, fleet: Fleet, sources: Ints, *, on: bool) -> Caps | None:
    """The caps of a plan's `fleet`, which is drawn from the `recorded` one. `on` is whether the factor epochs is."""
    usual = fleet.values["cap"]
    if np.isnan(usual).all():
        return None
    steps = RecordedSteps(trace, recorded, picks)
    mean, caps = steps.mean_cap(), steps.caps()
    if on:  # A client that was never seen to train does as all the others did.
        return Caps(np.where(np.isnan(fleet.values["epochs"]), mean, usual), picks, caps, sources)
    return None if np.isnan(mean) else Caps(np.full(len(usual), mean), picks, np.full(len(caps), np.nan), sources)


def recorded_batches(fleet: Fleet, batch_sizes: Floats, volumes: Ints) -> Floats:
    """Each row's `batches`, where the plan keeps its volume and batch size."""
    kept = (batch_sizes == fleet.values["batch_size"]) & (volumes == fleet.values["volume"])
    return np.where(kept, fleet.values["batches"], np.nan)
