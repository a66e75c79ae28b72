"""Writes docs/cli.md from the commands themselves."""

import inspect
from pathlib import Path

import typer.main

from tracekit.cli.main import COMMANDS, build

PAGE = Path(__file__).parents[2] / "docs" / "cli.md"
HEAD = """# Commands

Results go to standard output, and progress and notes to standard error. No command overwrites a file without `--force`;
a default name that is taken gets a number. `tracekit COMMAND --help` prints what is here.

| Exit status | Meaning |
|---|---|
| 0 | Done. For `validate`, valid; for `diff`, the same. |
| 1 | The run failed. For `validate`, invalid or damaged; for `diff`, different. |
| 2 | A wrong call, or input that cannot be used |
| 130 | Stopped by Ctrl-C |
| 143 | Stopped by `SIGTERM` |
"""


def page():
    parts, shown = [HEAD], {}
    for name, command in typer.main.get_command(build(list(COMMANDS))).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        usage = "".join(f" {each.metavar or each.name.upper()}{'...' * (each.nargs < 0)}" for each in arguments)
        rows, repeated = [], {}
        for option in (each for each in command.params if each not in arguments):
            value = "" if option.is_flag else f" {option.metavar or option.type.name.upper()}"
            row = (
                f"`{', '.join(sorted(option.opts, key=len) + option.secondary_opts)}{value}`".replace("|", "\\|")
                + f" | {option.help or ''}"
            )
            if (first := shown.setdefault(row, name)) == name or option.is_flag:
                rows.append(f"| {row} |")
            else:
                repeated.setdefault(first, []).append(f"`{max(option.opts, key=len)}`")
        parts += [f"## `tracekit {name}{usage}`\n", inspect.cleandoc(command.help) + "\n"]
        parts += ["\n".join(["| Option | Meaning |", "|---|---|", *rows, ""])] * bool(rows)
        parts += [f"As for `{first}`: {', '.join(options)}.\n" for first, options in repeated.items()]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
