"""What this machine offers: cores, instruction sets and devices."""

import ctypes
import math
import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from deploykit.errors import UnavailableError, UsageError

_KERNEL_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8", "asimddp", "i8mm")
_LEAST_CUDA = 13
_LEAST_CAPABILITY = (7, 5)
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


@dataclass(frozen=True)
class Device:
    kind: Literal["auto", "cpu", "cuda"]
    index: int = 0

    @classmethod
    def parse(cls, text: str) -> "Device":
        if text == "auto":
            return cls("auto")
        if text == "cpu":
            return cls("cpu")
        if match := re.fullmatch(r"cuda(?::(\d+))?", text):
            return cls("cuda", int(match[1] or 0))
        raise UsageError(f"Unknown device {text!r}: use auto, cpu or cuda:N.")

    def __str__(self) -> str:
        return f"cuda:{self.index}" if self.kind == "cuda" else self.kind


CPU = Device("cpu")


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


def memory_bytes() -> int | None:
    """What this machine has, or its container may use. None on Windows."""
    if not hasattr(os, "sysconf"):
        return None
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # no such file, or `max`
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def peak_memory_bytes() -> int | None:
    """Of this process. None on Windows."""
    status = Path("/proc/self/status")
    # Preferred, because on Linux `getrusage` starts at the parent's peak. Some sandboxes leave the line out.
    if status.exists() and (line := re.search(r"VmHWM:\s*(\d+)", status.read_text(errors="replace"))):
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
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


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


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    memory_bytes: int

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


@dataclass(frozen=True)
class Cuda:
    """What the NVIDIA driver reports. `problem` says why there are no GPUs."""

    gpus: tuple[Gpu, ...] = ()
    version: str | None = None
    problem: str = ""


@cache
def cuda() -> Cuda:
    """Asks the driver itself, which needs no package and respects CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return Cuda(problem="no NVIDIA driver is installed")

    def number(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(result), *arguments)
        return result.value

    encoded = number("cuDriverGetVersion")
    version = f"{encoded // 1000}.{encoded % 1000 // 10}"
    if status := driver.cuInit(0):
        return Cuda(version=version, problem=f"the NVIDIA driver finds no usable GPU (CUDA error {status})")
    gpus = []
    for index in range(number("cuDeviceGetCount")):
        handle, name, memory = number("cuDeviceGet", index), ctypes.create_string_buffer(256), ctypes.c_size_t()
        driver.cuDeviceGetName(name, len(name), handle)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)
        major, minor = (number("cuDeviceGetAttribute", attribute, handle) for attribute in _CAPABILITY_ATTRIBUTES)
        gpus.append(Gpu(name.value.decode(), (major, minor), memory.value))
    return Cuda(tuple(gpus), version, "" if gpus else "the NVIDIA driver finds no GPU")


def hardware(device: Device) -> str:
    """What decides which kernels run there."""
    if device.kind == "cuda":
        return f"{require_gpu(device)}, CUDA {cuda().version}"
    caps = [f"held to {cap}" for prefix in ("ONEDNN", "DNNL") if (cap := os.environ.get(f"{prefix}_MAX_CPU_ISA"))]
    return ", ".join(filter(None, [cpu_name(), " ".join(cpu_features()), *caps]))


def require_gpu(device: Device) -> Gpu:
    found = cuda()
    if device.index >= len(found.gpus):
        cause = found.problem or f"this machine has {len(found.gpus)} GPUs, counted from 0"
        raise UnavailableError(f"{cause}; see `deploykit doctor`, or use a CPU runtime")
    return found.gpus[device.index]


def require_cuda_13(device: Device) -> Gpu:
    """For a library that is built for CUDA 13, as the current TensorRT, ONNX Runtime and PyTorch are."""
    gpu, version = require_gpu(device), cuda().version or "0"
    if int(version.partition(".")[0]) < _LEAST_CUDA:
        raise UnavailableError(
            f"it needs CUDA 13, and this driver has {version}; install NVIDIA driver 580 or newer, or use --device cpu"
        )
    if gpu.capability < _LEAST_CAPABILITY:
        raise UnavailableError(f"it needs compute capability 7.5 or more, and this GPU is {gpu}; use --device cpu")
    return gpu


def require_gpu_for_torch(built_for_cuda: str | None, device: Device) -> Gpu:
    """`built_for_cuda` is `torch.version.cuda`. A build for CUDA 12 also runs on older drivers and GPUs."""
    needs_13 = int((built_for_cuda or "0").partition(".")[0]) >= _LEAST_CUDA
    return require_cuda_13(device) if needs_13 else require_gpu(device)
