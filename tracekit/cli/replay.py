"""`tracekit replay`: rebuild a trace's factors in a Flower simulation."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracekit.cli import options as o
from tracekit.cli.console import AsJson, Force, heading, line, out, plain, print_json, round_progress, table
from tracekit.files import output_path
from tracekit.units import measured
from tracekit.wording import counted, duration

if TYPE_CHECKING:
    from tracekit.format.trace import Trace
    from tracekit_flower.replays.server import Served
    from tracekit_flower.replays.workload import Forecast

_OWN = ("trace", "output", "dry_run", "force", "as_json")


def command(
    trace: Annotated[Path, typer.Argument(help="The trace to replay.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="The replay's trace. Default: replay.h5.")
    ] = None,
    only: o.Only = None,
    exclude: o.Except = None,
    labels: o.Labels = None,
    label_map: o.LabelMap = None,
    batch_size: o.BatchSize = None,
    epochs: o.Epochs = None,
    fraction: o.Fraction = None,
    scale: o.Scale = 1.0,
    clients: o.Clients = None,
    deadline: o.Deadline = None,
    timing_from: o.TimingFrom = None,
    rounds: o.Rounds = None,
    seed: o.Seed = None,
    model_seed: o.ModelSeed = None,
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
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only plan, and try whether an app will follow.")] = False,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Rebuild the chosen factors of a trace in a Flower simulation, and compare the result with it."""
    settings = {name: value for name, value in locals().items() if name not in _OWN}
    from tracekit.format import load

    path, source = output_path(output, "replay.h5", force=force, inputs=[trace]), load(trace)
    from tracekit_flower.replays.run import Output, run_replay
    from tracekit_flower.replays.settings import Settings

    given = Settings(**settings)
    target = Output.checked(path, force, trace, given) if output else Output.writable(Path("replay.h5"))
    with round_progress() as progress:
        served = run_replay(source, given, target, dry_run=dry_run, **progress)
    print_outcome(source, served, path, as_json=as_json, trained=not dry_run)


def print_outcome(source: "Trace", served: "Served", asked: Path, *, as_json: bool, trained: bool = True) -> None:
    """What a finished replay or deployment came to, beside the trace that it was built from."""
    from tracekit.cli.diff import print_curves
    from tracekit.comparison import diff
    from tracekit.statistics.fleet import label_skew, mixes_of
    from tracekit.statistics.metrics import unit_of

    assert served.path is not None
    result, path = served.trace, asked.with_name(served.path.name)
    run, found = result.run, diff(source, result) if source.curves and result.curves else None
    clock = result.round_table.numbers("simulated_seconds")
    simulated = float(clock.values[clock.mask].sum()) if clock.mask.any() else None
    skews = {"trace": label_skew(source), "result": label_skew(result)}
    last = {name: float(curve.values[-1]) for name, curve in result.curves.items()}
    if as_json:
        fields = run.model_dump(include={"factors", "unverified_factors", "workload", "dataset", "seed", "model_seed"})
        figures = {"label_skew": skews, "simulated_seconds": simulated, "last": last}
        fields["differences"] = served.differences
        if served.forecasts is not None:
            fields["app_factors"] = [vars(forecast) for forecast in served.forecasts]
        print_json({"output": str(path), **fields, **figures, "diff": found and found.to_dict()})
        return
    out.print(f"Wrote {plain(path)}.", soft_wrap=True)
    if trained and run.factors is not None:
        unverified = f" Unverified: {', '.join(run.unverified_factors)}." if run.unverified_factors else ""
        line(f"Factors applied and verified: {', '.join(run.factors) or 'none'}.{unverified}")
    for sentence in served.differences if trained else ():
        line(sentence, "yellow")
    if idle := int((~result.client_table.columns["volume"].mask).sum()):
        line(f"The values of {counted(idle, 'client')} that never trained, or did not report them, are unknown in it.")
    elif None not in skews.values():
        about = ["about " if mixes_of(each).estimated else "" for each in (result, source)]
        line(f"Label skew: {about[0]}{skews['result']:.3f}, against the trace's {about[1]}{skews['trace']:.3f}.")
    if simulated is not None:
        line(f"Time on the simulated clock: {duration(simulated)}.")
    if found and found.metrics:
        print_curves(found, names=("trace", run.source))
    elif last:
        values = (
            f"{name} {measured(value, unit_of(name, result.curves[name].values))}" for name, value in last.items()
        )
        line(f"Last values: {', '.join(values)}.")
    if served.forecasts:
        _print_forecasts(served.forecasts)


def _print_forecasts(forecasts: "Sequence[Forecast]") -> None:
    heading("Will the app follow?")
    table(("Factor", "Result", "By"), [(each.factor, each.result, each.means or "") for each in forecasts], (0, 1, 2))
    factors: dict[str, list[str]] = {}
    for forecast in forecasts:
        if forecast.advice:
            factors.setdefault(forecast.advice, []).append(forecast.factor)
    if factors:
        heading("What to change")
    for advice, names in factors.items():
        for text in f"{', '.join(names)}: {advice}".splitlines():
            line(text)
