import os

import pytest

from convserve.cgroups import memory_limit_mb
from convserve.cpus import cpu_budget


def root_with(files, root):
    own = "4:memory:/pod/app\n1:cpu,cpuacct:/pod/app\n0::/pod/app"
    for name, text in (
        {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": own}
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "6400000 100000"}, 16),
        ({"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_the_budget_is_the_least_of_affinity_and_quotas(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    assert cpu_budget(root_with(files, tmp_path)) == cores


@pytest.mark.parametrize(
    ("files", "megabytes"),
    [
        ({}, None),
        ({"memory.max": "max"}, None),
        ({"memory.max": "512000000"}, 512),
        ({"pod/memory.max": "1000000000", "pod/app/memory.max": "2000000000"}, 1000),
        ({"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
        ({"memory/memory.limit_in_bytes": "512000000"}, 512),
        ({"memory/pod/app/memory.limit_in_bytes": "256000000"}, 256),
    ],
)
def test_the_memory_limit_is_the_least_of_any_group_above(tmp_path, files, megabytes):
    assert memory_limit_mb(root_with(files, tmp_path)) == megabytes
