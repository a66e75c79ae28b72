"""The variance of a fleet's gradient, against that of the same samples in one place.

With per-sample gradients z_i, client means g_k and N samples held in all, the centralized variance is σ²/N, and the
federated one is Σ_i ‖Σ_{k holding i} (z_i - g_k)‖² / N². A variance is summed over all parameters.
A client that holds a sample twice counts twice in the inner sum.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.sparse import csr_array

from tracekit_torch.workload.samples import Array

_CHUNK = 128
_DRAWS = 20_000


@dataclass(frozen=True)
class Variances:
    """The two variances, and what lies behind their ratio."""

    clients: int
    """K: the clients that hold samples."""
    samples: int
    """N, in which a sample counts each time that it is held."""
    shared_samples: int
    """Distinct samples that are held more than once."""
    bound: int
    """The most that `federated / centralized` can be: K, or how often one sample is held if that is more.

    By Cauchy-Schwarz, a sample held t times adds at most t times what t different samples would.
    """
    picked: int
    centralized: float
    federated: float
    covariance: float
    """The part of `federated` that comes from samples held more than once."""
    participation: float
    """What picking only `picked` clients at random adds: their weighted mean's squared error."""


def variances(
    gradients: Callable[[Array], Array], partitions: Sequence[Array], picked: int, seed: int = 0
) -> Variances:
    """Compare the variances, given each client's sample indices and a function from indices to their gradients."""
    partitions = [indices for indices in partitions if len(indices)]
    sizes = np.array([len(indices) for indices in partitions])
    total, within = int(sizes.sum()), 0.0
    means = np.empty((len(partitions), gradients(partitions[0][:1]).shape[1]), np.float32)
    for client, indices in enumerate(partitions):
        mean = np.zeros(means.shape[1])
        for start in range(0, len(indices), _CHUNK):
            rows = gradients(indices[start : start + _CHUNK])
            mean += rows.sum(0) / len(indices)
            within += _squares(rows).sum()
        means[client] = mean
        within -= len(indices) * float(mean @ mean)

    owners = np.repeat(np.arange(len(partitions)), sizes)
    held = csr_array((np.ones(total, np.float32), (np.concatenate(partitions), owners)))
    shared, crossed = np.flatnonzero(held.sum(1) > 1), 0.0
    lengths = _squares(means)
    for start in range(0, len(shared), _CHUNK):
        holders = held[shared[start : start + _CHUNK]]
        rows, times, pulls = gradients(shared[start : start + _CHUNK]), holders.sum(1), holders @ means
        apart = times * _squares(rows) - 2 * np.einsum("ij,ij->i", rows, pulls) + holders @ lengths
        crossed += float((_squares(times[:, None] * rows - pulls) - apart).sum())

    means -= (sizes / total).astype(np.float32) @ means
    products = (means @ means.T).astype(np.float64)
    between, picked = float(sizes @ products.diagonal()), min(picked, len(partitions))
    return Variances(
        clients=len(partitions),
        samples=total,
        shared_samples=len(shared),
        bound=max(len(partitions), int(held.sum(1).max())),
        picked=picked,
        centralized=max(within + between, 0) / total**2,
        federated=max(within + crossed, 0) / total**2,
        covariance=crossed / total**2,
        participation=_picking_error(products, sizes, picked, seed),
    )


def _squares(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows).astype(np.float64)


def _picking_error(products: Array, sizes: Array, picked: int, seed: int) -> float:
    """The squared error, averaged over all picks or else over random ones. The weights leave it no closed form."""
    clients = len(sizes)
    if picked in (0, clients):
        return 0.0
    generator = np.random.default_rng(seed)
    picks = np.array(
        list(combinations(range(clients), picked))
        if math.comb(clients, picked) <= _DRAWS
        else [generator.choice(clients, picked, replace=False) for _ in range(max(_DRAWS * 10 // picked, 500))]
    )
    shares = sizes[picks] / sizes[picks].sum(1, keepdims=True)
    weights = csr_array((shares.ravel(), picks.ravel(), np.arange(0, picks.size + 1, picked)), (len(picks), clients))
    return float((weights.T @ weights).multiply(products).sum() / len(picks))
