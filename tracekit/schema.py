"""Format 1.0: the one definition of a trace.

The columns, the HDF5 layout, the range checks, the JSON Schema and the field registry all derive from these models.
`None` always means unknown, never 0.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT_VERSION = "1.0"

Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Metric = float | list[float]
Setting = bool | int | Annotated[float, Field(allow_inf_nan=False)] | str

Source = Literal["deployment", "simulation", "replay", "import", "synthetic"]
Phase = Literal["train", "evaluate"]
Status = Literal["ok", "error", "timeout", "lost"]
Origin = Literal["declared", "inferred", "partial", "unverified", "noised", "suppressed", "withheld"]


class Record(BaseModel):
    """An immutable part of a trace."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)


class Run(Record):
    """Where the trace came from."""

    source: Source = "import"
    """What produced the trace."""
    started: str | None = None
    """When the run began, in ISO 8601 with a UTC offset."""
    finished: bool | None = None
    """Whether the run came to its end. False while it runs, and after it was stopped or killed."""
    software: dict[str, str] = {}
    """Versions, by package name."""
    strategy: str | None = None
    """The server's strategy."""
    config: dict[str, Setting | None] = {}
    """The run configuration. A null value was withheld."""
    workload: str | None = None
    """The model or the app that was trained."""
    dataset: str | None = None
    """The name of the data set."""
    seed: Count | None = None
    """The seed of samples, shuffles, augmentation and client sampling."""
    model_seed: Count | None = None
    """The seed of the initial model."""
    parent: str | None = None
    """For a run built from another trace, that trace's fingerprint."""
    factors: list[str] | None = None
    """For a replay, the factors that were applied."""
    unverified_factors: list[str] = []
    """For a replay, factors that were asked for, but whose effect could not be observed."""


class Profile(Record):
    """What a client is like."""

    batch_size: Positive | None = None
    """Samples in a full training batch."""
    epochs: Count | None = None
    """Passes over the training data in a round."""
    accumulation: Positive | None = None
    """Batches in one optimizer step."""
    volume: Count | None = None
    """Training samples."""
    label_counts: dict[str, Count] | None = None
    """Training samples, by label. A label that is left out has none."""
    distinct_labels: Count | None = None
    """How many labels the training data has, for a client that does not give its counts."""
    eval_volume: Count | None = None
    """Evaluation samples."""
    eval_label_counts: dict[str, Count] | None = None
    """Evaluation samples, by label."""
    optimizer: str | None = None
    """The optimizer's name."""
    learning_rate: Amount | None = None
    """The learning rate at the round's first step."""
    epsilon: Amount | None = None
    """The privacy parameter ε of noised label counts."""
    min_count: Positive | None = None
    """The count below which labels were suppressed."""
    custom: dict[str, Setting] = {}
    """Further values that the client declared."""
    origins: dict[str, Origin] = {}
    """How each value was obtained, by field name."""


class Change(Profile):
    """A client's whole profile from some round on. It replaces the earlier one; nothing is inherited."""

    round: Count
    """The first round in which these values hold."""


class Client(Profile):
    """One participant, with the values that hold until its first change."""

    id: str
    """A name that is stable over the run."""
    changes: list[Change] = []
    """Later profiles, by rising round."""


class ClientRound(Record):
    """What one client did in one phase of a round."""

    id: str
    """The client."""
    phase: Phase = "train"
    """What it was asked to do."""
    status: Status = "ok"
    """How that ended."""
    seconds: Amount | None = None
    """Compute time, measured on the client."""
    round_trip_seconds: Amount | None = None
    """Seconds from sending to the reply, measured on the server."""
    simulated_seconds: Amount | None = None
    """The round trip on a replay's simulated clock."""
    bytes_down: Count | None = None
    """Bytes of content sent to the client."""
    bytes_up: Count | None = None
    """Bytes of content in the reply."""
    steps: Count | None = None
    """Optimizer steps taken."""
    update_norm: float | None = Field(default=None, json_schema_extra={"minimum": 0})
    """The L2 norm of the returned model minus the one sent. NaN or infinite when training diverged."""
    weight: Amount | None = None
    """The aggregation weight (Flower's `num-examples`), which need not be the volume."""
    metrics: dict[str, Metric] = {}
    """The client's own metrics, as given."""


class RoundMetrics(Record):
    """The server's metrics of a round, as given."""

    central: dict[str, Metric] = {}
    """From evaluation on the server."""
    train: dict[str, Metric] = {}
    """Aggregated from the clients' training."""
    evaluate: dict[str, Metric] = {}
    """Aggregated from the clients' evaluation."""


class Round(Record):
    """One synchronous round."""

    round: Count
    """Its number. Round 0 is the evaluation before training."""
    start: Amount | None = None
    """Seconds from the start of the run to the start of the round."""
    seconds: Amount | None = None
    """How long the round took."""
    simulated_seconds: Amount | None = None
    """How long the round took on a replay's simulated clock."""
    nodes_online: Count | None = None
    """Nodes connected when the round began."""
    update_norm: float | None = Field(default=None, json_schema_extra={"minimum": 0})
    """The L2 norm of the clients' mean update, weighted by their aggregation weights."""
    metrics: RoundMetrics = Field(default_factory=RoundMetrics)
    """Central and aggregated metrics."""
    clients: list[ClientRound] = []
    """One entry for each client and phase."""


class Document(Record):
    """A whole trace."""

    format_version: str = FORMAT_VERSION
    """Major and minor version of the format."""
    run: Run = Field(default_factory=Run)
    """Where the trace came from."""
    clients: list[Client]
    """The fleet."""
    rounds: list[Round] = []
    """The rounds, by rising number."""
