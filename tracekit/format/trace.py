"""A trace in memory: columns underneath, with the schema's models as a view of single rows."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from tracekit.errors import TracekitError, public
from tracekit.format.columns import Choice, Column, Table, expect
from tracekit.format.encoding import encode, shape_of
from tracekit.format.findings import broken, quote
from tracekit.schema import FORMAT_VERSION, Client, Round, Run

M = TypeVar("M", bound=BaseModel)
_BLOCK = 256


class Rows(Sequence[M]):
    """A table's rows as models, each built when it is asked for."""

    def __init__(self, model: type[M], table: Table) -> None:
        self.model, self.table = model, table

    def __len__(self) -> int:
        return len(self.table)

    @overload
    def __getitem__(self, index: int) -> M: ...
    @overload
    def __getitem__(self, index: slice) -> list[M]: ...
    def __getitem__(self, index: int | slice) -> M | list[M]:
        position = range(len(self))[index]
        return [self[i] for i in position] if isinstance(position, range) else self._build(position, position + 1)[0]

    def __iter__(self) -> Iterator[M]:
        for start in range(0, len(self), _BLOCK):
            yield from self._build(start, min(start + _BLOCK, len(self)))

    def __repr__(self) -> str:
        return f"<{len(self)} rows of {self.model.__name__}>"

    def _build(self, start: int, stop: int) -> list[M]:
        return [self.model.model_validate(row, extra="ignore") for row in self.table.read(start, stop)]


class Curve(NamedTuple):
    """A scalar metric over the rounds that have it."""

    rounds: NDArray[np.int64]
    values: NDArray[np.float64]


class Trace:
    """What a run's clients were like, and what happened in its rounds.

    Each part is given as models, as dicts with the models' fields, or as a finished table. `later` holds the
    top-level fields of a later version of the format, as columns of one row.

    >>> trace = Trace([{"id": "a", "volume": 3, "label_counts": {"cat": 2, "dog": 1}}])
    >>> trace.clients[0].label_counts
    {'cat': 2, 'dog': 1}
    """

    @public
    def __init__(
        self,
        clients: Table | Sequence[Client | Mapping[str, Any]],
        rounds: Table | Sequence[Round | Mapping[str, Any]] = (),
        run: Table | Run | Mapping[str, Any] | None = None,
        format_version: str = FORMAT_VERSION,
        later: Mapping[str, Column] | None = None,
    ) -> None:
        self.format_version, self.later = format_version, dict(later or {})
        self.run_table = _table(Run, run if isinstance(run, Table) else [run or {}])
        self.client_table = _table(Client, clients)
        self.round_table = _table(Round, rounds)
        self.found_valid = False  # Set by `rules.checked`, so that a trace that is handed on is checked once.
        self.clients = Rows(Client, self.client_table)
        self.rounds = Rows(Round, self.round_table)

    @cached_property
    def run(self) -> Run:
        return Rows(Run, self.run_table)[0]

    @cached_property
    def ids(self) -> list[str]:
        """The clients' ids, in the trace's order."""
        return self.client_table.text("id").read()

    @property
    def client_round_table(self) -> Table:
        """Every round's client entries, one round after the other."""
        return self.round_table.table("clients")

    @cached_property
    def curves(self) -> dict[str, Curve]:
        """Every scalar round metric, under names such as `central.accuracy`."""
        curves = {}
        numbers = self.round_table.numbers("round").values
        for group in ("central", "train", "evaluate"):
            metrics = self.round_table.table("metrics").maps(group)
            scalars, rounds = expect(metrics.values, Choice).numbers("number"), numbers[metrics.owners]
            entries = np.flatnonzero(scalars.mask)
            entries = entries[np.argsort(metrics.keys.codes[entries], kind="stable")]
            codes, starts = np.unique(metrics.keys.codes[entries], return_index=True)
            for code, rows in zip(codes, np.split(entries, starts[1:]), strict=False):
                curves[f"{group}.{metrics.keys.names[code]}"] = Curve(rounds[rows], scalars.values[rows])
        return curves

    def to_dict(self) -> dict[str, Any]:
        """The whole trace as plain Python values."""
        return {
            "format_version": self.format_version,
            "run": self.run_table.read()[0],
            "clients": self.client_table.read(),
            "rounds": self.round_table.read(),
            **{name: column.read()[0] for name, column in self.later.items()},
        }

    def __eq__(self, other: object) -> bool:
        """Equal in every field, with NaN equal to NaN. `tracekit.diff` is the comparison that ignores clocks."""
        return isinstance(other, Trace) and self._canonical() == other._canonical()

    def __repr__(self) -> str:
        return f"<Trace of {len(self.clients)} clients and {len(self.rounds)} rounds, from {self.run.source}>"

    def _canonical(self) -> str:
        return json.dumps(self.to_dict(), sort_keys=True)


def _table(model: type[BaseModel], rows: Table | Sequence[BaseModel | Mapping[str, Any]]) -> Table:
    if isinstance(rows, Table):
        return rows
    try:
        values = [model.model_validate(row).model_dump() for row in rows]
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join([model.__name__, *map(str, first["loc"])])
        problem = "the format has no such field" if first["type"] == "extra_forbidden" else first["msg"]
        given = reprlib.repr(first["input"])
        raise TracekitError(
            f"{field}: {problem} (given {given}). See help(tracekit.schema.{model.__name__})."
        ) from None
    return expect(encode(shape_of(model), values, lambda row: f"{model.__name__}[{row}]"), Table)


def is_later(version: object) -> bool:
    """Whether `version` is a later minor version of the format, which may add fields. Other major ones are refused."""
    major, minor = map(int, FORMAT_VERSION.split("."))
    match = re.fullmatch(r"([0-9]{1,6})\.([0-9]{1,6})", version) if isinstance(version, str) else None
    if not match or int(match[1]) < major:
        raise broken("version", "format_version", f"is {quote(version)}, which is not a version of the format")
    if int(match[1]) > major:
        raise broken("newer-major", "format_version", f"is {version}, and this tracekit reads only {major}.x")
    return int(match[2]) > minor
