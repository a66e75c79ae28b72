"""`tracekit demo`: the whole story on a bundled trace."""

import logging
from importlib.resources import as_file, files
from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli.console import (
    AsJson,
    Force,
    heading,
    line,
    out,
    plain,
    print_json,
    round_progress,
    say,
    sparkline,
    table,
)
from tracekit.files import output_path
from tracekit.units import measured, points, squared_points
from tracekit.wording import counted, number

_METRIC = "central.accuracy"
_ARMS = {"blind": "none", "labels only": "labels", "everything": "all"}


def command(
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Keep a copy of the bundled trace here.")
    ] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Replay a bundled recording of a real deployment blind, with its labels only, and with everything."""
    from tracekit.comparison.curves import compare_curves
    from tracekit.format import load, save
    from tracekit.statistics import label_skew
    from tracekit_flower import replay

    with as_file(files("tracekit.cli") / "demo.h5") as bundled:
        recorded = load(bundled)
        if output:
            save(recorded, output_path(output, "demo.h5", force=force, inputs=[bundled]), force)
    # Each replay's notes would say the same as the summary below.
    logging.getLogger("tracekit").setLevel(logging.WARNING)
    runs = {"the deployment": recorded}
    for name, only in _ARMS.items():
        say(f"Replaying: {name}")
        with round_progress(lines=False) as progress:
            runs[name] = replay(recorded, only=only, device="cpu", **progress)
    gaps = {name: compare_curves(_METRIC, recorded.curves[_METRIC], run.curves[_METRIC]) for name, run in runs.items()}
    if as_json:
        figures = {
            name: {"label_skew": label_skew(run), "mse": gaps[name].mse, "mean_gap": gaps[name].mean_gap}
            for name, run in runs.items()
        }
        print_json({"metric": _METRIC, "runs": figures})
        return

    size = f"{counted(len(recorded.clients), 'client')}, {counted(recorded.rounds[-1].round, 'round')}"
    heading("How close does a simulation come to the deployment?")
    line(f"Recorded from Flower over loopback: {size}, {recorded.run.workload} on {recorded.run.dataset} data.")
    line("Each replay draws its own samples and shuffles.")
    out.print()
    rows = []
    for name, run in runs.items():
        gap, values = gaps[name], run.curves[_METRIC].values
        row = [name, sparkline(values.tolist()), f"{label_skew(run):.2f}", measured(values[-1], gap.unit)]
        if run is not recorded:
            row.append(number(points(gap.mean_gap or 0, gap.unit), signed=True))
            row.append(number(squared_points(gap.mse or 0, gap.unit)))
        rows.append(row)
    table(["", "accuracy by round", "label skew", "last", "mean gap", "MSE"], rows, text=(0, 1))
    line("The gap is in percentage points, and the MSE in points²; less is closer.", "dim")
    heading("Next")
    if not output:
        line("tracekit demo -o demo.h5               keeps this trace to try commands on")
    else:
        line(f"tracekit show {plain(output)}")
    line("tracekit record APP_DIR -o trace.h5    records your own Flower app")
