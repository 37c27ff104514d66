"""Lets a model take a smaller input. A convolutional network already does; a transformer needs new positions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

Size = tuple[int, int]

_SIZE_ATTRIBUTES = ("img_size", "image_size")
_MOST_EXTRA_TOKENS = 8  # the class token, and those for distillation or registers


def patch_side(module: nn.Module) -> int | None:
    """Returns the side of the patches that the model's first layer cuts an image into, if it does that."""
    first = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)
    if first is None or first.kernel_size != first.stride or first.stride[0] == 1:
        return None
    return first.stride[0]


def adapt_to_size(module: nn.Module, old: Size, new: Size) -> None:
    """Interpolates the position embeddings in place, and updates the input size that parts of the model insist on."""
    patch = patch_side(module)
    if patch is None:
        return
    old_grid, new_grid = ((height // patch, width // patch) for height, width in (old, new))
    for part in module.modules():
        for name, parameter in list(part.named_parameters(recurse=False)):
            if _is_position_embedding(parameter, old_grid):
                setattr(part, name, nn.Parameter(_interpolated(parameter.detach(), old_grid, new_grid)))
        for name in _SIZE_ATTRIBUTES:
            size = vars(part).get(name)
            if isinstance(size, int) and (size, size) == old:
                setattr(part, name, new[0])
            elif isinstance(size, tuple | list) and tuple(size) == old:
                setattr(part, name, new)


def _is_position_embedding(parameter: Tensor, grid: Size) -> bool:
    if parameter.ndim != 3 or len(parameter) != 1:
        return False
    return 0 <= parameter.shape[1] - grid[0] * grid[1] <= _MOST_EXTRA_TOKENS


def _interpolated(embedding: Tensor, old_grid: Size, new_grid: Size) -> Tensor:
    """Resizes a position embedding to a new grid. The extra tokens come first, and stay as they are."""
    patches = old_grid[0] * old_grid[1]
    extra, of_patches = embedding[:, :-patches], embedding[:, -patches:]
    as_image = of_patches.unflatten(1, old_grid).permute(0, 3, 1, 2)
    resized = functional.interpolate(as_image, new_grid, mode="bicubic", antialias=True)
    return torch.cat([extra, resized.flatten(2).transpose(1, 2)], dim=1)
