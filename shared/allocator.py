"""Tuning of glibc's malloc. Every function is a no-op with another C library."""

import ctypes
import platform
from typing import Final

MMAP_THRESHOLD_BYTES: Final = 32 << 20
"""The size of the largest gRPC message."""
TRIM_THRESHOLD_BYTES: Final = 4 * MMAP_THRESHOLD_BYTES
"""gRPC holds three copies of a message while the previous message is being processed."""

_M_TRIM_THRESHOLD: Final = -1
_M_MMAP_THRESHOLD: Final = -3
_M_ARENA_MAX: Final = -8
_GLIBC: Final = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory(
    *,
    mmap_threshold_bytes: int = MMAP_THRESHOLD_BYTES,
    trim_threshold_bytes: int = TRIM_THRESHOLD_BYTES,
    single_arena: bool = True,
) -> None:
    """Make malloc retain freed buffers for reuse, which avoids faulting their pages in again.

    Allocations below `mmap_threshold_bytes` come from the heap, which shrinks only when more than
    `trim_threshold_bytes` is free at its top. With `single_arena` all threads share one heap, which
    bounds the retained memory. The defaults suit a gRPC server, where the page faults of a message
    cost more than recognising its chips.
    """
    if _GLIBC:
        if single_arena:
            _GLIBC.mallopt(_M_ARENA_MAX, 1)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, mmap_threshold_bytes)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, trim_threshold_bytes)


def trim_heap() -> None:
    """Return all free heap pages to the kernel."""
    if _GLIBC:
        _GLIBC.malloc_trim(ctypes.c_size_t(0))
