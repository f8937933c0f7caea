"""Makes glibc's allocator reuse large blocks of memory.

By default it maps each large block anew from the operating system, and the page faults that follow can take longer
than the computation that uses the block. That matters where JAX computes on the CPU. An accelerator keeps such blocks
in its own memory, and its host has many threads, which would only queue for the one heap.
"""

import ctypes
import platform

# The numbers of mallopt's options, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

# What `keep_freed_memory` does, as environment variables for a process that has not started yet.
ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}


def return_freed_memory() -> None:
    """Gives the memory that this process has freed so far back to the operating system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Makes this process keep the memory that it frees, and so stay at its peak size. Without glibc it does nothing."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)  # Never map a block separately.
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never give freed memory back.
    libc.mallopt(_M_ARENA_MAX, 1)  # All threads share one heap.
