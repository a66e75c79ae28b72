"""`tracekit report`: plots, in one self-contained page."""

from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli.console import Force, say


def command(
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="TRACE...", help="Traces, of which the first is the reference, or one study's folder."),
    ],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The page.", show_default="report.html")] = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save each figure in this folder, as PNG and PDF.")
    ] = None,
    force: Force = False,
) -> None:
    """Plot traces or a study in one HTML page that needs no other file.

    Give it traces, of which the first is the reference, or the folder of one study.
    """
    from tracekit.reports import report

    page = report(inputs, output, figures=figures, force=force)
    say(f"Wrote {page}" + (f", and the figures in {figures}." if figures else "."))
