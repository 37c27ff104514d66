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
    """Counts the cores that this process may keep busy: those it may run on, within its container's quota."""
    wanted = os.environ.get("DEPLOYKIT_THREADS")
    if wanted:
        if not wanted.isdecimal() or int(wanted) == 0:
            raise UsageError(f"DEPLOYKIT_THREADS is {wanted!r}; give a whole number above 0.")
        return int(wanted)
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))
    else:
        allowed = os.cpu_count() or 1
    return min(allowed, cpu_quota() or allowed)


@cache
def cpu_quota(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int | None:
    """Returns the tightest CPU limit of this process's control group and those above it, or None if there is none.

    The limit is in cores, rounded up. Both versions of control groups are read.
    """
    if not membership.exists():
        return None
    quotas = []
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        is_version_1 = controllers != ""
        if is_version_1 and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):  # a container sees its own group at the root
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_version_1 else ("cpu.max",)
            with suppress(OSError, ValueError):  # no such file, or `max`
                quota, period = " ".join((root / controllers / folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


@cache
def _cpuinfo(*keys: str) -> str:
    """Returns the value of the first line of /proc/cpuinfo that has one of these keys, or an empty string."""
    path = Path("/proc/cpuinfo")
    if not path.exists():
        return ""
    any_key = "|".join(keys)
    match = re.search(rf"^(?:{any_key})\s*: (.*)$", path.read_text(), re.MULTILINE)
    return match[1] if match else ""


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def cpu_features() -> tuple[str, ...]:
    """Returns the instruction sets that decide which kernels run. They are known on Linux only."""
    flags = _cpuinfo("flags", "Features").split()
    return tuple(feature for feature in _KERNEL_FEATURES if feature in flags)
