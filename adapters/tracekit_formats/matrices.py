"""Client-by-label matrices, and the .npy files that hold them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import TracekitError
from tracekit.format import limits
from tracekit_formats.columns import Floats, is_whole
from tracekit_formats.options import Document


def label_counts(matrix: NDArray[Any], labels: Sequence[str]) -> Iterator[dict[str, int]]:
    """Each row's counts by label, without the zeros."""
    for row in matrix:
        held = np.flatnonzero(row)
        yield dict(zip([labels[place] for place in held.tolist()], row[held].astype(np.int64).tolist(), strict=True))


def scaled_to(shares: Floats, totals: Floats) -> NDArray[Any]:
    """Whole counts in the proportions of each row of `shares`, which add up to that row's total."""
    from scipy.sparse import csr_array

    from tracekit.planning.rounding import largest_remainder

    return largest_remainder(csr_array(shares), totals.astype(np.int64), np.zeros(len(totals))).toarray()


def read_npy(path: Path) -> Document:
    try:
        matrix = np.asarray(np.lib.format.open_memmap(path, "r"))
    except Exception as error:  # The header is parsed as Python, which fails in many ways.
        raise TracekitError(f"it is not an .npy file of plain numbers ({error}). Pickles are never loaded.") from None
    if matrix.ndim != 2 or matrix.dtype.kind not in "iuf" or not matrix.size:
        raise TracekitError(f"it holds {matrix.dtype} of shape {matrix.shape}. It needs counts: clients by labels.")
    limits.require("the matrix", len(matrix), limits.CLIENTS, "rows")
    limits.require("the matrix", matrix.shape[1], limits.CLIENTS, "columns")
    step = max(1, 2**22 // matrix.shape[1])
    for start in range(0, len(matrix), step):
        if len(wrong := np.argwhere(~is_whole(matrix[start : start + step].astype(float)))):
            row, column = start + wrong[0][0], wrong[0][1]
            raise TracekitError(
                f"row {row}, column {column} holds {matrix[row, column]}, which is not a count. "
                "For shares, use a CSV file with a column `total`."
            )
    counts = label_counts(matrix, [str(label) for label in range(matrix.shape[1])])
    return {"clients": [client_with(str(number), held) for number, held in enumerate(counts)]}


def client_with(name: str, counts: dict[str, int]) -> Document:
    return {"id": name, "volume": sum(counts.values()), "label_counts": counts}
