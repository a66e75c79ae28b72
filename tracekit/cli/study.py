"""`tracekit study`: which factors matter, or which setting wins."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import progress

from tracekit.cli import options as o
from tracekit.cli.console import AsJson, err, heading, line, out, plain, print_json, say, table
from tracekit.files import claim_folder
from tracekit.units import Unit, measured, points, squared_points
from tracekit.wording import duration, rough

if TYPE_CHECKING:
    from tracekit.study.results import Best, Effect
    from tracekit_flower.studies import Progress

_OWN = ("traces", "output", "vary", "as_json")


def command(
    traces: Annotated[list[Path], typer.Argument(help="One trace, or several runs of one set-up.")],
    output: Annotated[
        Path | None, o.option(None, "The study's folder; name it again to resume. Default: study.", "-o", "--output")
    ] = None,
    seeds: Annotated[int | None, o.option(None, "Runs of each arm for each trace. Default: five in all.")] = None,
    metric: Annotated[
        str | None, o.option(None, "The curve to go by. Default: accuracy, central if there is one.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        o.option(
            None, "Compare settings instead, as in strategy=fedavg,fedprox:mu=0.01.", "--vary", metavar="KEY=A,B,..."
        ),
    ] = None,
    arms: Annotated[
        list[str] | None, o.option(None, "Run only these, such as blind,algorithm-1,without-labels.", metavar="ARM,...")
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
    leave: o.Leave = None,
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
    page = ", report.html" if report else ""
    out.print(f"\nWrote {plain(folder)}: study.json, runs.csv, curves.csv{page}.", soft_wrap=True)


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
    from tracekit.study.results import StudyResults

    study = StudyResults.model_validate(result)
    metric, unit = study.metric, study.unit
    loss = [name for name in study.arms["reference"].best if "loss" in name and name != metric][:1]
    heading(f"Arms, by {metric}" + (" (gap in percentage points, MSE in squared points)" if unit else ""))
    rows = []
    for arm in study.arms.values():
        best = [_best(arm.best[metric], unit), *(_best(arm.best[name], None) for name in loss)]
        rows.append([arm.title, *best, *arm.distances(unit)])
    table(["", "best", *(f"best {name.partition('.')[2]}" for name in loss), "gap", "MSE", "by run"], rows)
    line("Measured from the first row. MSE is between mean curves, then run by run.", "dim")
    if study.effects:
        heading("What leaving out one factor adds to the MSE")
        rows = [[name, *_effect(effect, unit)] for name, effect in study.effects.items()]
        table(["", "mean", "95% interval", ""], rows, text=(0, 3))
    findings, reason = study.conclusions, study.reference.reason
    if reason and not study.vary:
        findings.append(f"The reference is a replay with every factor and a seed of its own, since {reason}.")
    if findings:
        heading("Findings")
    for sentence in findings:
        line(sentence)
    if study.effects or study.vary:
        line(study.scope, "dim")


def _best(best: "Best", unit: Unit | None) -> str:
    if math.isnan(best.mean):
        return "-"
    mean = measured(best.mean, unit) if unit else rough(best.mean)
    deviation = f"{points(best.std, unit):.2f}" if unit else rough(best.std, 1)
    return mean if math.isnan(best.std) else f"{mean} ± {deviation}"


def _effect(effect: "Effect", unit: Unit | None) -> list[str]:
    mean, low, high = (squared_points(value, unit) for value in (effect.mean, effect.low, effect.high))
    if math.isnan(low):
        return [rough(mean, signed=True), "-", ""]
    return [rough(mean, signed=True), f"{rough(low)} to {rough(high)}", "within noise" if effect.within_noise else ""]
