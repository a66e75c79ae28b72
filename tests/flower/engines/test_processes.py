import os

import pytest

from tracekit_flower.engines import processes

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "1000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({**V1, "cpu/cpu.cfs_quota_us": "-1\n"}, 8),
        ({**V1, "cpu/cpu.cfs_quota_us": "200000\n"}, 2),
    ],
)
def test_the_usable_cores_are_those_of_the_affinity_within_a_containers_quota(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(processes, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8)), raising=False)
    assert processes.usable_cores() == cores
