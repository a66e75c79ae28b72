"""`kills TIMES FOLDER`: kill forked, recorded servers at random moments, and print the last round each finished."""

import logging
import os
import random
import signal
import sys
import time
from pathlib import Path

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg

from tests.flower.recorder import fleet
from tracekit_flower import record


def serve(path, pipe, rounds):
    # Flower's loop logs a round's heading before the recorder hears of that round, so that is what is counted.
    class Headings(logging.Handler):
        def emit(self, record):
            if record.msg.startswith("[ROUND"):
                os.write(pipe, b".")

    def main(grid, context):
        logger = logging.getLogger("flwr")
        logger.handlers, logger.propagate = [Headings()], False
        logger.setLevel(logging.INFO)
        FedAvg().start(grid, ArrayRecord(fleet.initial()), rounds, evaluate_fn=fleet.central)

    fleet.run(record(fleet.server(main), path), record(fleet.message_client(), announce=False))


def main(times, folder):
    moments = random.Random(0)
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        serve(folder / "warm-up.h5", nowhere.fileno(), 1)
    for number in range(times):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                serve(folder / f"{number}.h5", writing, 10**6)
            finally:
                os._exit(1)
        os.close(writing)
        with os.fdopen(reading, "rb", buffering=0) as headings:
            seen = b"".join(headings.read(1) for _ in range(moments.randrange(12)))
            time.sleep(moments.uniform(0, 0.05))
            os.kill(child, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
            print(len(seen + headings.read()) - 1, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
