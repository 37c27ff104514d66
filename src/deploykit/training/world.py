"""The processes of a run: one, or those that torchrun started."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed, nn

from deploykit import machine
from deploykit.errors import UnavailableError
from deploykit.machine import Device, cores, require_gpu_for_torch

log = logging.getLogger(__name__)


def respect_quota() -> None:
    """torch counts the host's cores, whatever a container may use. This holds for the whole process."""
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
        raise UnavailableError(f"There is no cuda:{index}: PyTorch sees {found} GPUs here; use --device cpu.")
    return torch.device("cuda", index)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes."""
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(totals)
        return totals.tolist()

    def share_buffers(self, module: nn.Module) -> None:
        """Gives every process the leader's batch-norm statistics, which are the ones that get saved."""
        for buffer in module.buffers() if self.size > 1 else ():
            distributed.broadcast(buffer, src=0)

    def parallel(self, module: nn.Module) -> nn.Module:
        if self.size == 1:
            return module
        # A quantizer that only the other target uses gets no gradient.
        return nn.parallel.DistributedDataParallel(module, broadcast_buffers=False, find_unused_parameters=True)


@contextmanager
def joined(device_name: str) -> Iterator[World]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World(torch_device(device_name))
        return
    device = torch_device(device_name, int(os.environ.get("LOCAL_RANK", "0")))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield World(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
