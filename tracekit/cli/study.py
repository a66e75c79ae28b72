"""`tracekit study`: which factors matter, or which setting wins."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import progress

from tracekit.cli import options as o
from tracekit.cli.console import AsJson, err, out, plain, print_json, say
from tracekit.cli.drawing import heading, line, table
from tracekit.files import claim_folder
from tracekit.wording import duration, measured, rough

if TYPE_CHECKING:
    from tracekit_flower.studies import Progress

_OWN = ("traces", "output", "vary", "as_json")


def _option(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def command(
    traces: Annotated[list[Path], typer.Argument(help="One trace, or several runs of one set-up.")],
    output: Annotated[
        Path | None, _option("The study's folder; name it again to resume. Default: study.", "-o", "--output")
    ] = None,
    seeds: Annotated[int | None, _option("Runs of each arm for each trace. Default: five in all.")] = None,
    metric: Annotated[str | None, _option("The curve to go by. Default: accuracy, central if there is one.")] = None,
    vary: Annotated[
        list[str] | None,
        _option("Compare settings instead, as in strategy=fedavg,fedprox:mu=0.01.", "--vary", metavar="KEY=A,B,..."),
    ] = None,
    arms: Annotated[
        list[str] | None, _option("Run only these, such as blind,algorithm-1,without-labels.", metavar="ARM,...")
    ] = None,
    only: o.Only = None,
    exclude: o.Except = None,
    label_map: o.LabelMap = None,
    batch_size: o.BatchSize = None,
    epochs: o.Epochs = None,
    fraction: o.Fraction = None,
    scale: o.Scale = 1.0,
    clients: o.Clients = None,
    deadline: o.Deadline = None,
    rounds: o.Rounds = None,
    seed: o.Seed = None,
    model: o.Model = None,
    data: o.Data = None,
    strategy: o.Strategy = None,
    run_config: o.RunConfig = None,
    app: o.App = None,
    node_config: o.NodeConfig = None,
    batch_size_key: o.BatchSizeKey = None,
    epochs_key: o.EpochsKey = None,
    allow_write: o.AllowWrite = None,
    workers: o.Workers = None,
    device: o.Device = None,
    engine: o.Engine = "local",
    ray_address: o.RayAddress = None,
    report: Annotated[bool, typer.Option(help="Draw report.html and the figures.")] = True,
    force: Annotated[bool, typer.Option("--force", help="Use a folder that holds other things.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find which factors a simulation of this fleet needs or, with --vary, which setting wins on it."""
    settings = {name: value for name, value in locals().items() if name not in _OWN}
    if vary and len(vary) > 1:
        raise typer.BadParameter("A study varies one setting. Run one study for each.", param_hint="--vary")
    from tracekit_flower.studies import study

    folder = output or claim_folder(Path("study"))
    try:
        with _progress() as show:
            result = study(traces, folder, vary=vary[0] if vary else None, on_progress=show, **settings)
    except KeyboardInterrupt:
        say(f"Stopped. The finished runs are kept: the same command with -o {folder} takes up the rest.", "yellow")
        raise
    finally:
        if output is None and not any(folder.iterdir()):
            folder.rmdir()
    if as_json:
        print_json(result)
        return
    _print(result)
    out.print(f"\nWrote {plain(folder)}: study.json, runs.csv, curves.csv{', report.html' * report}.", soft_wrap=True)


@contextmanager
def _progress() -> Iterator[Callable[["Progress"], None]]:
    """A bar on a terminal, and a line for each finished run in a log file."""
    columns = (progress.BarColumn(), progress.TimeElapsedColumn(), progress.TextColumn("{task.description}"))
    bar = progress.Progress(*columns, console=err, transient=True, disable=not err.is_terminal)
    task, shown = bar.add_task("", visible=False), 0

    def show(state: "Progress") -> None:
        nonlocal shown
        left = f", about {duration(math.ceil(state.seconds_left))} left" if state.seconds_left else ""
        text = f"{state.runs_done:,} of {state.runs:,} runs done{left}"
        bar.update(task, completed=state.rounds_done, total=state.rounds, description=text, visible=state.runs > 0)
        if bar.disable and state.runs_done > shown:
            shown = state.runs_done
            err.print(text)

    with bar:
        yield show


def _print(result: dict[str, Any]) -> None:
    from tracekit.statistics import display_scale
    from tracekit.study.intervals import describe_scope

    metric, arms = result["metric"], result["arms"].values()
    unit = result["unit"]
    scale = display_scale(unit)
    loss = [name for name in result["arms"]["reference"]["best"] if "loss" in name and name != metric][:1]

    def figure(value: float | None, factor: float = 1, digits: int = 3, *, signed: bool = False) -> str:
        return rough(math.nan if value is None else value * factor, digits, signed=signed)

    def best(arm: dict[str, Any], name: str) -> str:
        mean, std = arm["best"][name].values()
        if unit and name == metric:
            return measured(mean, unit) + ("" if std is None else f" ± {std * scale:.2f}")
        return figure(mean) + ("" if std is None else f" ± {figure(std, digits=1)}")

    def effect(mean: float | None, low: float | None, high: float | None, within_noise: bool, **_: int) -> list[str]:
        bounds = "-" if low is None else f"{figure(low, scale**2)} to {figure(high, scale**2)}"
        return [figure(mean, scale**2, signed=True), bounds, "within noise" * (within_noise and low is not None)]

    heading(f"Arms, by {metric}" + " (gap in percentage points, MSE in squared points)" * bool(unit))
    table(
        ["", "best", *(f"best {name.partition('.')[2]}" for name in loss), "gap", "MSE", "by run"],
        (
            [arm["title"], *(best(arm, name) for name in (metric, *loss)), figure(arm["mean_gap"], scale, signed=True)]
            + [figure(arm[key], scale**2) for key in ("mse_of_means", "mse_by_run")]
            for arm in arms
        ),
    )
    line("Measured from the first row. MSE is between mean curves, then run by run.", "dim")
    if effects := result["effects"]:
        heading("What leaving out one factor adds to the MSE")
        table(["", "mean", "95% interval", ""], ([name, *effect(**effects[name])] for name in effects), text=(0, 3))
    findings, reason = list(result["conclusions"]), result["reference"]["reason"]
    if reason and not result["vary"]:
        findings.append(f"The reference is a replay with every factor and a seed of its own, since {reason}.")
    if findings:
        heading("Findings")
    for sentence in findings:
        line(sentence)
    if effects or result["vary"]:
        line(describe_scope(len(result["traces"])), "dim")
