"""Finds the blocks that a model runs one after another, by watching it run, and pools what they give."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from deploykit.compiler.objectives.heads import heads_of

WHOLE = ""
"""Names the model itself, which is the only block of one that has no others."""

_LAYERS = (nn.Conv2d, nn.Conv3d, nn.Linear)


@contextmanager
def watching(module: nn.Module, blocks: Iterable[str], note: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Gives `note` the name and the first output of each of these blocks, whenever it has run."""

    def hook(name: str, _: nn.Module, __: object, returned: object) -> None:
        for _path, output in islice(heads_of(returned), 1):
            note(name, output)

    with ExitStack() as hooks:
        for name in blocks:
            hooks.enter_context(module.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield


@torch.enable_grad()  # or the counter fails where a submodule is given an expanded parameter
def survey(module: nn.Module, run: Callable[[Tensor], object], batch: Tensor) -> dict[str, int]:
    """Returns the blocks that run once and give a feature map or tokens, in order, with the arithmetic up to each."""
    counter = FlopCounterMode(display=False)
    found: list[tuple[str, int]] = []

    def note(name: str, output: Tensor) -> None:
        if _without_spare_axis(output).ndim > 2 and len(output) == len(batch) and output.is_floating_point():
            found.append((name, counter.get_total_flops() // len(batch)))

    with watching(module, _listed_parts(module), note), counter:
        run(batch)
    runs = Counter(name for name, _ in found)
    return {name: count for name, count in found if runs[name] == 1} or {WHOLE: counter.get_total_flops() // len(batch)}


def pooled(output: Tensor) -> Tensor:
    """Reduces a block's output to one row of float32 features for each input."""
    output = _without_spare_axis(output).float()
    if output.ndim < 3:
        return output.reshape(output.shape[0], -1)
    if output.ndim == 3:  # tokens, of which the first is usually the class token
        parts = output[:, 0], output.mean(dim=1)
        return torch.cat([functional.layer_norm(part, part.shape[1:]) for part in parts], dim=1)
    if output.ndim == 4 and output.shape[1] == output.shape[2] != output.shape[3]:  # channels last, as in Swin
        return output.mean(dim=(1, 2))
    return output.mean(dim=tuple(range(2, output.ndim)))


def _without_spare_axis(output: Tensor) -> Tensor:
    """A node of an ONNX file gives each input its own batch of one."""
    return output[:, 0] if output.ndim > 2 and output.shape[1] == 1 else output


def _listed_parts(module: nn.Module) -> dict[str, nn.Module]:
    """Finds the members of the model's lists that have several layers or, in a plain stack of layers, all members."""
    listed: dict[str, nn.Module] = {}
    for path, container in module.named_modules():
        if isinstance(container, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            listed |= {f"{path}.{name}".lstrip("."): part for name, part in container.named_children()}
    several = {name: part for name, part in listed.items() if _count_layers(part) > 1}
    smallest = {name: part for name, part in several.items() if not any(own.startswith(f"{name}.") for own in several)}
    return smallest or listed


def _count_layers(module: nn.Module) -> int:
    return sum(isinstance(part, _LAYERS) for part in module.modules())
