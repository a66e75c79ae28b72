"""`tracekit synth`."""

from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli.console import Force, out, plain
from tracekit.files import output_path


def command(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The trace to write.", show_default="fleet.h5")
    ] = None,
    clients: Annotated[int, typer.Option(help="How many clients.")] = 20,
    alpha: Annotated[float, typer.Option(help="The Dirichlet parameter. Smaller is more skewed.")] = 0.5,
    samples: Annotated[int, typer.Option(help="Training samples in the whole fleet.")] = 50_000,
    classes: Annotated[int, typer.Option(help="How many labels.")] = 10,
    seed: Annotated[int, typer.Option(help="The same seed gives the same fleet.")] = 0,
    force: Force = False,
) -> None:
    """Make up a fleet: Dirichlet label counts, batch sizes of 16 to 128, and 1 to 7 local epochs."""
    from tracekit.format import save
    from tracekit.synthesis import synth

    output_path(output, "fleet.h5", force=force)  # A taken name is refused before the work.
    trace = synth(clients, alpha, samples, classes, seed)
    path = save(trace, output or "fleet.h5", force, numbered=output is None)
    volumes = trace.client_table.numbers("volume").values
    out.print(
        f"Wrote {plain(path)}: {clients:,} clients with {volumes.min():,} to {volumes.max():,} samples each, "
        f"{samples:,} in all, in {classes:,} classes.",
        soft_wrap=True,
    )
