"""Everything that can be said about a replay, as one value."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from tracekit.errors import check_keywords, check_type
from tracekit.files import PathLike
from tracekit.format.trace import Trace
from tracekit.planning.factors import SCALARS, Scalar
from tracekit_flower.config import Overrides, files_named


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `replay`. `None` leaves a choice to the trace."""

    only: str | Sequence[str] | None = None
    """The factors to replay, or "none". The default is every factor that the trace has."""
    exclude: str | Sequence[str] | None = None
    """Factors to leave out."""
    leave: str | Sequence[str] | None = None
    """Factors to leave to the app, as are all those that the trace lacks."""
    rounds: int | None = None
    seed: int | None = None
    """The seed of samples, shuffles and sampling. The default is never the trace's own."""
    model_seed: int | None = None
    """The seed of the initial model. The default is the trace's, if it knows one."""
    fraction: float | None = None
    """The share of clients picked in a round, in place of the recorded participation."""
    batch_size: int | None = None
    """One batch size for all clients."""
    epochs: int | None = None
    """One number of epochs for all clients."""
    scale: float = 1.0
    """What every client's volume is multiplied by."""
    labels: str | None = None
    """Either "exact", or "distinct" for the thesis's Algorithm 1."""
    label_map: str | Mapping[str, str] | None = None
    """The data set's class for each of the trace's labels, or "order"."""
    clients: int | None = None
    """The size of a fleet drawn from the recorded one."""
    deadline: float | None = None
    """Simulated seconds after which a round goes on without its stragglers."""
    timing_from: Trace | PathLike | None = None
    """Another trace, from whose clients of the same ids the speeds are taken."""
    strategy: str | None = None
    """One of Flower's strategies with its options, such as "fedprox:mu=0.1"."""
    model: str | None = None
    """The built-in workload's model: "cnn" or "mlp"."""
    data: PathLike | None = None
    """The built-in workload's data set: a name, a folder or an .npz file."""
    device: str | None = None
    workers: int | None = None
    app: PathLike | None = None
    """The folder of a Flower app to run in place of the built-in workload."""
    run_config: Overrides = None
    node_config: Overrides = None
    batch_size_key: str | None = None
    """The app's run-config key for the batch size, if it is not a usual one."""
    epochs_key: str | None = None
    """The app's run-config key for the epochs, if it is not a usual one."""
    allow_write: PathLike | Sequence[PathLike] | None = None
    """Files and folders that the app may change where they are."""
    engine: str = "local"
    """Either "local", or "flower" for Flower's simulation runtime."""
    ray_address: str | None = None
    """A running Ray cluster, which implies the "flower" engine."""

    def __post_init__(self) -> None:
        for field in fields(self):
            check_type(field.name, getattr(self, field.name), field.type)

    @classmethod
    def of(cls, function: str, keywords: Mapping[str, Any], without: Sequence[str] = ()) -> Self:
        """The settings that `function` was called with. It takes all but those that it goes `without`."""
        check_keywords(function, keywords, [field.name for field in fields(cls) if field.name not in without])
        return cls(**keywords)

    def named_keys(self) -> dict[Scalar, str | None]:
        """The run-config key that the user has named for each scalar factor that has a flag for it."""
        return {scalar: getattr(self, f"{scalar.field}_key") for scalar in SCALARS if scalar.has_flags}

    def allowed_paths(self) -> list[PathLike]:
        given = self.allow_write
        return [given] if isinstance(given, str | os.PathLike) else list(given or ())

    def files_read(self, trace: Trace | PathLike) -> list[PathLike]:
        """The files that a replay of `trace` is told to read."""
        files = [file for file in (trace, self.timing_from, self.data) if not isinstance(file, Trace | None)]
        return [*files, *files_named(self.run_config), *files_named(self.node_config)]
