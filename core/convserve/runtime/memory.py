"""glibc's allocator, set to keep freed memory for reuse, and to give it back on request."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Left alone, glibc returns each image's buffers to the kernel, and the next image pays to fault them in."""
    if _libc:
        # Below Pillow's 16 MB blocks, or each lane's heap would keep its largest image, outside the budget.
        _libc.mallopt(_M_MMAP_THRESHOLD, 12 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def limit_heaps(count: int) -> None:
    """Left alone, each thread gets a heap, and all but the first keep up to 64 MB that cannot be released."""
    if _libc:
        _libc.mallopt(_M_ARENA_MAX, count)


def keep_all_freed_memory() -> None:
    """For training, where faulting in the largest activations anew can take a quarter of each step."""
    if _libc:
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    if _libc:
        _libc.malloc_trim(0)
