"""What this machine can run, and what to do about what it cannot."""

import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.core.sampling import Sampling
from deploykit.common.host import machine
from deploykit.common.host.cpu import cores, cpu_features, cpu_name
from deploykit.common.host.machine import CPU, Device
from deploykit.errors import first_line
from deploykit.runtime.engines.registry import RUNTIMES
from deploykit.runtime.media.dali import DaliFrontEnd, dali_install_command
from deploykit.version import __version__

# Each pattern matches packages that install the same files, so that the last one installed silently wins.
_CLASHING = (
    r"onnxruntime(-gpu|-openvino|-directml|-training)?",
    r"nvidia-dali(-nightly|-weekly)?-cuda\d+",
    r"tensorrt-cu\d+-bindings",
    r"tensorrt-rtx-cu\d+-bindings",
    r"torch-tensorrt(-rtx)?",
    r"pillow(-simd)?",
)


@dataclass(frozen=True)
class Part:
    """Whether one runtime or front end works on one device. If not, `reason` says why and `install` may help."""

    kind: str
    name: str
    device: str
    usable: bool
    reason: str
    install: str


@dataclass(frozen=True)
class Diagnosis:
    system: str
    cpu: str
    cpu_features: tuple[str, ...]
    driver: str
    gpus: tuple[str, ...]
    parts: tuple[Part, ...]
    clashes: tuple[str, ...]


def diagnose() -> Diagnosis:
    cuda = machine.cuda()
    cpu = f"{cpu_name()}, {cores()} cores"
    if instruction_cap := os.environ.get("ONEDNN_MAX_CPU_ISA"):
        cpu += f"; OpenVINO is held to {instruction_cap}"
    gpus = (f"cuda:{index} {gpu}, {gpu.memory_bytes / 2**30:.0f} GiB" for index, gpu in enumerate(cuda.gpus))
    return Diagnosis(
        system=f"deploykit {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}",
        cpu=cpu,
        cpu_features=cpu_features(),
        driver=cuda.problem or f"{_driver_release()}, for CUDA up to {cuda.version}",
        gpus=tuple(gpus),
        parts=tuple(_parts()),
        clashes=tuple(clashes(distribution.name for distribution in metadata.distributions())),
    )


def clashes(installed: Iterable[str]) -> Iterator[str]:
    """Yields a message for each group of installed packages that overwrite each other."""
    names = sorted({re.sub(r"[_.]", "-", name).lower() for name in installed if name})
    for pattern in _CLASHING:
        found = [name for name in names if re.fullmatch(pattern, name)]
        if len(found) > 1:
            yield f"{' and '.join(found)} overwrite each other; run `pip uninstall {' '.join(found)}`, then install one"


def _driver_release() -> str:
    path = Path("/proc/driver/nvidia/version")
    match = path.exists() and re.search(r"\b\d+\.\d+(\.\d+)?\b", path.read_text())
    return f"NVIDIA {match[0]}" if match else "NVIDIA"


def _parts() -> Iterator[Part]:
    for runtime in RUNTIMES.values():
        for device in map(Device.parse, runtime.takes):
            install = runtime.install_for(device)
            yield _try_part("runtime", runtime.name, device, install, partial(runtime.require, device))
    yield _try_part("front end", "cpu", CPU, "pip install av", partial(__import__, "av"))
    for device in (CPU, Device("cuda")):
        yield _try_part("front end", "dali", device, dali_install_command(), partial(_start_dali, device))


def _start_dali(device: Device) -> None:
    preprocessing = Preprocessing(resize=(32, 32), interpolation="bilinear", mean=(0, 0, 0), std=(1, 1, 1))
    DaliFrontEnd(InputSpec(height=32, width=32), preprocessing, Sampling(), device)


def _try_part(kind: str, name: str, device: Device, install: str, attempt: Callable[[], object]) -> Part:
    try:
        attempt()
    except Exception as error:  # a diagnosis must survive whatever a broken install raises
        reason = first_line(error).partition("; see `deploykit doctor`")[0]
        return Part(kind, name, str(device), False, reason, install)
    return Part(kind, name, str(device), True, "", install)
