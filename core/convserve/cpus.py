"""How many cores this process may really use, and what they can do."""

import math
import os
from pathlib import Path


def cpu_budget(root: Path = Path("/")) -> int:
    """The lesser of the affinity mask and the cgroup quota, rounded up. `os.cpu_count` sees neither."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(math.ceil(quota) for quota in _quotas(root))])


def has_bf16() -> bool:
    """Whether this is an x86 CPU with bfloat16 arithmetic. Only Linux tells."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_read(Path("/proc/cpuinfo")).split())


def _quotas(root: Path) -> list[float]:
    """Cores allowed by this process's cgroup and each one above it, in cgroup v2 and v1."""
    mount = root / "sys/fs/cgroup"
    own = [Path(line[4:]) for line in _read(root / "proc/self/cgroup").splitlines() if line.startswith("0::/")]
    groups = {Path(), *own, *(parent for group in own for parent in group.parents)}
    limits = [_read(mount / group / "cpu.max").split() for group in groups]
    limits.append([_read(mount / "cpu/cpu.cfs_quota_us"), _read(mount / "cpu/cpu.cfs_period_us")])
    return [int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
