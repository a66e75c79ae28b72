"""What every runner in the race is given, and how it reports back."""

import os
import pickle
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tracekit_torch import Setup

LEARNING_RATE, MOMENTUM = 0.001, 0.9
FOLDER = "TRACEKIT_RACE_FOLDER"


@dataclass
class Client:
    indices: np.ndarray
    batch_size: int
    epochs: int


@dataclass
class Course:
    """The same work twice: as the arguments of a replay, and spelled out for the peers."""

    setup: Setup
    settings: dict
    weights: dict
    clients: list[Client]
    schedule: list[list[int]]


@dataclass
class Result:
    ends: list[float] = field(default_factory=list)
    steps: int = 0
    accuracy: float = float("nan")

    def finish_round(self, steps, accuracy):
        self.ends.append(time.time())
        self.steps += int(steps)
        self.accuracy = float(accuracy)
        (folder() / "result").write_bytes(pickle.dumps(self))


def folder():
    return Path(os.environ[FOLDER])


def read_course():
    return pickle.loads((folder() / "course").read_bytes())
