"""While a model is captured, replaces what graphs or engines cannot follow by plain operators that compute the same.

Every size but the batch's is fixed by then, which is what makes these rewrites exact.
"""

import builtins
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

SourceLine = tuple[str, int]
"""A file and a line of the model's source."""

_READS = (Tensor.__bool__, Tensor.item)
_BUILTIN_LEN = len


class PlainOperators(TorchFunctionMode):
    """Rewrites the torch calls inside its `with` block. `constants` holds what `constants_of` found."""

    def __init__(self, constants: Mapping[SourceLine, Sequence[object]]) -> None:
        super().__init__()
        self._constants = {line: cycle(values) for line, values in constants.items()}

    def __enter__(self) -> Self:
        super().__enter__()  # type: ignore[no-untyped-call]
        builtins.len = _len  # as torch.export itself replaces `min` and `max`
        return self

    def __exit__(self, *raised: Any) -> None:
        builtins.len = _BUILTIN_LEN
        super().__exit__(*raised)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS and (line := _caller()) in self._constants:
            return next(self._constants[line])
        if func is Tensor._is_all_true:  # an assertion, which ONNX cannot hold, and the eager model has passed
            return np.True_
        if func in _REWRITES and (result := _REWRITES[func](*args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)


def constants_of(network: nn.Module, example: Tensor) -> dict[SourceLine, list[object]]:
    """Finds the lines that take Python values from tensors which do not depend on the input, each with its values.

    torchvision's `Normalize` asks so whether a deviation is zero. torch.export takes that for a branch on the data.
    """
    with torch.no_grad(), _Watching(example) as watch:
        network(example)
    return {line: values for line, values in watch.values.items() if line not in watch.varying_lines}


class _Watching(TorchFunctionMode):
    """Records the Python values that each line takes from tensors, and whether they depend on `source`."""

    def __init__(self, source: Tensor) -> None:
        super().__init__()
        self.values: dict[SourceLine, list[object]] = defaultdict(list)
        self.varying_lines: set[SourceLine] = set()
        # By storage, so that views count too. The tensors are held so that no address is used again.
        self._varying = {_address(source): source}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        varies = any(_address(tensor) in self._varying for tensor in _tensors((args, kwargs)))
        if func in _READS:
            self.values[_caller()].append(result)
            if varies:
                self.varying_lines.add(_caller())
        elif varies:
            written = args[0] if func is Tensor.__setitem__ else result
            self._varying.update((_address(tensor), tensor) for tensor in _tensors(written))
        return result


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _caller() -> SourceLine:
    """Returns the innermost line that is neither torch's nor this module's."""
    frame: Any = sys._getframe()
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(("torch.", f"{__name__}.")):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _len(sized: Any, /) -> int:
    """Leaves the length of a batch symbolic. Python turns whatever `__len__` returns into a plain number."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else _BUILTIN_LEN(sized)


def _squeeze(input: Tensor, *by_position: object, **by_name: object) -> Tensor | None:
    """Keeps the batch's axis, which `squeeze()` and `squeeze(0)` would take from a batch of one."""
    axes = [*by_position, *by_name.values()]  # torch takes `dim=`, `axis=`, and several axes in a row
    if not axes:
        for axis in reversed(range(input.ndim)):
            if _has_one(input, axis):
                input = input.squeeze(axis)
        return input
    if axes == [0] and input.ndim and not _has_one(input, 0):
        return input
    return None


def _has_one(tensor: Tensor, axis: int) -> bool:
    size = tensor.shape[axis]
    return not isinstance(size, torch.SymInt) and int(size) == 1


def _data(input: Tensor) -> Tensor | None:
    """Detaches a tensor, since a trace takes `x.data`, and so `x.data.size()`, for a constant."""
    return input.detach() if torch._C._get_tracing_state() else None


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: object = None) -> Tensor | None:
    """Pads circularly by slices, since OpenVINO has no circular padding."""
    if mode != "circular" or min(pad) < 0:
        return None
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        size = int(input.shape[-axis])
        pieces = [input.narrow(-axis, size - before, before), input, input.narrow(-axis, 0, after)]
        input = torch.cat([piece for piece in pieces if int(piece.shape[-axis])], dim=-axis)
    return input


def _adaptive_max_pool(axes: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
    """Pools by slices where the output's sizes do not divide the input's, which the ONNX exporter lacks."""
    counts = _output_sizes(input, output_size, axes)
    if return_indices or all(int(input.shape[axis]) % count == 0 for axis, count in counts.items()):
        return None
    return _pooled(input, counts, torch.amax)


def _adaptive_avg_pool3d(input: Tensor, output_size: Any) -> Tensor | None:
    """Pools by slices, since the ONNX exporter has this operator only for an output of one value."""
    counts = _output_sizes(input, output_size, 3)
    return None if set(counts.values()) == {1} else _pooled(input, counts, torch.mean)


def _output_sizes(input: Tensor, output_size: Any, axes: int) -> dict[int, int]:
    """Maps each of the last `axes` axes, counted from the end, to its size in the output."""
    counts = [output_size] * axes if isinstance(output_size, int) else output_size
    return {axis: int(count or input.shape[axis]) for axis, count in zip(range(-axes, 0), counts, strict=True)}


def _pooled(input: Tensor, counts: Mapping[int, int], reduce: Callable[..., Tensor]) -> Tensor:
    """Pools one axis after another, over the windows that PyTorch's adaptive pooling takes."""
    for axis, count in counts.items():
        size = int(input.shape[axis])
        if count != size:
            spans = [(part * size // count, math.ceil((part + 1) * size / count)) for part in range(count)]
            parts = [reduce(input.narrow(axis, start, end - start), axis, keepdim=True) for start, end in spans]
            input = torch.cat(parts, dim=axis)
    return input


def _interpolate(input: Tensor, size: Any = None, mode: str = "nearest", **options: Any) -> Tensor | None:
    """Resizes by two matrix products, since the ONNX exporter leaves out the antialiasing of torchvision's `Resize`."""
    is_batch = isinstance(input.shape[0], torch.SymInt)
    if not (is_batch and options.get("antialias") and size is not None and not options.get("align_corners")):
        return None
    sizes = _output_sizes(input, size, 2)
    if all(count >= input.shape[axis] for axis, count in sizes.items()):
        return None

    def weights(axis: int) -> Tensor:
        """Makes one axis's matrix with Pillow, whose filters PyTorch imitates."""
        length = int(input.shape[axis])
        resized = Image.fromarray(np.eye(length, dtype=np.float32)).resize(
            (sizes[axis], length), Image.Resampling[mode.upper()]
        )
        return torch.tensor(np.array(resized), dtype=input.dtype, device=input.device)

    return weights(-2).T @ input @ weights(-1)


_REWRITES: dict[Any, Callable[..., Tensor | None]] = {
    Tensor.squeeze: _squeeze,
    torch.squeeze: _squeeze,
    Tensor.data.__get__: _data,  # type: ignore[attr-defined]
    functional.pad: _pad,
    functional.adaptive_max_pool1d: partial(_adaptive_max_pool, 1),
    functional.adaptive_max_pool2d: partial(_adaptive_max_pool, 2),
    functional.adaptive_max_pool3d: partial(_adaptive_max_pool, 3),
    functional.adaptive_avg_pool3d: _adaptive_avg_pool3d,
    functional.interpolate: _interpolate,
}
"""Each returns None to leave a call as it is, and does so wherever it can: stored calibration tables name operators."""
