"""`tracekit record`."""

from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli.console import Force, plain
from tracekit.cli.options import option

SETTINGS = {"context_settings": {"allow_extra_args": True, "ignore_unknown_options": True}}
_FLOWER, _PRIVACY, _TRACE = "Passed on to flwr run", "What clients send", "What the trace says about the run"


def command(
    context: typer.Context,
    app: Annotated[Path, typer.Argument(metavar="[APP_DIR] [SUPERLINK]", show_default=False)] = Path(),
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The trace. Default: trace.h5.")] = None,
    run_config: Annotated[
        list[str] | None, option(_FLOWER, "Override the app's run config.", "--run-config", "-c", metavar="K=V")
    ] = None,
    federation_config: Annotated[
        list[str] | None, option(_FLOWER, 'Such as "num-supernodes=10".', "--federation-config", metavar="K=V")
    ] = None,
    federation: Annotated[str | None, option(_FLOWER, "The federation to run on.")] = None,
    labels: Annotated[
        str | None,
        option(
            _PRIVACY,
            "exact, noised, distinct or none. Default: exact, but none under SecAgg or differential privacy.",
            "--labels",
            metavar="LEVEL",
        ),
    ] = None,
    min_count: Annotated[int | None, option(_PRIVACY, "Leave out label counts below this.")] = None,
    epsilon: Annotated[float | None, option(_PRIVACY, "The privacy parameter of noised counts.")] = None,
    label_list: Annotated[
        str | None, option(_PRIVACY, "Every possible label, for noised counts.", "--label-list", metavar="A,B,...")
    ] = None,
    label_key: Annotated[str | None, option(_PRIVACY, "The key or position of the labels in a batch.")] = None,
    update_norms: Annotated[
        bool | None,
        option(_PRIVACY, "Each update's norm. Default: yes, but not under SecAgg or differential privacy."),
    ] = None,
    roll_call: Annotated[bool, option(_PRIVACY, "Ask the nodes for their ids before round 1. Default: yes.")] = True,
    keep_config: Annotated[
        list[str] | None,
        option(_TRACE, "Run config keys whose text is kept. Other text is not.", "--keep-config", metavar="KEY,..."),
    ] = None,
    dataset: Annotated[str | None, option(_TRACE, "The data set's name, such as cifar10.")] = None,
    workload: Annotated[str | None, option(_TRACE, "The model's name. Default: the app's.")] = None,
    force: Force = False,
) -> None:
    """Run a Flower app through `flwr run`, recorded, with no edit to it.

    APP_DIR is the app's folder. SUPERLINK, and any option that is not listed here, goes to `flwr run`.

    Nodes need only Flower. The SuperLink's machine needs tracekit, and the trace is written there.
    """
    from tracekit.wording import counted
    from tracekit_flower.recorder.command import record_app, rounds_in

    passed = {"--run-config": run_config, "--federation-config": federation_config}
    arguments = [*context.args, *(["--federation", federation] if federation else [])]
    arguments += [part for flag, values in passed.items() for value in values or () for part in (flag, value)]
    client = {
        "labels": labels,
        "min_count": min_count,
        "epsilon": epsilon,
        "label_list": label_list,
        "label_key": label_key,
        "update_norms": update_norms,
    }
    server = {
        "keep_config": keep_config,
        "dataset": dataset,
        "workload": workload,
        "keep_labels": labels is not None,
        "keep_update_norms": update_norms is True,
        "roll_call": roll_call,
    }
    recording = record_app(app, output, arguments, client=client, server=server, force=force)
    if (trace := recording.trace) is None:
        print(f"The trace is in {plain(recording.path)} on the SuperLink's machine.")
    else:
        rounds = counted(rounds_in(trace), "round")
        print(f"Recorded {rounds} of {counted(len(trace.clients), 'client')} in {plain(recording.path)}.")
