"""`tracekit import`: a trace from files that people already have."""

from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli.console import Force, out, plain
from tracekit.files import output_path
from tracekit.wording import counted, listed

_OWN = ("files", "output", "force")


def command(
    files: Annotated[list[Path], typer.Argument(help="One file, or several that each hold a part of the trace.")],
    output: Annotated[Path | None, typer.Option("-o", "--output", help="Default: the file's name with .h5.")] = None,
    client_column: Annotated[str | None, typer.Option(help="The column of ids, or none if the table has none.")] = None,
    label_column: Annotated[
        str | None, typer.Option(help="The column of labels, where each row is a sample, or none for volumes only.")
    ] = None,
    count_column: Annotated[
        str | None, typer.Option(help="How many samples each row stands for, or none if each is one.")
    ] = None,
    where: Annotated[list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Keep only these rows.")] = None,
    ignore_columns: Annotated[list[str] | None, typer.Option("--ignore-column", help="Leave this column out.")] = None,
    keep_columns: Annotated[
        list[str] | None, typer.Option("--keep-column", help="Take this doubtful column as it stands.")
    ] = None,
    evaluation: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="A file of evaluation samples.")] = None,
    sheet: Annotated[str | None, typer.Option(help="The worksheet, where a workbook has several.")] = None,
    encoding: Annotated[str, typer.Option(help="The encoding of a text file.")] = "utf-8",
    decimal: Annotated[str | None, typer.Option(metavar=".|,", help="The decimal mark, where it is in doubt.")] = None,
    case_sensitive: Annotated[bool, typer.Option("--case-sensitive", help="Take Cat and cat for two names.")] = False,
    data: Annotated[
        str | None, typer.Option(metavar="NAME|PATH", help="The data set that the thesis's client file indexes.")
    ] = None,
    force: Force = False,
) -> None:
    """Make a trace from tables (CSV, TSV, xlsx, npy) or JSON (counts, tracekit's, LEAF's, PFLlib's, the thesis's).

    Several FILES, such as a table of clients and a table of rounds, make one trace.
    """
    options = {name: value for name, value in locals().items() if name not in _OWN}
    from tracekit.format import save
    from tracekit_formats import import_trace
    from tracekit_formats.names import natural

    default = Path(f"{files[0].stem}.h5")
    if output:
        output_path(output, str(default), force=force, inputs=[*files, *(evaluation or ()), *filter(None, [data])])
    trace = import_trace(*files, **options)
    path = save(trace, output or default, force=force, numbered=not output)
    labels = trace.client_table.maps("label_counts").keys
    parts = [counted(len(trace.clients), "client")] if len(trace.clients) or not len(trace.rounds) else []
    for field, noun in (("volume", "sample"), ("eval_volume", "evaluation sample")):
        volumes = trace.client_table.numbers(field)
        if volumes.mask.any():
            parts.append(counted(sum(volumes.values[volumes.mask].tolist()), noun))
    if len(labels):
        parts.append(f"{counted(len(labels.names), 'label')} ({listed(sorted(labels.names, key=natural), 12)})")
    if len(trace.rounds):
        curves = f" ({listed(list(trace.curves), 6)})" if trace.curves else ""
        parts.append(counted(len(trace.rounds), "round") + curves)
    out.print(plain(f"Wrote {path}: {', '.join(parts)}."), soft_wrap=True)
