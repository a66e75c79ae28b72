"""Made-up fleets, drawn as in Nygård's thesis."""

import numpy as np
from scipy.sparse import csr_array

from tracekit.errors import TracekitError, public
from tracekit.format.columns import Column, Numbers, Text
from tracekit.format.encoding import complete, offsets_of, shape_of
from tracekit.format.trace import Trace
from tracekit.planning import limits, rounding
from tracekit.planning.fleet import count_columns
from tracekit.schema import Client, Run
from tracekit.seeds import derive_seed

BATCH_SIZES = (16, 32, 64, 128)
EPOCHS = (1, 3, 5, 7)
MAX_CELLS = 10**9


@public
def synth(clients: int = 20, alpha: float = 0.5, samples: int = 50_000, classes: int = 10, seed: int = 0) -> Trace:
    """A fleet whose volumes, labels, batch sizes and epochs differ from client to client.

    The classes are equally large. Each in turn is split, by one draw from a Dirichlet distribution, over the clients
    that still hold less than an equal share: the smaller `alpha`, the more skew. A client that this leaves with
    nothing gets one sample from a client with many.

    >>> sum(client.volume for client in synth(clients=4, samples=100).clients)
    100
    """
    limits.check_whole("--clients", clients, most=limits.MAX_CLIENTS // 10)
    limits.check_whole("--samples", samples, most=limits.MAX_SAMPLES)
    limits.check_whole("--classes", classes, most=100_000)
    limits.check_whole("--seed", seed, 0)
    limits.check_positive("--alpha", alpha, 1e12)
    if samples < max(clients, classes):
        raise TracekitError(
            f"{samples:,} samples are too few for {clients:,} clients and {classes:,} classes, which need one each. "
            "Raise --samples."
        )
    if clients * classes > MAX_CELLS:
        raise TracekitError(f"--clients times --classes can be at most {MAX_CELLS:,}.")
    generator = np.random.default_rng(derive_seed(int(seed), "synth"))
    columns: dict[str, Column] = {
        "id": Text.of([str(number) for number in range(clients)]),
        "batch_size": Numbers(generator.choice(BATCH_SIZES, clients)),
        "epochs": Numbers(generator.choice(EPOCHS, clients)),
    }
    counts = _fill_empty_clients(_split_classes(generator, clients, alpha, samples, classes).T.tocsr())
    columns |= count_columns(counts, [str(number) for number in range(classes)])
    run = Run(source="synthetic", seed=seed, config={"alpha": float(alpha)})
    return Trace(complete(shape_of(Client), clients, columns), run=run)


def _split_classes(generator: np.random.Generator, clients: int, alpha: float, samples: int, classes: int) -> csr_array:
    """How many samples of each class each client gets, with a row for each class."""
    held = np.zeros(clients, np.int64)
    holders, amounts = [], []
    for total in samples // classes + (np.arange(classes) < samples % classes):
        wanting = np.flatnonzero(held < samples / clients)
        shares = generator.dirichlet(np.full(len(wanting), alpha))
        dealt = rounding.systematic(shares, total[None], generator.random(1))[0]
        held[wanting] += dealt
        # Narrow types until the end, since a large fleet has tens of millions of counts.
        holders.append(wanting[dealt > 0].astype(np.int32))
        amounts.append(dealt[dealt > 0].astype(np.min_scalar_type(-1 - total)))
    offsets = offsets_of([len(part) for part in holders]).astype(np.int32)
    return csr_array((np.concatenate(amounts), np.concatenate(holders), offsets), shape=(classes, clients))


def _fill_empty_clients(counts: csr_array) -> csr_array:
    """Move one sample to each empty client, since most apps cannot train on nothing."""
    empty = np.flatnonzero(np.diff(counts.indptr) == 0)
    if not len(empty):
        return counts
    spare = counts.data.astype(np.int64)
    spare[counts.indptr[:-1][np.diff(counts.indptr) > 0]] -= 1
    order = np.argsort(-spare, kind="stable")
    givers = order[np.searchsorted(np.cumsum(spare[order]), np.arange(len(empty)), side="right")]
    cells = (np.concatenate([empty, rounding.entry_rows(counts)[givers]]), np.tile(counts.indices[givers], 2))
    return counts + csr_array((np.repeat([1, -1], len(empty)), cells), shape=counts.shape)
