from hypothesis import given
from hypothesis import strategies as st

from tracekit_flower.engines.grid import MessageJob
from tracekit_flower.engines.local import JobQueue


def filled(costs, workers, nodes=None, shares=False):
    queue = JobQueue(workers, shares)
    jobs = [
        MessageJob(None, node, "train", 0, cost) for node, cost in zip(nodes or range(len(costs)), costs, strict=True)
    ]
    queue.add(jobs)
    return queue, jobs


def test_jobs_go_singly_until_they_prove_cheap_and_then_in_equal_parts():
    queue, _ = filled([1] * 101, workers=2)
    queue.finish(first := queue.take(), seconds=1e-6)
    assert [len(first), len(queue.take()), len(queue.take())] == [1, 50, 50]


def test_slow_jobs_go_singly_dearest_first():
    queue, _ = filled([1, 50, 7, 20], workers=1)
    taken = []
    while queue:
        queue.finish(batch := queue.take(), seconds=batch[0].cost)
        taken.append([job.cost for job in batch])
    assert taken == [[50], [20], [7], [1]]


@given(st.lists(st.integers(0, 50), min_size=4), st.integers(1, 4))
def test_shares_differ_by_at_most_one_job(costs, workers):
    queue, _ = filled(costs, workers, shares=True)
    loads = [sum(job.cost for job in queue.take()) for _ in range(workers) if queue]
    assert not queue
    assert max(loads) - min(loads) <= max(costs)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), min_size=1), st.booleans(), st.sampled_from([0, 1]))
def test_every_job_runs_once_and_each_nodes_in_order_never_two_at_a_time(work, shares, seconds):
    queue, jobs = filled([cost for _, cost in work], 2, [node for node, _ in work], shares)
    done = []
    while queue:
        batches = [queue.take() for _ in range(2) if queue]
        together = [job for batch in batches for job in batch]
        assert len({job.node for job in together}) == len(together)
        done += together
        for batch in batches:
            queue.finish(batch, seconds)
    assert sorted(done, key=lambda job: job.node) == sorted(jobs, key=lambda job: job.node)
