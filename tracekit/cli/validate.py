"""`tracekit validate`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from tracekit.cli.console import AsJson, out, plain, print_json, say
from tracekit.errors import TracekitError

if TYPE_CHECKING:
    from tracekit.format import Finding


def command(
    traces: Annotated[list[Path], typer.Argument(metavar="TRACE...", help="The files to check.", readable=False)],
    as_json: AsJson = False,
) -> None:
    """Check traces against the format's rules, and list each finding with its rule, place and fix.

    Exits with 0 if all are valid, 1 if one is invalid, damaged or not a trace, and 2 if one cannot be opened.
    """
    from tracekit.format import validate

    results: list[dict[str, Any]] = []
    for path in traces:
        try:
            findings = validate(path)
        except (TracekitError, OSError) as error:
            message = f"{path}: {error.strerror}." if isinstance(error, OSError) else str(error)
            say(f"Error: {message}", "red")
            results.append({"path": str(path), "valid": False, "findings": [], "error": message})
            continue
        listed = [asdict(finding) | {"fix": finding.fix} for finding in findings]
        results.append({"path": str(path), "valid": not findings, "findings": listed, "error": None})
        if not as_json:
            _print(path, findings)
    valid = all(result["valid"] for result in results)
    if as_json:
        print_json({"valid": valid, "traces": results})
    if not valid:
        raise typer.Exit(2 if any(result["error"] for result in results) else 1)


def _print(path: Path, findings: "list[Finding]") -> None:
    name, total = f"{plain(path)}: ", sum(finding.count for finding in findings)
    if not findings:
        out.print(Text.assemble(name, ("valid", "green")), soft_wrap=True)
    elif total == 1:
        out.print(Text.assemble(name, ("invalid", "red"), f": {plain(findings[0])}"), soft_wrap=True)
    else:
        out.print(Text.assemble(name, ("invalid", "red"), f", with {total:,} findings"), soft_wrap=True)
        out.print("\n".join(f"  {plain(finding)}" for finding in findings), soft_wrap=True)
