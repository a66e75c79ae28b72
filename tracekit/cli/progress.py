"""The progress bar of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from tracekit.cli.console import err, say

if TYPE_CHECKING:
    from tracekit.schema import Round

_LINES = 10


@contextmanager
def round_progress(title: str = "Round", *, lines: bool = True) -> Iterator[dict[str, Any]]:
    """The keywords that make `replay` and `deploy` show their progress. A log file gets a few `lines` for a bar."""
    from tracekit.wording import number

    bar = Progress(
        *(TextColumn(title), MofNCompleteColumn(), BarColumn(), TimeElapsedColumn(), TimeRemainingColumn()),
        TextColumn("{task.description}", markup=False),
        console=err,
        transient=True,
        disable=not err.is_terminal,
    )
    task = bar.add_task("", total=None, visible=False)

    def on_start(prepared: Any) -> None:
        bar.reset(task, total=prepared.plan.rounds, visible=True)

    def on_round(round: "Round") -> None:
        metrics = {**round.metrics.evaluate, **round.metrics.central}
        values = {name: metrics.get(name) for name in ("accuracy", "loss")}
        status = ", ".join(f"{name} {number(value)}" for name, value in values.items() if isinstance(value, float))
        bar.update(task, completed=round.round, description=status)
        total = int(bar.tasks[0].total or 0)
        if lines and bar.disable and round.round and (round.round % -(-total // _LINES) == 0 or round.round == total):
            say(f"{title} {round.round} of {total}{': ' * bool(status)}{status}")

    with bar:
        yield {"on_start": on_start, "on_round": on_round}
