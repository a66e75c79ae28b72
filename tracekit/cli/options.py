"""Options that several commands share. Each has the name of its keyword in `tracekit_flower.replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tracekit.planning.factors import FACTORS


def option(panel: str | None, help: str, *names: str, metavar: str | None = None) -> Any:
    """An option that `--help` lists in the box `panel`, without its default."""
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


_FLEET, _TRAINING, _APP, _MACHINE = "Fleet", "Training", "Your own app", "Where it runs"
_FACTORS = ", ".join(FACTORS)

Only = Annotated[
    list[str] | None, option(_FLEET, f"Replay only these factors: {_FACTORS}; or none.", "--only", metavar="F,...")
]
Except = Annotated[list[str] | None, option(_FLEET, "Leave these factors out.", "--except", metavar="F,...")]
Fraction = Annotated[float | None, option(_FLEET, "Pick this share of the clients at random in each round.")]
BatchSize = Annotated[int | None, option(_FLEET, "Every client's batch size where that factor is off.")]
Epochs = Annotated[int | None, option(_FLEET, "Every client's epochs where that factor is off.")]
Scale = Annotated[float, option(_FLEET, "Multiply every client's volume by this.")]
Labels = Annotated[
    str | None, option(_FLEET, "Exact counts, or the thesis's Algorithm 1.", "--labels", metavar="exact|distinct")
]
LabelMap = Annotated[
    str | None, option(_FLEET, "Which class stands in for each label.", "--label-map", metavar="LABEL=CLASS,...|order")
]
Clients = Annotated[int | None, option(_FLEET, "Draw a fleet of this size from the recorded one.")]
Deadline = Annotated[float | None, option(_FLEET, "Drop clients that take longer on the simulated clock (seconds).")]
TimingFrom = Annotated[Path | None, option(_FLEET, "Take the clients' speeds from this trace.", metavar="TRACE")]

Rounds = Annotated[int | None, option(_TRAINING, "Rounds to run. Default: as many as the trace has.")]
Seed = Annotated[int | None, option(_TRAINING, "Seed of samples, shuffles and sampling. Default: not the trace's.")]
ModelSeed = Annotated[int | None, option(_TRAINING, "Seed of the initial model. Default: the trace's, if known.")]
Model = Annotated[
    str | None, option(_TRAINING, "The built-in model. Default: the trace's, else cnn.", "--model", metavar="cnn|mlp")
]
Data = Annotated[
    str | None,
    option(
        _TRAINING,
        "cifar10, cifar100, mnist, fashion-mnist, synthetic, a folder or an .npz. "
        "Default: the trace's, else synthetic.",
        "--data",
        metavar="NAME|PATH",
    ),
]
Strategy = Annotated[str | None, option(_TRAINING, "One of Flower's strategies, such as fedprox:mu=0.1.")]
RunConfig = Annotated[
    list[str] | None, option(_TRAINING, "Override the run config, as with flwr run.", metavar="'KEY=VALUE ...'")
]

App = Annotated[Path | None, option(_APP, "A Flower app to run in place of the built-in workload.", metavar="DIR")]
Leave = Annotated[
    list[str] | None, option(_APP, "Leave these factors to the app, like those that the trace lacks.", metavar="F,...")
]
NodeConfig = Annotated[list[str] | None, option(_APP, "Set the nodes' config.", metavar="'KEY=VALUE ...'")]
BatchSizeKey = Annotated[str | None, option(_APP, "The app's run-config key for the batch size.", metavar="KEY")]
EpochsKey = Annotated[str | None, option(_APP, "The app's run-config key for the epochs.", metavar="KEY")]
AllowWrite = Annotated[
    list[Path] | None, option(_APP, "Let the app change this file or folder where it is.", metavar="PATH")
]

Workers = Annotated[int | None, option(_MACHINE, "Worker processes. Default: one a core.")]
Device = Annotated[str | None, option(_MACHINE, "Default: cuda if there is a GPU.", "--device", metavar="cpu|cuda")]
Engine = Annotated[
    str, option(_MACHINE, "tracekit's own (the default), or Flower's runtime.", "--engine", metavar="local|flower")
]
RayAddress = Annotated[str | None, option(_MACHINE, "Run on this Ray cluster.", metavar="HOST:PORT")]
