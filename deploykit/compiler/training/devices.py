"""Where PyTorch computes: on which device, on how many threads, and in which of the processes that torchrun started."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import distributed, nn

from deploykit.common.host import machine
from deploykit.common.host.cpu import cores
from deploykit.common.host.machine import Device, require_gpu_for_torch
from deploykit.errors import UnavailableError
from deploykit.spelling import flag

log = logging.getLogger(__name__)
Gathered = TypeVar("Gathered")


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


def computes_in_bfloat16(device: torch.device) -> bool:
    return machine.has_bfloat16() if device.type == "cpu" else torch.cuda.is_bf16_supported(including_emulation=False)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes."""
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(totals)
        return totals.tolist()

    def gather(self, own: Gathered) -> list[Gathered]:
        """Collects what each process passes, in the order of their ranks."""
        if self.size == 1:
            return [own]
        everyones = [own] * self.size
        distributed.all_gather_object(everyones, own)
        return everyones

    def share_buffers(self, module: nn.Module) -> None:
        """Gives every process the leader's batch-norm statistics, which are the ones that get saved."""
        if self.size == 1:
            return
        for buffer in module.buffers():
            distributed.broadcast(buffer, src=0)

    def parallel(self, module: nn.Module) -> nn.Module:
        if self.size == 1:
            return module
        # A quantizer that only the other target uses gets no gradient.
        return nn.parallel.DistributedDataParallel(module, broadcast_buffers=False, find_unused_parameters=True)


@contextmanager
def process_group(device_name: str) -> Iterator[World]:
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
