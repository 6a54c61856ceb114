"""The C library's allocator, set up for training."""

import ctypes
import os
import platform
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def reuse_freed_memory() -> None:
    """By default glibc hands large tensors back to the system, and every step then pays to get them again.

    This affects the whole process, so only processes that are ours call it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**30)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        # PyTorch then asks for huge pages, which spares a large network's first step most of its page faults.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
