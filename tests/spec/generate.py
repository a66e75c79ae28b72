"""Rewrites the generated parts of spec/: `python -m tests.spec.generate`."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import h5py

from tests.spec import cases
from tests.spec.registry import json_schema, registry
from tracekit.format import from_json, journal, limits, save

SPEC = Path(__file__).parents[2] / "spec"
EXAMPLE = """\
{"format_version": "1.0",
 "run": {"source": "deployment"},
 "clients": [{"id": "a", "batch_size": 32, "volume": 100, "label_counts": {"cat": 60, "dog": 40}},
             {"id": "b", "volume": 50, "label_counts": {"dog": 50}}],
 "rounds": [{"round": 1,
             "metrics": {"central": {"accuracy": 0.41}},
             "clients": [{"id": "a", "seconds": 1.9}, {"id": "b", "status": "timeout"}]}]}"""
LIMITS = {
    "CLIENTS": "Clients",
    "ROUNDS": "Rounds",
    "CLIENT_ROUNDS": "Entries for clients in all rounds",
    "ENTRIES": "Values in one data set",
    "MEMORY_BYTES": "All values, at 1 byte for a flag, 8 for a number, and 64 for a string plus its fixed length",
    "TEXT_BYTES": "A string, and the fixed length of a data set's strings",
    "OBJECTS": "Groups and data sets",
    "DEPTH": "Names in an HDF5 path",
    "CHUNK_BYTES": "One chunk, and the unused ends of all chunks together",
    "CHUNKS": "Chunks",
    "LATER_FIELDS": "Fields that later minor versions add to one table",
    "JSON_BYTES": "The JSON form",
    "LINE_BYTES": "A line of the journal",
}


def texts():
    """What each generated text file should hold, by its path in spec/."""
    expected = {f"valid/{name}": {"trace": trace} for name, (_, trace) in cases.VALID.items()}
    expected |= {f"invalid/{name}": {"rule": name.split(".")[0]} for name in cases.INVALID}
    entries = (f" {json.dumps(name)}: {json.dumps(result)}" for name, result in expected.items())
    entry = {"rounds": [{"round": 2, "clients": [{"id": "a", "seconds": 2.1}]}]}
    blocks = {
        "example": f"```json\n{EXAMPLE}\n```",
        "listing": f"```text\n{_listing()}\n```",
        "journal": f"```text\n{journal.line_of(entry).decode()}```",
        "limits": "\n".join(["| What | At most |", "|---|---|", *map(_limit, LIMITS)]),
    }
    return {
        "registry.md": registry(),
        "trace.schema.json": json.dumps(json_schema(), indent=1, ensure_ascii=False) + "\n",
        "conformance/expected.json": "{\n" + ",\n".join(entries) + "\n}\n",
        **{page: _filled(page, blocks) for page in ("layout.md", "rules.md")},
    }


def _filled(page, blocks):
    marked = r"(?s)(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(marked, lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", (SPEC / page).read_text("utf-8"))


def _limit(name):
    value, unit = getattr(limits, name), ""
    if name.endswith("BYTES"):
        shift, unit = next(step for step in ((30, " GiB"), (20, " MiB"), (0, " bytes")) if value >> step[0])
        value >>= shift
    return f"| {LIMITS[name]} | {value:,}{unit} |"


def _listing():
    lines = []

    def note(path, node):
        if isinstance(node, h5py.Dataset):
            lines.append(f"/{path:<40} {node.dtype!s:<8} {node[...].tolist()}")

    with tempfile.TemporaryDirectory() as folder, h5py.File(save(from_json(EXAMPLE), f"{folder}/t.h5")) as file:
        file.visititems(note)
    return "\n".join(lines)


def write_cases(folder):
    valid = {name: case for name, (case, _) in cases.VALID.items()}
    for kind, named in (("valid", valid), ("invalid", cases.INVALID)):
        (folder / kind).mkdir(parents=True)
        for name, case in named.items():
            cases.write(folder / kind / name, case)


if __name__ == "__main__":
    shutil.rmtree(SPEC / "conformance", ignore_errors=True)
    write_cases(SPEC / "conformance")
    for name, text in texts().items():
        (SPEC / name).write_text(text, "utf-8")
