"""glibc's allocator, set for a server: keep freed memory while busy, and give it back when idle."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Left alone, glibc returns each image's buffers to the kernel, and the next image pays to fault them in."""
    if _libc:
        # Below Pillow's 16 MB blocks, or each lane's heap would keep its largest picture, outside the budget.
        _libc.mallopt(_M_MMAP_THRESHOLD, 12 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def release_freed_memory() -> None:
    if _libc:
        _libc.malloc_trim(0)
