"""The limits that Linux control groups, and so containers, put on this process."""

from pathlib import Path

_NO_LIMIT = 2**60  # cgroup v1 writes a number above this where there is none


def memory_limit_mb(root: Path = Path("/")) -> float | None:
    texts = read_each(root, "", "memory.max") + read_each(root, "memory", "memory.limit_in_bytes")
    return min((int(text) / 1e6 for text in texts if text.isdigit() and int(text) < _NO_LIMIT), default=None)


def read_each(root: Path, controller: str, name: str) -> list[str]:
    """A file's text in this process's group and each one above it. `controller` is for v1, and empty for v2."""
    lines = [line.split(":", 2) for line in read_text(root / "proc/self/cgroup").splitlines()]
    own = [Path(path.lstrip("/")) for _, controllers, path in lines if controller in controllers.split(",")]
    groups = sorted({Path(), *own, *(parent for group in own for parent in group.parents)})
    return [read_text(root / "sys/fs/cgroup" / controller / group / name) for group in groups]


def read_text(path: Path) -> str:
    """Empty if this system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
