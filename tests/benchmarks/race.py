"""A replay against the simulators that one would use instead: `python -m tests.benchmarks.race`.

Every runner trains the CNN from the same weights on the same samples, participants, batch sizes and epochs, with
random crops and flips, in fp32, and scores the test set after each round. Only shuffles and crops are its own.
Each starts in a new process, one runner at a time, and must take exactly the planned number of steps.
"""

import argparse
import math
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from threadpoolctl import threadpool_info

from tests.benchmarks.peers import FOLDER, Client, Course
from tracekit import plan, save, synth
from tracekit.planning.assignments import SamplePool
from tracekit_flower.engines import usable_cores
from tracekit_torch import Setup, initial_weights, load_data
from tracekit_torch.workload.sources import cache_folder

ROOT = Path(__file__).parents[2]
SEED = 1
PATIENCE_SECONDS = 150
"""For each round, before a runner counts as stuck."""
CONFIGURATIONS = {"blind": {"only": "none", "batch_size": 32, "epochs": 4}, "heterogeneous": {}}
PEERS = {"flower": "ray", "pfl": "pfl"}
"""Each peer, and a package without which it cannot run."""
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback.
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def lay_out(fleet, options, configuration):
    setup = Setup(options.data, "cnn", options.device)
    data = load_data(setup)
    settings = {"rounds": options.rounds, "scale": options.scale, "fraction": 0.5, "seed": SEED, **configuration}
    splits = data.train_targets, data.test_targets
    held = tuple({name: int((split == n).sum()) for n, name in enumerate(data.classes)} for split in splits)
    planned, pool = plan(fleet, classes=held, **settings), SamplePool(data.train_targets, data.classes, SEED)
    asked = [planned.assignment(client, 1) for client in range(len(planned.ids))]
    return Course(
        setup,
        {**settings, "data": setup.data, "model": "cnn", "device": setup.device, "model_seed": SEED},
        initial_weights(setup, SEED),
        [Client(pool.indices(each.train), each.batch_size, each.epochs) for each in asked],
        [[turn.client for turn in planned.turns(number, "train")] for number in range(1, options.rounds + 1)],
    )


def environments(runner, course, folder):
    """One for each of the runner's processes."""
    # Ray asks cloud metadata addresses at start-up unless the home folder holds this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    paths = {FOLDER: folder, "HOME": folder, "FLWR_HOME": folder, "XDG_CACHE_HOME": cache_folder().parent}
    common = {**os.environ, **QUIET, **{name: str(path) for name, path in paths.items()}, "PYTHONPATH": str(ROOT)}
    on_cpu = course.setup.device == "cpu"
    if on_cpu:
        common["CUDA_VISIBLE_DEVICES"] = ""
    if runner != "pfl":
        return [common]
    count = min(usable_cores(), len(course.schedule[0])) if on_cpu else 1
    common |= {"WORLD_SIZE": str(count), "OMP_NUM_THREADS": str(usable_cores() // count)}
    if count > 1:
        common["TORCHELASTIC_RUN_ID"] = str(time.time_ns())
    return [{**common, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def run(runner, course, folder):
    """Seconds a round after the first, seconds from launch to the end of the first, and the last accuracy."""
    (folder / "result").unlink(missing_ok=True)
    command, started = [sys.executable, "-m", f"tests.benchmarks.peers_{runner}"], time.time()
    with (folder / "log").open("wb") as log:
        output = {"stdout": log, "stderr": log, "start_new_session": True}
        processes = [subprocess.Popen(command, env=env, **output) for env in environments(runner, course, folder)]
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            if time.time() > started + PATIENCE_SECONDS * len(course.schedule):
                break
            time.sleep(0.2)
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if set(codes) != {0} or not (folder / "result").exists():
        sys.exit(f"{runner} failed or got stuck:\n{(folder / 'log').read_text(errors='replace')[-4000:]}")
    result = pickle.loads((folder / "result").read_bytes())
    picked = [course.clients[client] for clients in course.schedule for client in clients]
    steps = sum(client.epochs * math.ceil(len(client.indices) / client.batch_size) for client in picked)
    if (result.steps, len(result.ends)) != (steps, len(course.schedule)):
        sys.exit(f"{runner} took {result.steps} steps in {len(result.ends)} rounds, where {steps} were planned.")
    return (result.ends[-1] - result.ends[0]) / (len(result.ends) - 1), result.ends[0] - started, result.accuracy


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="at least 2; the first is timed apart")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink every client, for a quick look")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--configurations", nargs="+", choices=CONFIGURATIONS, default=list(CONFIGURATIONS))
    parser.add_argument("--data", default="fashion-mnist", help="a data set of ten classes")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    return options


def main():
    options, fleet = parse(), synth()
    peers = [peer for peer in options.peers if find_spec(PEERS[peer])]
    for peer in sorted({*options.peers} - {*peers}):
        print(f"Leaving out {peer}: {PEERS[peer]} is not installed. It comes with the `bench` extra.")
    blas = next((pool["architecture"] for pool in threadpool_info() if "architecture" in pool), "unnamed")
    print(
        f"{options.data} on {options.device}, {usable_cores()} cores, numpy's {blas} kernels, scale {options.scale:g}"
    )
    print(f"{'':<26}{'s a round':>10}{'ratio':>8}{'start-up, s':>13}{'to round 1, s':>15}{'ratio':>8}{'accuracy':>10}")
    with TemporaryDirectory() as name:
        folder = Path(name)
        save(fleet, folder / "fleet.h5")
        for configuration in options.configurations:
            course = lay_out(fleet, options, CONFIGURATIONS[configuration])
            (folder / "course").write_bytes(pickle.dumps(course))
            ours = run("tracekit", course, folder)
            for runner in ("tracekit", *peers):
                pace, first, accuracy = ours if runner == "tracekit" else run(runner, course, folder)
                start_up = first - pace * first_round_share(course)
                print(
                    f"{configuration:<16}{runner:<10}{pace:>10.2f}{pace / ours[0]:>7.1f}x"
                    f"{start_up:>13.1f}{first:>15.1f}{first / ours[1]:>7.1f}x{accuracy:>10.1%}",
                    flush=True,
                )
    print(
        f"Seconds a round are the mean of rounds 2 to {options.rounds}. A ratio is the runner's time over tracekit's."
    )
    print("Start-up is the time to round 1 less that round's work at the later pace.")


def first_round_share(course):
    """The first round's samples over the later rounds' mean."""
    work = [client.epochs * len(client.indices) for client in course.clients]
    first, *later = (sum(work[client] for client in clients) for clients in course.schedule)
    return first * len(later) / sum(later)


if __name__ == "__main__":
    main()
