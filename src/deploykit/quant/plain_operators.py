"""While a model is captured, replaces what graphs or engines cannot follow by plain operators that compute the same.

Every size but the batch's is fixed by then, which is what makes these rewrites exact.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

Place = tuple[str, int]
"""A file and a line of the model's source."""

_READS = (Tensor.__bool__, Tensor.item)


class PlainOperators(TorchFunctionMode):
    """`constants` holds what `constants_of` found."""

    def __init__(self, constants: Mapping[Place, Sequence[object]]) -> None:
        super().__init__()
        self._constants: dict[Place, Iterator[object]] = {place: cycle(values) for place, values in constants.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS and (place := _caller()) in self._constants:
            return next(self._constants[place])
        if (rewrite := _REWRITES.get(func)) and (result := rewrite(*args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)


def constants_of(network: nn.Module, example: Tensor) -> dict[Place, list[object]]:
    """For each line that takes a Python value from tensors which do not depend on the input, the values in turn.

    torchvision's `Normalize` asks so whether a deviation is zero. torch.export takes that for a branch on the data.
    """
    with torch.no_grad(), _Watching(example) as watch:
        network(example)
    return {place: values for place, values in watch.values.items() if place not in watch.varying_places}


class _Watching(TorchFunctionMode):
    def __init__(self, source: Tensor) -> None:
        super().__init__()
        self.values: dict[Place, list[object]] = defaultdict(list)
        self.varying_places: set[Place] = set()
        # By storage, so that views count too. The tensors are held so that no address is used again.
        self._varying = {_address(source): source}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        varies = any(_address(tensor) in self._varying for tensor in _tensors((args, kwargs)))
        if func in _READS:
            self.values[_caller()].append(result)
            if varies:
                self.varying_places.add(_caller())
        elif varies:
            written = args[0] if func is Tensor.__setitem__ else result
            self._varying.update((_address(tensor), tensor) for tensor in _tensors(written))
        return result


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _caller() -> Place:
    """The innermost line that is neither torch's nor this module's."""
    frame: Any = sys._getframe()
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(("torch.", f"{__name__}.")):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _squeeze(input: Tensor, *axes: object, **named_axes: object) -> Tensor | None:
    """A bare `squeeze()` would also take the batch's axis from a batch of one. The captured batch has two."""
    if axes or named_axes:
        return None
    for axis in reversed(range(input.ndim)):
        size = input.shape[axis]
        if not isinstance(size, torch.SymInt) and int(size) == 1:
            input = input.squeeze(axis)
    return input


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: object = None) -> Tensor | None:
    """OpenVINO has no circular padding."""
    if mode != "circular" or min(pad) < 0:
        return None
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        size = int(input.shape[-axis])
        pieces = [input.narrow(-axis, size - before, before), input, input.narrow(-axis, 0, after)]
        input = torch.cat([piece for piece in pieces if int(piece.shape[-axis])], dim=-axis)
    return input


def _adaptive_max_pool(axes: int) -> Callable[..., Tensor | None]:
    """The ONNX exporter has adaptive max pooling only where it divides evenly, or not at all."""

    def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
        if return_indices:
            return None
        counts = [output_size] * axes if isinstance(output_size, int) else output_size
        for axis, count in zip(range(-axes, 0), counts, strict=True):
            size = int(input.shape[axis])
            if count not in (None, size):
                spans = [(part * size // count, -(-(part + 1) * size // count)) for part in range(count)]
                maxima = [input.narrow(axis, start, end - start).amax(axis, keepdim=True) for start, end in spans]
                input = torch.cat(maxima, dim=axis)
        return input

    return pool


_REWRITES: dict[Any, Callable[..., Tensor | None]] = {
    Tensor.squeeze: _squeeze,
    torch.squeeze: _squeeze,
    functional.pad: _pad,
    functional.adaptive_max_pool1d: _adaptive_max_pool(1),
    functional.adaptive_max_pool2d: _adaptive_max_pool(2),
    functional.adaptive_max_pool3d: _adaptive_max_pool(3),
}
"""Each returns None to leave a call as it is."""
