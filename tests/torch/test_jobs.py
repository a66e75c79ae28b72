import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tracekit_torch import Job
from tracekit_torch.workload.jobs import batches, count_steps


@given(volume=st.integers(0, 40), size=st.integers(1, 50), epochs=st.integers(0, 3), seed=st.integers(0, 2**63))
def test_each_epoch_is_every_sample_once_in_full_batches_and_a_rest(volume, size, epochs, seed):
    job = Job({}, np.arange(volume), size, epochs, seed)
    steps = [rows.tolist() for rows, _ in batches(job, augmented=False)]
    sizes = [size] * (volume // size) + [volume % size] * bool(volume % size)
    assert [len(rows) for rows in steps] == sizes * epochs
    assert count_steps(job) == len(steps)
    for epoch in np.array([row for rows in steps for row in rows]).reshape(epochs, volume):
        assert sorted(epoch) == list(range(volume))


def test_each_epoch_has_its_own_order_and_crops_of_every_kind():
    (first, crops), (second, other_crops) = batches(Job({}, np.arange(3000), 3000, 2, 0), augmented=True)
    assert (first != second).mean() > 0.99
    assert (crops != other_crops).any(axis=1).mean() > 0.9
    assert {*map(tuple, crops)} == {(top, left, flip) for top in range(9) for left in range(9) for flip in (0, 1)}
