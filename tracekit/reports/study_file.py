"""The parts of a study's `study.json` that its page shows. Figures are in the metric's own unit."""

import math
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from tracekit.errors import TracekitError

STUDY_FILE = "study.json"
Figure = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


class Interval(BaseModel):
    mean: Figure
    low: Figure
    high: Figure
    pairs: int


class Effect(Interval):
    within_noise: bool


class Contrast(Interval):
    a: str | bool | int | float
    b: str | bool | int | float
    scope: str
    detectable: bool
    same_runs: bool = False


class Variation(BaseModel):
    key: str
    comparisons: list[Contrast]


class Best(BaseModel):
    mean: Figure
    std: Figure = math.nan


class Arm(BaseModel):
    title: str
    panel: str | None = None
    runs: list[str]
    mse_of_means: Figure = math.nan
    mse_by_run: Figure = math.nan
    mean_gap: Figure = math.nan
    best: dict[str, Best] = {}


class Reference(BaseModel):
    kind: str
    reason: str | None = None


class Matrix(BaseModel):
    arms: list[str]
    values: list[list[Figure]]


class StudyFile(BaseModel):
    metric: str
    ranking: list[str] = []
    effects: dict[str, Effect] = {}
    reference: Reference | None = None
    arms: dict[str, Arm] = Field(min_length=1)
    mse_matrix: Matrix | None = None
    traces: list[str] = []
    conclusions: list[str] = []
    vary: Variation | None = None

    @model_validator(mode="after")
    def _matrix_fits_the_arms(self) -> Self:
        if matrix := self.mse_matrix:
            square = {len(matrix.values), *map(len, matrix.values)} == {len(matrix.arms)}
            if not square or not set(matrix.arms) <= set(self.arms):
                raise ValueError("mse_matrix does not have a row and a column for each of its arms")
        return self


def read_study(folder: Path) -> StudyFile:
    path = folder / STUDY_FILE
    if not path.is_file():
        raise TracekitError(
            f"{folder} has no {STUDY_FILE}, so it is not a finished study. "
            f"Run `tracekit study` again to finish one, or name traces, as in {folder / '*.h5'}."
        )
    try:
        return StudyFile.model_validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise TracekitError(f"{path} is damaged ({problem}). Run `tracekit study` again to rewrite it.") from None
