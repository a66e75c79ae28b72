"""Time and peak memory of every command that trains nothing, through the CLI and through Python.

Each figure is a whole new process, imports included. `--tenfold` compares `validate`, `show` and `diff` on the large
trace and on one ten times its size. Names of commands as arguments run only those.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Clients, rounds, clients in a round, and labels.
SIZES = {"small": (20, 100, 10, 10), "large": (100_000, 1000, 1000, 1000), "tenfold": (1_000_000, 1000, 10_000, 1000)}
# Each command's arguments and exit status, and the same job in Python.
COMMANDS = {
    "validate": ("validate a.h5", 0, "import tracekit; assert not tracekit.validate('a.h5')"),
    "show": ("show a.h5", 0, "from tracekit.statistics import summarize; summarize('a.h5')"),
    "diff": ("diff a.h5 b.h5", 1, "import tracekit; assert not tracekit.diff('a.h5', 'b.h5').same"),
    "export": (
        "export a.h5 --format json -o out.json --force",
        0,
        "from tracekit.format import load, to_json; open('out.json', 'w').write(to_json(load('a.h5')))",
    ),
    "export-csv": (
        "export a.h5 --format csv -o tables --force",
        0,
        "from tracekit_formats import export_csv; export_csv('a.h5', 'tables', force=True)",
    ),
    "import": (
        "import a.json -o out.h5 --force",
        0,
        "import tracekit, tracekit_formats as f; tracekit.save(f.import_trace('a.json'), 'out.h5', force=True)",
    ),
    "report": (
        "report a.h5 -o out.html --force",
        0,
        "from tracekit.reports import report; report('a.h5', 'out.html', force=True)",
    ),
    "dry-run": (
        "replay a.h5 --dry-run -o out.h5 --force",
        0,
        "from tracekit_flower import replay; replay('a.h5', 'out.h5', dry_run=True, force=True)",
    ),
    "synth": (
        "synth --clients {clients} --classes {labels} --samples {samples} -o out.h5 --force",
        0,
        "import tracekit as t; t.save(t.synth({clients}, samples={samples}, classes={labels}), 'out.h5', force=True)",
    ),
}
MAKE = """
from tests.benchmarks.large import large_trace
from tracekit.format import save, to_json

save(large_trace(*{size}, seed=1), {folder!r} + "/b.h5")
save(trace := large_trace(*{size}), {folder!r} + "/a.h5")
if {json}:
    open({folder!r} + "/a.json", "w").write(to_json(trace))
"""


def measure(arguments, folder, expected_status=0):
    """Seconds, processor seconds and peak megabytes of `python ARGUMENTS`."""
    start = time.perf_counter()
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != expected_status or b"Traceback" in errors:
        raise SystemExit(f"{' '.join(arguments)} failed: {errors.decode()}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def run(sizes, names, ways):
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        folders = dict(zip(sizes, (first, second), strict=True))
        for size, folder in folders.items():
            clients, rounds, per_round, labels = SIZES[size]
            print(f"{size}: {clients:,} clients, {rounds * per_round:,} client-rounds, {labels:,} labels")
            # In another process, since a child's peak memory starts at its parent's.
            program = MAKE.format(size=SIZES[size], folder=folder, json="import" in names)
            measure(["-c", program], Path(__file__).parents[2])
        print(f"\n{'':19}" + "".join(f"{size + ' s':>11}{'CPU s':>7}{'MB':>7}" for size in sizes) + "   time  memory")
        for name in names:
            for way in ways:
                smaller, larger = (_measure_command(name, way, size, folders[size]) for size in sizes)
                figures = "".join(f"{wall:11.2f}{cpu:7.2f}{peak:7.0f}" for wall, cpu, peak in (smaller, larger))
                ratios = f"{larger[0] / smaller[0]:6.1f}x{larger[2] / smaller[2]:7.1f}x"
                print(f"{name:12}{way:7}{figures}{ratios}", flush=True)


def _measure_command(name, way, size, folder):
    (arguments, status, program), (clients, _, _, labels) = COMMANDS[name], SIZES[size]
    values = {"clients": clients, "labels": labels, "samples": 200 * clients}
    if way == "CLI":
        return measure(["-m", "tracekit", *arguments.format(**values).split()], folder, status)
    return measure(["-c", program.format(**values)], folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="COMMAND", help=", ".join(COMMANDS))
    parser.add_argument("--tenfold", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - COMMANDS.keys():
        parser.error(f"there is no benchmark for {', '.join(unknown)}")
    if options.tenfold:
        run(("large", "tenfold"), options.names or ["validate", "show", "diff"], ["CLI"])
    else:
        run(("small", "large"), options.names or list(COMMANDS), ["CLI", "Python"])


if __name__ == "__main__":
    main()
