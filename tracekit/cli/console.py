"""The terminal: results on standard output, notes on standard error, and users' text kept as text."""

import json
import logging
from typing import Annotated, Any

import typer
from rich.console import Console

from tracekit.wording import spelled

# Markup, emoji and highlighting are off so that an id such as `[red]` is printed as it is. Style with `rich.text.Text`.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]


def plain(text: object) -> str:
    """`text` with control characters spelled out, so that it cannot move the cursor or start a line."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))


def say(message: object, style: str | None = None) -> None:
    """Print a note or an error on standard error."""
    err.print("\n".join(plain(line) for line in str(message).split("\n")), style=style, soft_wrap=True)


def print_json(value: Any) -> None:
    """Print strict JSON, with NaN and the infinities as strings, as in an exported trace."""
    print(json.dumps(spelled(value), indent=2))


class Notes(logging.Handler):
    """Shows what the library logs to the `tracekit` logger."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else None)
