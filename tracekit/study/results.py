"""`study.json`: the one model that writes it, and that reads it for the terminal and the report.

Figures are in the metric's own unit. One that could not be made is NaN here and null in the file. A field has a
default only if early studies lack it.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from tracekit.errors import TracekitError
from tracekit.units import Unit, points, squared_points
from tracekit.wording import rough

STUDY_FILE = "study.json"
LEAST_PAIRS = 3
Number = Annotated[
    float,
    BeforeValidator(lambda value: math.nan if value is None else value),
    PlainSerializer(lambda value: value if math.isfinite(value) else None),
]


class Interval(BaseModel):
    """The mean of paired differences and its 95% interval. The bounds are NaN with too few pairs to tell."""

    mean: Number
    low: Number
    high: Number
    pairs: int
    traces: int | None = None
    """How many traces those pairs are of."""

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def all_zero(self) -> bool:
        return self.low == self.high == 0


class Effect(Interval):
    """How much the MSE to the reference grows when one factor is left out."""

    within_noise: bool


class _Compared(BaseModel, coerce_numbers_to_str=True):
    """A base of its own, so that these keys come first in the file."""

    a: str
    b: str
    scope: str


class Contrast(Interval, _Compared):
    """The setting `b` minus the setting `a`, "overall" or for the "worst client"."""

    detectable: bool
    same_runs: bool = False
    """Whether the two had the very same curves in every pair, so that the setting changed nothing."""


class VariedSetting(BaseModel, coerce_numbers_to_str=True):
    key: str
    values: list[str]
    comparisons: list[Contrast]


class Best(BaseModel):
    """A metric's best value, over an arm's runs."""

    mean: Number
    std: Number


class ArmResult(BaseModel):
    title: str
    panel: str | None
    runs: list[str]
    mse_of_means: Number
    mse_by_run: Number
    mean_gap: Number
    best: dict[str, Best]

    def distances(self, unit: Unit | None) -> list[str]:
        """The mean gap, the MSE of means and the MSE by run, as cells of a table."""
        mses = (rough(squared_points(mse, unit)) for mse in (self.mse_of_means, self.mse_by_run))
        return [rough(points(self.mean_gap, unit), signed=True), *mses]


class FailedArm(BaseModel):
    """An arm of which a run failed. No figure rests on any of its runs."""

    title: str
    cause: str


class Reference(BaseModel):
    """The first arm: of the kind "trace" if it is the recorded run, else "replay", for a `reason`."""

    kind: str
    reason: str | None


class Matrix(BaseModel):
    """The MSE between each two arms' mean curves."""

    arms: list[str]
    values: list[list[Number]]


class StudyResults(BaseModel):
    """The whole file, whose keys docs/studies.md describes."""

    metric: str
    unit: Unit | None = None
    ranking: list[str]
    effects: dict[str, Effect]
    reference: Reference
    arms: dict[str, ArmResult] = Field(min_length=1)
    mse_matrix: Matrix
    traces: list[str]
    conclusions: list[str]
    vary: VariedSetting | None
    failed: dict[str, FailedArm] = {}

    @model_serializer(mode="wrap")
    def _without_empty_failed(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A resumed study compares the file's bytes with those of an earlier one, which may lack the key."""
        return {key: value for key, value in dump(self).items() if key != "failed" or value}

    @model_validator(mode="after")
    def _matrix_fits_the_arms(self) -> Self:
        matrix = self.mse_matrix
        square = {len(matrix.values), *map(len, matrix.values)} == {len(matrix.arms)}
        if not square or not set(matrix.arms) <= set(self.arms):
            raise ValueError("mse_matrix does not have a row and a column for each of its arms")
        return self

    @property
    def scope(self) -> str:
        """A sentence that says what the intervals are about."""
        count = len(self.traces)
        if count == 1:
            return "The intervals are about this one trace, over the replays' seeds."
        return f"The intervals are about traces like these {count}: each counts once, with the mean over its seeds."


def read_study(folder: Path) -> StudyResults:
    path = folder / STUDY_FILE
    if not path.is_file():
        raise TracekitError(
            f"{folder} has no {STUDY_FILE}, so it is not a finished study. "
            f"Run `tracekit study` again to finish one, or name traces, as in {folder / '*.h5'}."
        )
    try:
        return StudyResults.model_validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise TracekitError(f"{path} is damaged ({problem}). Run `tracekit study` again to rewrite it.") from None
