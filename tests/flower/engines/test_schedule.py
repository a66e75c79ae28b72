from hypothesis import given
from hypothesis import strategies as st

from tracekit_flower.engines.mailbox import Job
from tracekit_flower.engines.schedule import Schedule


def filled(costs, workers, nodes=None, shares=False):
    schedule = Schedule(workers, shares)
    jobs = [Job(None, node, "train", 0, cost) for node, cost in zip(nodes or range(len(costs)), costs, strict=True)]
    for job in jobs:
        schedule.add(job)
    return schedule, jobs


def test_jobs_go_singly_until_they_prove_cheap_and_then_in_equal_parts():
    schedule, _ = filled([1] * 101, workers=2)
    schedule.finish(first := schedule.take(), seconds=1e-6)
    assert [len(first), len(schedule.take()), len(schedule.take())] == [1, 50, 50]


def test_slow_jobs_go_singly_dearest_first():
    schedule, _ = filled([1, 50, 7, 20], workers=1)
    taken = []
    while schedule:
        schedule.finish(batch := schedule.take(), seconds=batch[0].cost)
        taken.append([job.cost for job in batch])
    assert taken == [[50], [20], [7], [1]]


@given(st.lists(st.integers(0, 50), min_size=4), st.integers(1, 4))
def test_shares_differ_by_at_most_one_job(costs, workers):
    schedule, _ = filled(costs, workers, shares=True)
    loads = [sum(job.cost for job in schedule.take()) for _ in range(workers) if schedule]
    assert not schedule
    assert max(loads) - min(loads) <= max(costs)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), min_size=1), st.booleans(), st.sampled_from([0, 1]))
def test_every_job_runs_once_and_each_nodes_in_order_never_two_at_a_time(work, shares, seconds):
    schedule, jobs = filled([cost for _, cost in work], 2, [node for node, _ in work], shares)
    done = []
    while schedule:
        batches = [schedule.take() for _ in range(2) if schedule]
        together = [job for batch in batches for job in batch]
        assert len({job.node for job in together}) == len(together)
        done += together
        for batch in batches:
            schedule.finish(batch, seconds)
    assert sorted(done, key=lambda job: job.node) == sorted(jobs, key=lambda job: job.node)
