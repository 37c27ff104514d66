"""The devices that this machine has, and whether a library can use its GPUs."""

import ctypes
import os
import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

from deploykit.common.host.cpu import cpu_features, cpu_name
from deploykit.errors import UnavailableError, UsageError
from deploykit.spelling import flag

_MIN_CUDA = 13
_MIN_CAPABILITY = (7, 5)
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
    """Finds the GPUs by asking the driver itself, which needs no package and respects CUDA_VISIBLE_DEVICES."""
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
    status = driver.cuInit(0)
    if status != 0:
        return Cuda(version=version, problem=f"the NVIDIA driver finds no usable GPU (CUDA error {status})")
    gpus = []
    for index in range(number("cuDeviceGetCount")):
        handle = number("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), handle)
        memory = ctypes.c_size_t()
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)
        major, minor = (number("cuDeviceGetAttribute", attribute, handle) for attribute in _CAPABILITY_ATTRIBUTES)
        gpus.append(Gpu(name.value.decode(), (major, minor), memory.value))
    if not gpus:
        return Cuda(version=version, problem="the NVIDIA driver finds no GPU")
    return Cuda(tuple(gpus), version)


def hardware(device: Device) -> str:
    """Describes a device by everything that decides which kernels run on it."""
    if device.kind == "cuda":
        return f"{require_gpu(device)}, CUDA {cuda().version}"
    parts = [cpu_name(), " ".join(cpu_features())]
    if cap := _instruction_cap():
        parts.append(f"held to {cap}")
    return ", ".join(part for part in parts if part)


def has_bfloat16() -> bool:
    """Tells whether the CPU computes in bfloat16. OpenVINO also claims so where it would emulate it, or is capped."""
    cap = _instruction_cap().upper()
    return "avx512_bf16" in cpu_features() and (not cap or any(name in cap for name in ("BF16", "AMX", "ALL")))


def _instruction_cap() -> str:
    return os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or ""


def require_gpu(device: Device) -> Gpu:
    """Returns the device's GPU, or raises UnavailableError if this machine lacks it."""
    found = cuda()
    if device.index >= len(found.gpus):
        cause = found.problem or f"this machine has {len(found.gpus)} GPUs, counted from 0"
        raise UnavailableError(f"{cause}; see `deploykit doctor`, or use a CPU runtime")
    return found.gpus[device.index]


def require_cuda_13(device: Device) -> None:
    """Raises UnavailableError unless a build for CUDA 13, such as today's TensorRT or PyTorch, can use the GPU."""
    gpu = require_gpu(device)
    version = cuda().version or "0"
    if _major(version) < _MIN_CUDA:
        raise UnavailableError(
            f"it needs CUDA 13, and this driver has {version}; "
            f"install NVIDIA driver 580 or newer, or use {flag('device', 'cpu')}"
        )
    if gpu.capability < _MIN_CAPABILITY:
        raise UnavailableError(
            f"it needs compute capability 7.5 or more, and this GPU is {gpu}; use {flag('device', 'cpu')}"
        )


def require_gpu_for_torch(built_for_cuda: str | None, device: Device) -> None:
    """Raises UnavailableError if this build of torch cannot use the device's GPU.

    `built_for_cuda` is `torch.version.cuda`. A build for CUDA 12 also runs on older drivers and GPUs.
    """
    require_gpu(device)
    if built_for_cuda and _major(built_for_cuda) >= _MIN_CUDA:
        require_cuda_13(device)


def _major(version: str) -> int:
    return int(version.partition(".")[0])
