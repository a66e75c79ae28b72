"""The entry point: finds the subcommand, and turns users' mistakes into messages."""

import io
import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any, get_args, get_type_hints

import typer
from typer.core import TyperArgument, TyperCommand

from tracekit.cli.console import NoteHandler, say
from tracekit.errors import ReplayError, TracekitError, os_message

# Each module has a function `command`, and may have `SETTINGS`: keywords for `Typer.command`.
COMMANDS = {
    "demo": "demo",
    "record": "record",
    "synth": "synth",
    "deploy": "deploy",
    "replay": "replay",
    "validate": "validate",
    "diff": "diff",
    "show": "show",
    "study": "study",
    "report": "report",
    "gradients": "gradients",
    "import": "import_",
    "export": "export",
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tracekit {version('fl-tracekit')}")
        raise typer.Exit


def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Record what a federated-learning deployment's clients were like, and replay it in Flower."""


class _Command(TyperCommand):
    """Gives the arguments back their help, which click 8.5 clears under the typer that Flower pins."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        hints = get_type_hints(self.callback, include_extras=True)
        for parameter in self.params:
            if isinstance(parameter, TyperArgument):
                parameter.help = next((info.help for info in get_args(hints[parameter.name])[1:]), None)


def build(names: Sequence[str]) -> typer.Typer:
    """The application, with the subcommands `names`."""
    app = typer.Typer(callback=_root, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for name in names:
        module = import_module(f"tracekit.cli.{COMMANDS[name]}")
        app.command(name, cls=_Command, **getattr(module, "SETTINGS", {}))(module.command)
    return app


def _run(arguments: Sequence[str]) -> None:
    try:
        build([name for name in arguments[:1] if name in COMMANDS] or list(COMMANDS))(arguments, prog_name="tracekit")
    except (ImportError, AttributeError):
        # Imported only now, since the commands that need no Flower must work whichever is installed.
        from tracekit_flower.support import missing_names_explained

        with missing_names_explained():
            raise


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. It always ends in `SystemExit`."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    logger, notes = logging.getLogger("tracekit"), NoteHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(notes)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        _run(arguments)
    except TracekitError as error:
        say(f"Error: {error}", "red")
        sys.exit(1 if isinstance(error, ReplayError) else 2)
    except OSError as error:
        say(f"Error: {os_message(error)}", "red")
        sys.exit(2)
    finally:
        logger.removeHandler(notes)
        logger.setLevel(level)
        logger.propagate = propagate
