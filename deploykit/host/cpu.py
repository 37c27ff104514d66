"""This machine's processor: how many cores may be used, and which instruction sets they have."""

import math
import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from deploykit.errors import UsageError

_KERNEL_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8", "asimddp", "i8mm")


def cores() -> int:
    """How many threads to keep busy: the cores that this process may run on, within its container's quota."""
    if wanted := os.environ.get("DEPLOYKIT_THREADS"):
        if not wanted.isdecimal() or not int(wanted):
            raise UsageError(f"DEPLOYKIT_THREADS is {wanted!r}; give a whole number above 0.")
        return int(wanted)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cpu_quota() or allowed)


@cache
def cpu_quota(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The tightest limit of this process's control group and those above it, in version 1 or 2, rounded up."""
    quotas = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):  # a container sees its own group at the root
            with suppress(OSError, ValueError):  # no such file, or `max`
                quota, period = " ".join((root / controllers / folder / name).read_text() for name in names).split()
                quotas += [math.ceil(int(quota) / int(period))] * (int(quota) > 0)
    return min(quotas, default=None)


@cache
def _cpuinfo(*keys: str) -> str:
    path = Path("/proc/cpuinfo")
    match = re.search(rf"^(?:{'|'.join(keys)})\s*: (.*)$", path.read_text() if path.exists() else "", re.MULTILINE)
    return match[1] if match else ""


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def cpu_features() -> tuple[str, ...]:
    """The instruction sets that decide which kernels run. Known on Linux only."""
    flags = _cpuinfo("flags", "Features").split()
    return tuple(feature for feature in _KERNEL_FEATURES if feature in flags)
