"""Tables and small charts for the terminal. They need no colour, and fit 80 columns."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from rich.table import Table
from rich.text import Text

from tracekit.cli.console import out, plain

_LEVELS = "▁▂▃▄▅▆▇█"
_UNLIMITED = 10_000
MOST_CURVES = 24


def heading(text: str) -> None:
    out.print()
    out.print(plain(text), style="bold", soft_wrap=True)


def line(text: str, style: str = "none") -> None:
    """An indented sentence."""
    _indented(Text(plain(text), style))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text: Collection[int] = (0,)) -> None:
    """An indented table. The columns numbered in `text` are set left and wrap; the others are figures."""
    grid = Table(box=None, pad_edge=False, show_header=any(header), header_style="dim")
    for position, title in enumerate(header):
        if position in text:
            grid.add_column(plain(title), overflow="fold")
        else:
            grid.add_column(plain(title), justify="right", no_wrap=True)
    for row in rows:
        grid.add_row(*(plain(cell) for cell in row))
    _indented(grid)


def _indented(content: Text | Table) -> None:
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
