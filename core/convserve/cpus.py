"""How many cores this process may really use, and what they can do."""

import math
import os
from pathlib import Path

from convserve.cgroups import read_each, read_text


def cpu_budget(root: Path = Path("/")) -> int:
    """The lesser of the affinity mask and the cgroup quota, rounded up. `os.cpu_count` sees neither."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(math.ceil(quota) for quota in _quotas(root))])


def has_bf16() -> bool:
    """Whether this is an x86 CPU with bfloat16 arithmetic. Only Linux tells."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_flags())


def has_amx() -> bool:
    """Whether it has Intel's matrix units, which make bf16 arithmetic many times cheaper."""
    return "amx_bf16" in _flags()


def _flags() -> list[str]:
    return read_text(Path("/proc/cpuinfo")).split()


def _quotas(root: Path) -> list[float]:
    """Cores allowed by this process's cgroup and each one above it, in cgroup v2 and v1."""
    limits = [text.split() for text in read_each(root, "", "cpu.max")]
    quotas, periods = read_each(root, "cpu", "cpu.cfs_quota_us"), read_each(root, "cpu", "cpu.cfs_period_us")
    limits += map(list, zip(quotas, periods, strict=True))
    return [int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()]
