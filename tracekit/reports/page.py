"""What a page is made of, its HTML, and the look that all of its figures share.

Figures are made without pyplot, so they need no display and leave no state.
"""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files

import matplotlib.style
import numpy as np
from jinja2 import Environment, StrictUndefined
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from tracekit.statistics.fleet import Floats
from tracekit.wording import number, shortened

WIDTH = 11.0
# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#D55E00", "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#8C7A00")
RED, BLUE, AMBER = COLOURS[:3]
GREY = "#8c959f"

_STYLE = {
    "text.parse_math": False,  # A client may be named `$x^$`.
    "font.size": 9.5,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
}


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Listing:
    """A table. The first `text_columns` hold words and the others figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    text_columns: int = 1


@dataclass(frozen=True)
class Plot:
    """A figure with its caption. Its files are named after `name`."""

    name: str
    figure: Figure
    caption: str

    @cached_property
    def png(self) -> bytes:
        return rendered(self.figure, "png")


Block = Note | Listing | Plot


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


def html(title: str, sections: Sequence[Section]) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.tests.update(note=lambda block: isinstance(block, Note), plot=lambda block: isinstance(block, Plot))
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    template = environment.from_string(files("tracekit.reports").joinpath("page.html").read_text("utf-8"))
    return template.render(title=title, sections=[section for section in sections if section.blocks])


@contextmanager
def house_style() -> Iterator[None]:
    """Set the style in which figures are made and rendered, whatever the user's own matplotlib settings."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The page's tables have the names that the font cannot draw.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def rendered(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=160, metadata={"CreationDate": None} if kind == "pdf" else None)
    # Working out the layout is half the cost of a rendering, and the next one can keep it.
    figure.set_layout_engine("none")
    return buffer.getvalue()


def label(text: str, width: int = 24) -> str:
    """A user's text on one short line."""
    return shortened(" ".join(text.split()), width)


def whole_numbers(axis: Axis, most: int = 6) -> None:
    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))


def spans_magnitudes(values: Floats) -> bool:
    """Whether the largest values, such as a diverging loss or a timeout, would flatten the rest on a linear axis."""
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() > 0 and finite.max() > 100 * np.percentile(finite, 25))


def plain_logarithms(axis: Axis) -> None:
    """Ticks for a logarithmic axis. Matplotlib's own are formulas, which are switched off."""
    axis.set_major_locator(LogLocator(numticks=6))
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_formatter(NullFormatter())
