"""Where PyTorch computes, and on how many threads."""

import logging

import torch

from deploykit.common.host import machine
from deploykit.common.host.cpu import cores
from deploykit.common.host.machine import Device, require_gpu_for_torch
from deploykit.errors import UnavailableError
from deploykit.spelling import flag

log = logging.getLogger(__name__)


def respect_quota() -> None:
    """Limits torch, in the whole process, to the cores that a container may use. It would count the host's."""
    torch.set_num_threads(min(torch.get_num_threads(), cores()))


def torch_device(text: str, local_rank: int = 0) -> torch.device:
    device = Device.parse(text)
    if device.kind == "cpu":
        return torch.device("cpu")
    index = device.index + local_rank
    try:
        if machine.cuda().gpus:
            require_gpu_for_torch(torch.version.cuda, Device("cuda", index))
    except UnavailableError as error:
        if device.kind == "cuda" or index >= len(machine.cuda().gpus):
            raise UnavailableError(f"PyTorch cannot use cuda:{index}: {error}.") from error
        log.warning("PyTorch runs on the CPU, since on the GPU %s.", error)
        return torch.device("cpu")
    if device.kind == "auto" and not torch.cuda.is_available():
        return torch.device("cpu")
    if index >= (found := torch.cuda.device_count()):
        raise UnavailableError(
            f"There is no cuda:{index}: PyTorch sees {found} GPUs here; use {flag('device', 'cpu')}."
        )
    return torch.device("cuda", index)
