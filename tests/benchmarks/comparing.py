"""`show`, `diff` and `report` as whole commands, at two sizes. The limits for the first two are 3 s and 1 GB."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SIZES = {"small": (10_000, 100), "large": (100_000, 1000)}
COMMANDS = {
    "show": ("show {0}-0.h5", 0),
    "diff, same": ("diff {0}-0.h5 {0}-0.h5", 0),
    "diff, different": ("diff {0}-0.h5 {0}-1.h5", 1),
    "report": ("report {0}-0.h5", 0),
}


def write_traces(folder):
    from tests.benchmarks.large import large_trace
    from tracekit import save

    for size, (clients, per_round) in SIZES.items():
        for seed in (0, 1):
            save(large_trace(clients, per_round=per_round, seed=seed), Path(folder, f"{size}-{seed}.h5"))


def measure(arguments, expected_code, folder):
    """Seconds, CPU seconds and peak megabytes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "tracekit", *arguments.split()]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != expected_code or b"Traceback" in errors:
        raise SystemExit(f"tracekit {arguments} failed: {errors.decode()}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def main():
    with tempfile.TemporaryDirectory() as folder:
        # In another process, since a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_traces, folder).result()
        print("100,000 clients, a million client-rounds, 1,000 labels; and the ratio to a tenth of that size")
        print(f"{'':16}{'seconds':>9}{'CPU':>7}{'MB':>7}{'time ratio':>12}{'memory ratio':>14}")
        for name, (arguments, code) in COMMANDS.items():
            small, large = (measure(arguments.format(size), code, folder) for size in SIZES)
            ratios = f"{large[0] / small[0]:11.1f}x{large[2] / small[2]:13.1f}x"
            print(f"{name:16}{large[0]:9.2f}{large[1]:7.2f}{large[2]:7.0f}{ratios}")


if __name__ == "__main__":
    main()
