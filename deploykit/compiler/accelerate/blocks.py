"""Finds the blocks that a model runs one after another, by watching it run, and drops some of them."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from deploykit.compiler.graphs.network import Network

_LAYERS = (nn.Conv2d, nn.Conv3d, nn.Linear)


@dataclass(frozen=True)
class NetworkBlock:
    name: str
    operations: int
    """The arithmetic for one input, from the start of the network to the end of this block."""
    change: float | None
    """The size of what it adds to its input, relative to that input. None if its output has another shape."""


@dataclass(frozen=True)
class Survey:
    operations: int
    """The arithmetic of the whole network for one input."""
    blocks: list[NetworkBlock]
    """In the order that they run."""


@torch.no_grad()
def survey(network: Network, batch: Tensor) -> Survey:
    """Runs a batch, and notes each block that runs once and gives a feature map or tokens for each input."""
    counter = FlopCounterMode(display=False)
    blocks: list[NetworkBlock] = []

    def note(name: str, _: nn.Module, inputs: tuple[Any, ...], returned: object) -> None:
        output = first_tensor(returned)
        if output is None or output.ndim < 3 or len(output) != len(batch):
            return
        change = None
        if inputs and returned is output and getattr(inputs[0], "shape", None) == output.shape:
            change = float((output - inputs[0]).norm() / inputs[0].norm().clamp(min=1e-20))
        blocks.append(NetworkBlock(name, counter.get_total_flops() // len(batch), change))

    with ExitStack() as hooks, counter:
        for name, part in _listed_parts(network.model).items():
            hooks.enter_context(part.register_forward_hook(partial(note, name)))
        network(batch)
    runs = Counter(block.name for block in blocks)
    return Survey(counter.get_total_flops() // len(batch), [block for block in blocks if runs[block.name] == 1])


def least_useful(blocks: Iterable[NetworkBlock], share: float) -> tuple[str, ...]:
    """Names that share of the residual blocks which change their input least."""
    changes = {block.name: block.change for block in blocks if block.change}
    return tuple(sorted(changes, key=changes.__getitem__)[: int(share * len(changes))])


def first_tensor(returned: object) -> Tensor | None:
    """Returns a block's output. A transformer's block may return its attention weights after its tokens."""
    if isinstance(returned, tuple) and returned:
        returned = returned[0]
    return returned if isinstance(returned, Tensor) else None


class Dropped(nn.Module):
    """Takes the place of a block. Unlike `nn.Identity`, it takes the block's other arguments too."""

    def forward(self, x: Tensor, *_: object, **__: object) -> Tensor:
        return x


def _listed_parts(module: nn.Module) -> dict[str, nn.Module]:
    """Finds the members of the model's lists that have several layers or, in a plain stack of layers, all members."""
    listed: dict[str, nn.Module] = {}
    for path, container in module.named_modules():
        if isinstance(container, nn.Sequential | nn.ModuleList):
            listed |= {f"{path}.{name}".lstrip("."): part for name, part in container.named_children()}
    several = {name: part for name, part in listed.items() if _count_layers(part) > 1}
    smallest = {name: part for name, part in several.items() if not any(own.startswith(f"{name}.") for own in several)}
    return smallest or listed


def _count_layers(module: nn.Module) -> int:
    return sum(isinstance(part, _LAYERS) for part in module.modules())
