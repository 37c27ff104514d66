"""This machine's memory, and this process's use of it."""

import ctypes
import gc
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

# The parameters of `mallopt`, as glibc's malloc.h numbers them.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def memory_bytes() -> int | None:
    """Returns the memory that this machine has, or that its container may use. Returns None on Windows."""
    if not hasattr(os, "sysconf"):
        return None
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # no such file, or `max`
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def peak_memory_bytes() -> int | None:
    """Returns the most memory that this process has held at once, or None on Windows."""
    status = Path("/proc/self/status")
    # Preferred, because on Linux `getrusage` starts at the parent's peak. Some sandboxes leave the line out.
    if status.exists():
        line = re.search(r"VmHWM:\s*(\d+)", status.read_text(errors="replace"))
        if line:
            return 1024 * int(line[1])
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def keep_freed_memory() -> None:
    """Stops glibc from returning each freed tensor to the system, which costs a training step a quarter of its time.

    It holds for the whole process, so only the command line calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)


def return_freed_memory() -> None:
    """Gives the system what glibc holds on to after a model has been closed."""
    gc.collect()
    trim_heaps()


def trim_heaps() -> None:
    """Gives the system the memory that was freed. glibc would keep that of each thread for that thread alone."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
