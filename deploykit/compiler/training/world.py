"""The processes of a run: one, or those that torchrun started."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import distributed, nn

from deploykit.compiler.training.devices import torch_device

Gathered = TypeVar("Gathered")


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

    def gather(self, own: Gathered) -> list[Gathered]:
        """What each process passes, in the order of their ranks."""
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
