"""The terminal: results on standard output, notes and progress on standard error, and users' text kept as text.

Tables and small charts need no colour, and fit 80 columns. Every command loads this, so what only some of them need
of rich is imported where it is used.
"""

import json
import logging
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console, RenderableType
from rich.text import Text

from tracekit.errors import TracekitError
from tracekit.wording import number, spelled

if TYPE_CHECKING:
    from tracekit.schema import Round

# Markup, emoji and highlighting are off so that an id such as `[red]` is printed as it is. Style with `rich.text.Text`.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]

MOST_CURVES = 24
_LEVELS = "▁▂▃▄▅▆▇█"
_UNLIMITED = 10_000
_PROGRESS_LINES = 10


def split_threshold(option: str, text: str) -> tuple[str, str]:
    """The two sides of an option of the form METRIC=X."""
    metric, _, value = (part.strip() for part in text.rpartition("="))
    if not metric or not value:
        raise TracekitError(f"{option} takes METRIC=X, such as central.accuracy=0.5, not {text!r}.")
    return metric, value


def plain(text: object) -> str:
    """`text` with control characters spelled out, so that it cannot move the cursor or start a line."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))


def say(message: object, style: str | None = None) -> None:
    """Print a note or an error on standard error."""
    err.print("\n".join(plain(line) for line in str(message).split("\n")), style=style, soft_wrap=True)


def print_json(value: Any) -> None:
    """Print strict JSON, with NaN and the infinities as strings, as in an exported trace."""
    print(json.dumps(spelled(value), indent=2))


class NoteHandler(logging.Handler):
    """Shows what the library logs to the `tracekit` logger."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else None)


def heading(text: str) -> None:
    out.print()
    out.print(plain(text), style="bold", soft_wrap=True)


def line(text: str, style: str = "none") -> None:
    """An indented sentence."""
    _indented(Text(plain(text), style))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text: Collection[int] = (0,)) -> None:
    """An indented table. The columns numbered in `text` are set left and wrap; the others are figures."""
    from rich.table import Table

    grid = Table(box=None, pad_edge=False, show_header=any(header), header_style="dim")
    for position, title in enumerate(header):
        if position in text:
            grid.add_column(plain(title), overflow="fold")
        else:
            grid.add_column(plain(title), justify="right", no_wrap=True)
    for row in rows:
        grid.add_row(*(plain(cell) for cell in row))
    _indented(grid)


def _indented(content: RenderableType) -> None:
    """Print with no spaces at the ends of lines. Only a terminal has a width to wrap at; a file or a pipe has none."""
    options = out.options.update_width(out.width - 2 if out.is_terminal else _UNLIMITED)
    for segments in out.render_lines(content, options, pad=False):
        text = Text.assemble("  ", *((segment.text, segment.style or "") for segment in segments))
        text.rstrip()
        out.print(text, soft_wrap=True)


def bar(fraction: float) -> str:
    """A block that is `fraction` of full height. Only exactly 0 is a dot."""
    return _LEVELS[min(max(math.ceil(fraction * len(_LEVELS)), 1), len(_LEVELS)) - 1] if fraction else "·"


def sparkline(values: Sequence[float], width: int = 20) -> str:
    """The course of `values` from their lowest to their highest, with `!` where one is NaN or infinite."""
    width = min(width, len(values))
    parts = [values[low:high] for low, high in pairwise(len(values) * i // max(width, 1) for i in range(width + 1))]
    # Halved, so that the distance between any two finite values is finite.
    means = [sum(value / 2 / len(part) for value in part) for part in parts]
    finite = [mean for mean in means if math.isfinite(mean)] or [0]
    low, reach = min(finite), max(finite) - min(finite)
    flat = math.isclose(low, low + reach)
    return "".join(bar(0.5 if flat else (mean - low) / reach or 1e-9) if math.isfinite(mean) else "!" for mean in means)


@contextmanager
def round_progress(*, lines: bool = True) -> Iterator[dict[str, Any]]:
    """The keywords that make `replay` and `deploy` show their progress. A log file gets a few `lines` for a bar."""
    from rich import progress

    display = progress.Progress(
        progress.TextColumn("Round"),
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=err,
        transient=True,
        disable=not err.is_terminal,
    )
    task = display.add_task("", total=None, visible=False)

    def on_start(prepared: Any) -> None:
        display.reset(task, total=prepared.plan.rounds, visible=True)

    def on_round(round: "Round") -> None:
        metrics = {**round.metrics.evaluate, **round.metrics.central}
        values = {name: metrics.get(name) for name in ("accuracy", "loss")}
        status = ", ".join(f"{name} {number(value)}" for name, value in values.items() if isinstance(value, float))
        display.update(task, completed=round.round, description=status)
        total = int(display.tasks[0].total or 0)
        if not (lines and display.disable and round.round):
            return
        if round.round == total or round.round % math.ceil(total / _PROGRESS_LINES) == 0:
            say(f"Round {round.round} of {total}{': ' if status else ''}{status}")

    with display:
        yield {"on_start": on_start, "on_round": on_round}
