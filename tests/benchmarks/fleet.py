"""A whole replay of a large fleet of small clients: seconds a round, and the peak memory of all its processes (Linux).

The fleet is made up, with the size of FEMNIST's. A trace given as the argument takes its place.
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import tracekit

ROUNDS = 2


def megabytes(pid):
    """Resident in this process and all below it."""
    total = 0
    with suppress(OSError, IndexError):
        total = int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) * 1024 / 1e6
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(map(megabytes, children.read_text().split()))
    return total


def main():
    with TemporaryDirectory() as folder:
        fleet = sys.argv[1] if sys.argv[1:] else tracekit.save(tracekit.synth(3382, samples=338_378), f"{folder}/a.h5")
        print(f"{len(tracekit.load(fleet).clients):,} clients, all in each of {ROUNDS} rounds, 1 epoch")
        for model in ("mlp", "cnn"):
            options = f"--model {model} --rounds {ROUNDS} --epochs 1 --batch-size 32 --fraction 1".split()
            command = [sys.executable, "-m", "tracekit", "replay", fleet, "-o", f"{folder}/{model}.h5", *options]
            process, peak = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
            while process.poll() is None:
                peak = max(peak, megabytes(process.pid))
                time.sleep(0.1)
            if process.returncode:
                sys.exit(f"The replay with the {model} failed.")
            print(f"{model}  {tracekit.load(f'{folder}/{model}.h5').rounds[-1].seconds:6.1f} s a round  {peak:6.0f} MB")


if __name__ == "__main__":
    main()
