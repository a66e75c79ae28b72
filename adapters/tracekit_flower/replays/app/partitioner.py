"""A Flower Datasets partitioner that deals out a trace's label counts."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError, public
from tracekit.files import PathLike
from tracekit.format import as_trace, from_json
from tracekit.format.trace import Trace
from tracekit.planning import Plan, plan
from tracekit.planning.assignments import Assignment
from tracekit.schema import Phase
from tracekit_flower.config import partition_ids
from tracekit_flower.replays.app.assignment import current_runner, planned_values
from tracekit_flower.replays.app.samples import SamplePicker, SampleSet, class_names, make_sample_set

try:
    from flwr_datasets.partitioner import Partitioner
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("TracePartitioner needs Flower Datasets: pip install flwr-datasets") from error

log = logging.getLogger("tracekit")


class TracePartitioner(Partitioner):
    """One partition for each client of a trace, with that client's label counts.

    In a replay it deals out the replay's plan instead, so that `--only`, `--scale` and the rest apply.

    Parameters
    ----------
    trace
        A trace, or the path of one: an `.h5` file, or a JSON export, which is what an app's bundle can carry.
    partition_by
        The column that holds the labels.
    split
        "train" for the clients' training samples, or "evaluate" for their evaluation samples.
    round
        The round whose values are used, for clients whose data changes.
    **options
        Those of `tracekit.plan`, such as `seed`, `scale`, `only`, `clients` and `label_map`.
    """

    follows_replays = True

    @public
    def __init__(
        self,
        trace: Trace | PathLike,
        partition_by: str = "label",
        *,
        split: Phase = "train",
        round: int = 1,
        **options: Any,
    ) -> None:
        super().__init__()
        if split not in ("train", "evaluate"):
            raise TracekitError(f'split is "train" or "evaluate", not {split!r}.')
        self._trace, self._column, self._split, self._round = _read(trace), partition_by, split, round
        self._options = options

    @property
    def num_partitions(self) -> int:
        return int(self._options.get("clients") or len(self._trace.ids))

    def assignment(self, partition_id: int) -> Assignment:
        """The client of this partition: its `id`, and its planned values, such as `epochs`."""
        if partition_id not in self._clients:
            raise TracekitError(
                f"There is no partition {partition_id!r}: the trace has {self.num_partitions:,} clients. "
                f"Run that many nodes, with partition-id from 0 to {self.num_partitions - 1}."
            )
        own = self._plan.assignment(self._clients[partition_id], self._round)
        return replace(own, values={**own.values, **planned_values()})

    def load_partition(self, partition_id: int) -> Any:
        """The samples of one client."""
        if runner := current_runner():
            indices = runner.pick({self._split: self._samples}, explicit=False).get(self._split)
        else:
            indices = self._picker.indices(getattr(self.assignment(partition_id), self._split))
        return self.dataset if indices is None else self.dataset.select(indices)

    @cached_property
    def _samples(self) -> SampleSet:
        if self._column not in self.dataset.column_names:
            raise TracekitError(
                f"The data set has no column {self._column!r}. "
                f"Pass one of {', '.join(self.dataset.column_names)} as partition_by."
            )
        labels = self.dataset.with_format("arrow", columns=[self._column])[:][self._column].to_numpy()
        samples = make_sample_set(len(labels), labels, getattr(self.dataset.features[self._column], "names", ()))
        if samples.labels is None:
            raise TracekitError(f"The column {self._column!r} holds no classes. Name another as partition_by.")
        return samples

    @cached_property
    def _plan(self) -> Plan:
        counts = self._samples.counts()
        classes = {name: counts.get(label, 0) for label, name in class_names([self._samples]).items()}
        made = plan(self._trace, classes=(classes, classes), **self._options)
        if self._split == "train" and not current_runner():
            for note in made.notes:
                log.log(logging.WARNING if "used again" in note else logging.INFO, "%s", note)
        return made

    @cached_property
    def _clients(self) -> dict[int, int]:
        return {partition: client for client, partition in enumerate(partition_ids(self._plan.ids))}

    @cached_property
    def _picker(self) -> SamplePicker:
        return SamplePicker(self._samples, class_names([self._samples]), {}, self._plan.seed)


def _read(trace: Trace | PathLike) -> Trace:
    if isinstance(trace, Trace):
        return trace
    if not Path(trace).is_file():
        raise TracekitError(
            f"There is no trace at {Path(trace).absolute()}. `flwr run` leaves .h5 files out of an app: put a JSON "
            "export (`tracekit export --format json`) in the app's package, and find it with Path(__file__).parent."
        )
    if Path(trace).suffix.lower() == ".json":
        return from_json(Path(trace).read_bytes())
    return as_trace(trace)
