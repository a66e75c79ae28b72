"""`report`: tells traces from a study, and writes their page and its figures."""

import re
from collections.abc import Sequence
from os import PathLike as OsPathLike
from pathlib import Path

from tracekit.errors import TracekitError, public
from tracekit.files import PathLike, numbered, output_path, write_atomically, write_numbered
from tracekit.format import as_trace
from tracekit.format.trace import Trace
from tracekit.reports.page import Plot, Section, house_style, html, rendered
from tracekit.reports.sections import study_sections, trace_sections
from tracekit.study.results import STUDY_FILE
from tracekit.wording import counted

Input = Trace | PathLike


@public
def report(
    inputs: Input | Sequence[Input],
    output: PathLike | None = None,
    *,
    figures: PathLike | None = None,
    force: bool = False,
) -> Path:
    """Write one self-contained HTML page, and return its path.

    Parameters
    ----------
    inputs
        A trace, several (the first is the reference), or the folder of a study.
    output
        The page. By default `report.html`, numbered if that is taken.
    figures
        A folder in which to save each figure as PNG and PDF too.
    force
        Whether to replace files that exist. Without it, nothing is written if any does.
    """
    given = [inputs] if isinstance(inputs, Trace | str | OsPathLike) else inputs
    sources = [source if isinstance(source, Trace) else Path(source).expanduser() for source in given]
    read = _files_in(sources)
    page = output_path(output, "report.html", force=force, inputs=read)
    folder = None if figures is None else Path(figures).expanduser()
    if folder and folder.is_file():
        raise TracekitError(f"{folder} is a file. Name a folder for the figures.")
    with house_style():
        title, sections = _contents(sources)
        plots = _figure_files(sections, folder, force, read) if folder else {}
        text = html(title, sections).encode(errors="replace")
        pictures = {
            path: plot.png if path.suffix == ".png" else rendered(plot.figure, "pdf") for path, plot in plots.items()
        }
    if output is None:
        page = write_numbered(Path("report.html"), text)
    else:
        write_atomically(page, text, replace=force)
    for path, content in pictures.items():
        write_atomically(path, content, replace=force)
    return page


def _files_in(sources: Sequence[Trace | Path]) -> list[Path]:
    """The files that a report may read: the traces, or a study's own file and its traces."""
    files = [source for source in sources if isinstance(source, Path)]
    for study in [file / STUDY_FILE if file.is_dir() else file for file in files]:
        if study.name == STUDY_FILE and study.exists():
            files += [study, *study.parent.rglob("*.h5")]
    return files


def _contents(sources: Sequence[Trace | Path]) -> tuple[str, list[Section]]:
    if not sources:
        raise TracekitError("There is nothing to report on. Name at least one trace, or a study's folder.")
    for source in sources:
        if isinstance(source, Path) and (source.is_dir() or (source.name == STUDY_FILE and source.exists())):
            if len(sources) > 1:
                raise TracekitError(f"{source} is not a trace. Give either traces, or one study's folder alone.")
            folder = source if source.is_dir() else source.parent
            return f"Study: {folder.resolve().name}", study_sections(folder)
    traces = dict(zip(_names(sources), map(as_trace, sources), strict=True))
    title = next(iter(traces)) if len(traces) == 1 else counted(len(traces), "trace")
    return title, trace_sections(traces)


def _names(sources: Sequence[Trace | Path]) -> list[str]:
    """Distinct names with as little of the paths as will do, since a page gets passed around."""
    parts = [(f"trace {i}",) if isinstance(source, Trace) else source.parts for i, source in enumerate(sources, 1)]
    for length in (1, 2, 3):
        names = ["/".join(own[-length:]) for own in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{own[-1]} ({position})" for position, own in enumerate(parts, 1)]


def _figure_files(sections: Sequence[Section], folder: Path, force: bool, read: list[Path]) -> dict[Path, Plot]:
    files: dict[Path, Plot] = {}
    for plot in (block for section in sections for block in section.blocks if isinstance(block, Plot)):
        # Metrics give their names to files, and may hold anything.
        stem = re.sub(r"[^a-z0-9]+", "-", plot.name.lower())[:60].strip("-")
        for kind in ("png", "pdf"):
            path = next(path for path in numbered(folder / f"{stem}.{kind}") if path not in files)
            files[output_path(path, path.name, force=force, inputs=read)] = plot
    return files
