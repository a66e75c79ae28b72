"""`tracekit gradients`: federated against centralized gradient variance on a fleet."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli import options as o
from tracekit.cli.console import AsJson, heading, line, print_json, round_progress, table
from tracekit.wording import counted, number


def command(
    trace: Annotated[Path, typer.Argument(help="The trace whose fleet to measure.")],
    only: o.Only = None,
    exclude: o.Except = None,
    label_map: o.LabelMap = None,
    fraction: o.Fraction = None,
    scale: o.Scale = 1.0,
    clients: o.Clients = None,
    rounds: o.Rounds = None,
    seed: o.Seed = None,
    model_seed: o.ModelSeed = None,
    model: o.Model = None,
    data: o.Data = None,
    workers: o.Workers = None,
    device: o.Device = None,
    as_json: AsJson = False,
) -> None:
    """Compare federated with centralized gradient variance on TRACE's fleet, after --rounds rounds of replay."""
    settings = {name: value for name, value in locals().items() if name != "as_json"}
    from tracekit_flower import gradients

    with round_progress() as progress:
        found = gradients(**settings, **progress)
    ratio, added = (
        value / found.centralized if found.centralized else math.nan for value in (found.federated, found.participation)
    )
    bound = found.bound
    symbol = "K" if bound == found.clients else "M"
    if as_json:
        ratios = {"ratio": ratio, "std_ratio": math.sqrt(ratio), "participation_ratio": added}
        print_json({**asdict(found), **ratios, "std_bound": math.sqrt(bound)})
        return
    heading(f"Variance of the gradient over {counted(found.samples, 'sample')} on {counted(found.clients, 'client')}")
    table(
        ["", "variance", "times centralized", "bound"],
        [
            ["centralized", number(found.centralized), "1", ""],
            ["federated, all clients", number(found.federated), number(ratio), f"{symbol} = {bound:,}"],
            ["  as a standard deviation", "", number(math.sqrt(ratio)), f"√{symbol} = {number(math.sqrt(bound))}"],
            [f"added by picking {found.picked:,} a round", number(found.participation), number(added), ""],
        ],
    )
    if found.shared_samples:
        shared = counted(found.shared_samples, "sample")
        line(f"The replay holds {shared} more than once, which adds {number(found.covariance)} of covariance.")
    else:
        line("No sample is held twice, so there is no covariance: the ratio is at most 1.")
    if bound > found.clients:
        line(f"Clients repeat samples, so the bound is not K but M, the {bound:,} times that one sample is held.")
    line("Label skew enters through the picking: a round sees only some clients' mixes.", "dim")
