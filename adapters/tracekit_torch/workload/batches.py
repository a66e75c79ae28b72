"""The one schedule of shuffles and augmentation, which every path and device follows."""

from collections.abc import Iterator

import numpy as np

from tracekit.seeds import derive_seed
from tracekit_torch.workload.data.pictures import SIDE
from tracekit_torch.workload.jobs import Array, Job

MARGIN = 4
"""Pixels of reflected border, within which a picture is cropped back to its size."""
REFLECTED = np.pad(np.arange(SIDE), MARGIN, "reflect")
"""For each row or column of a picture with its border, the picture's own."""
_SPANS = np.lib.stride_tricks.sliding_window_view(REFLECTED, SIDE)
CROPS = np.stack([_SPANS, _SPANS[:, ::-1]], axis=1)
"""The rows or columns of a crop, by its first edge and whether it is flipped."""


def batches(job: Job, augmented: bool) -> Iterator[tuple[Array, Array | None]]:
    """Each step's positions in `job.indices`, and for each of them the crop's (top, left, flipped) if `augmented`.

    Every epoch is shuffled anew and ends in a smaller batch if samples are left, as with a default DataLoader.
    """
    random = np.random.default_rng(derive_seed(job.seed, "batches"))
    volume, size = len(job.indices), job.batch_size
    for _ in range(job.epochs):
        order = random.permutation(volume)
        crops = random.integers((2 * MARGIN + 1, 2 * MARGIN + 1, 2), size=(volume, 3)) if augmented else None
        for start in range(0, volume, size):
            yield order[start : start + size], None if crops is None else crops[start : start + size]


def count_steps(job: Job) -> int:
    return job.epochs * -(-len(job.indices) // job.batch_size)
