"""Each client's optimizer and gradient accumulation. They are no factors, but an app may take them from its config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.planning.fleet import Fleet
from tracekit.planning.rounding import Floats

FIELDS = ("optimizer", "accumulation")


@dataclass(frozen=True, eq=False)
class Optimization:
    """The values of each row of a roster, with NaN where there is none."""

    names: Sequence[str]
    optimizers: Floats
    """Positions in `names`."""
    accumulation: Floats

    @classmethod
    def of(cls, fleet: Fleet, *, with_accumulation: bool = True) -> "Optimization":
        """The fleet's values. Accumulation means little without the batch size that it was recorded with."""
        accumulation = np.where(with_accumulation, fleet.values["accumulation"], np.nan)
        return cls(fleet.optimizers, fleet.values["optimizer"], accumulation)

    def is_known(self) -> bool:
        """Whether any row has either value."""
        return not (np.isnan(self.optimizers).all() and np.isnan(self.accumulation).all())

    def column(self, field: str) -> NDArray[Any]:
        """Each row's "optimizer" or "accumulation" as a plain value, or None."""
        if field == "optimizer":
            return np.array([*self.names, None], object)[np.nan_to_num(self.optimizers, nan=-1).astype(np.int64)]
        values: NDArray[Any] = np.nan_to_num(self.accumulation).astype(np.int64).astype(object)
        values[np.isnan(self.accumulation)] = None
        return values

    def at(self, row: int) -> dict[str, Any]:
        """Those values of one row that are known, by field."""
        values: dict[str, Any] = {}
        if not np.isnan(self.optimizers[row]):
            values["optimizer"] = self.names[int(self.optimizers[row])]
        if not np.isnan(self.accumulation[row]):
            values["accumulation"] = int(self.accumulation[row])
        return values
