"""What a page is made of, and its HTML."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from tracekit.reports.canvas import rendered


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
    """`name` is what its files are named after."""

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
