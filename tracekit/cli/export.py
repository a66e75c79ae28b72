"""`tracekit export`: a trace as JSON, or as tidy CSV tables."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli.console import Force, plain, say
from tracekit.errors import TracekitError
from tracekit.files import claim_folder, output_path, write_atomically


def command(
    trace: Annotated[Path, typer.Argument(help="The trace to export.")],
    kind: Annotated[
        str | None,
        typer.Option("--format", metavar="json|csv", help="Default: csv for a .csv or a --table, else json."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="A file, or a folder for all of the CSV tables.")
    ] = None,
    table: Annotated[
        str | None,
        typer.Option(
            help="One CSV table: clients, changes, label_counts, client_extras, rounds, round_metrics, client_rounds "
            "or client_metrics."
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Write TRACE as JSON, which loses nothing, or as tidy CSV tables.

    JSON and a single table go to standard output unless -o is given.
    """
    from tracekit.format import load
    from tracekit.format.documents import json_bytes
    from tracekit_formats.exporting import export_csv, files_of, table_csv

    one_file = output is not None and output.suffix.lower() == ".csv"
    kind = (kind or ("csv" if table or one_file else "json")).lower()
    if kind not in ("json", "csv") or (table and kind == "json"):
        raise TracekitError("--table needs --format csv." if table else f"--format is json or csv, not {kind!r}.")
    if kind == "csv" and not table:
        if one_file:
            raise TracekitError("A trace is several tables. Choose one with --table, or give -o a folder for them all.")
        if output:
            paths = export_csv(trace, output, force=force)
        else:
            paths = export_csv(load(trace), claim_folder(Path(f"{trace.stem}-csv")))
        say(f"Wrote {', '.join(path.name for path in paths)} to {plain(paths[0].parent)}.")
        return
    path = output and output_path(output, f"{trace.stem}.{kind}", force=force, inputs=files_of(trace))
    content = table_csv(load(trace), table) if table else json_bytes(load(trace))
    if path:
        write_atomically(path, content, replace=force)
        say(f"Wrote {plain(path)}.")
    elif sys.stdout.isatty():
        print("\n".join(plain(line.decode()) for line in content.splitlines()))
    else:
        sys.stdout.buffer.write(content)
