"""`tracekit deploy`: run a fleet as a real Flower deployment on this machine."""

from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli import options as o
from tracekit.cli.console import AsJson, Force, round_progress
from tracekit.cli.replay import print_outcome
from tracekit.files import output_path

_OWN = ("fleet", "output", "runtime", "force", "as_json")


def command(
    fleet: Annotated[Path, typer.Argument(help="A trace whose clients to deploy, such as one from `tracekit synth`.")],
    output: Annotated[Path | None, typer.Option("-o", "--output", help="The recording. Default: trace.h5.")] = None,
    runtime: Annotated[
        str,
        typer.Option(
            metavar="superlink|grpc",
            help="A SuperLink and SuperNodes start a process a message, which takes seconds a round. "
            "grpc keeps one process a client, for long runs.",
        ),
    ] = "superlink",
    label_map: o.LabelMap = None,
    fraction: o.Fraction = None,
    scale: o.Scale = 1.0,
    clients: o.Clients = None,
    rounds: o.Rounds = None,
    seed: o.Seed = None,
    model_seed: o.ModelSeed = None,
    model: o.Model = None,
    data: o.Data = None,
    strategy: o.Strategy = None,
    run_config: o.RunConfig = None,
    workers: Annotated[
        int | None, typer.Option(help="Threads for the server's evaluation. Default: one a core.")
    ] = None,
    device: o.Device = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Run a fleet as a real Flower deployment over loopback, one process a client, and record it."""
    settings = {name: value for name, value in locals().items() if name not in _OWN}
    from tracekit.format import load

    path, source = output_path(output, "trace.h5", force=force, inputs=[fleet]), load(fleet)
    from tracekit_flower.replays.run import Output, run_deployment
    from tracekit_flower.replays.settings import Settings

    given = Settings(**settings)
    target = Output.checked(path, force, fleet, given) if output else Output.writable(Path("trace.h5"))
    with round_progress() as progress:
        served = run_deployment(source, given, target, runtime, **progress)
    print_outcome(source, served, path, as_json=as_json)
