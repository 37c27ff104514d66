"""The ONNX operators that slide a window over an image, or sample it: convolutions, pooling and resizing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from deploykit.compiler.sources.graph_files.call import Call

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_ROUNDINGS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
}
_FILTERS = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest"}


class _Window:
    """The geometry of a node's window, with `auto_pad` worked out."""

    def __init__(self, call: Call, kernel: Sequence[int], transposed: bool = False) -> None:
        self.rank = rank = len(kernel)
        self.strides = list(call.attributes.get("strides", [1] * rank))
        self.dilations = list(call.attributes.get("dilations", [1] * rank))
        large, small = call.shapes[0][2:], call.shape[2:]
        if transposed:
            large, small = small, large
        reach = np.multiply(np.subtract(small, 1), self.strides) + np.multiply(np.subtract(kernel, 1), self.dilations)
        self.overhang = reach + 1 - large
        """How far all the windows together reach beyond the image, along each axis."""
        pads = list(call.attributes.get("pads", [0] * 2 * rank))
        if (mode := call.attributes.get("auto_pad", "")).startswith("SAME") or "output_shape" in call.attributes:
            total = self.overhang.clip(min=0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            pads = [*before.tolist(), *(total - before).tolist()]
        self.before, self.after = pads[:rank], pads[rank:]
        self.suits_pooling = self.before == self.after and all(np.multiply(self.before, 2) <= kernel)
        """Whether torch's pooling can pad so by itself."""

    def function(self, name: str) -> Any:
        return getattr(functional, f"{name}{self.rank}d")


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], **options: Any) -> Tensor:
    widths = [int(width) for pair in zip(before[::-1], after[::-1], strict=True) for width in pair]
    return functional.pad(x, widths, **options) if any(widths) else x


def pad(call: Call) -> Tensor:
    pads, rank = call.known(1), len(call.shapes[0])
    axes = call.from_end(call.known(3, range(rank)))
    widths = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    first = min((axis for axis in axes if any(widths[axis])), default=-1)
    mode = _PAD_MODES[call.attributes.get("mode", "constant")]
    if mode != "constant":  # torch then takes widths for all of an image's sides
        first = min(first, 2 - rank)
    before, after = zip(*(widths.get(axis, (0, 0)) for axis in range(first, 0)), strict=True)
    return _padded(call.along([first]), before, after, mode=mode, value=np.ravel(call.known(2, 0)).item() or None)


def conv(call: Call) -> Tensor:
    window = _Window(call, call.shapes[1][2:])
    x, padding = call[0], window.before
    if window.before != window.after:
        x, padding = _padded(x, window.before, window.after), [0] * window.rank
    options = window.strides, padding, window.dilations, call.attributes.get("group", 1)
    result: Tensor = window.function("conv")(x, call[1], call.optional(2), *options)
    return result


def conv_transpose(call: Call) -> Tensor:
    window = _Window(call, call.shapes[1][2:], transposed=True)
    excess = window.overhang - 2 * np.array(window.before)  # what is left over at the end, once both ends are cut alike
    extra, groups = (-excess).clip(min=0).tolist(), call.attributes.get("group", 1)
    options = window.strides, window.before, extra, groups, window.dilations
    result = window.function("conv_transpose")(call[0], call[1], call.optional(2), *options)
    return _padded(result, [0] * window.rank, (-excess).clip(max=0).tolist())


def _pooling_window(call: Call) -> tuple[list[int], _Window]:
    kernel = list(call.attributes["kernel_shape"])
    window = _Window(call, kernel)
    if set(window.dilations) != {1}:
        raise NotImplementedError("it has a dilation")
    return kernel, window


def max_pool(call: Call) -> Tensor:
    kernel, window = _pooling_window(call)
    x, padding = call[0], window.before
    if not window.suits_pooling:  # a repeated edge changes no maximum, and no range that calibration finds
        x, padding = _padded(x, window.before, window.after, mode="replicate"), [0] * window.rank
    ceil_mode = bool(call.attributes.get("ceil_mode"))
    result: Tensor = window.function("max_pool")(x, kernel, window.strides, padding, ceil_mode=ceil_mode)
    return result


def average_pool(call: Call) -> Tensor:
    kernel, window = _pooling_window(call)
    ceil_mode, counts_pads = (bool(call.attributes.get(name)) for name in ("ceil_mode", "count_include_pad"))

    def pooled(x: Tensor, padding: Sequence[int]) -> Tensor:
        result: Tensor = window.function("avg_pool")(x, kernel, window.strides, padding, ceil_mode, counts_pads)
        return result

    if window.suits_pooling:
        return pooled(call[0], window.before)
    ones = call[0].new_ones(1, 1, *call.shapes[0][2:])
    means, shares = (pooled(_padded(x, window.before, window.after), [0] * window.rank) for x in (call[0], ones))
    return means if counts_pads else means / shares


def resize(call: Call) -> Tensor:
    """Uses `interpolate` where that samples the same places, since engines have fast kernels for it."""
    old, new, mode = call.shapes[0], call.shape, call.attributes.get("mode", "nearest")
    scales = dict(zip(call.from_end(call.attributes.get("axes", range(len(old)))), call.known(2, ()), strict=False))

    def positions(axis: int, rule: str, scale: float | None = None) -> NDArray[Any]:
        return _source_positions(old[axis], new[axis], rule, scale).clip(0, old[axis] - 1)

    rule = call.attributes.get("coordinate_transformation_mode", "half_pixel")
    axes = [axis for axis in range(-len(old), 0) if old[axis] != new[axis]]
    places = {axis: positions(axis, rule, scales.get(axis)) for axis in axes}
    if mode == "nearest":
        rounding = _ROUNDINGS[call.attributes.get("nearest_mode", "round_prefer_floor")]
        places = {axis: rounding(place.round(5)) for axis, place in places.items()}

    if len(old) == 4 and old[:2] == new[:2] and call.attributes.get("cubic_coeff_a", -0.75) == -0.75:
        if mode == "nearest" and all((places[axis] == positions(axis, "asymmetric") // 1).all() for axis in axes):
            return functional.interpolate(call[0], new[2:])
        for own_rule in () if mode == "nearest" else ("half_pixel", "align_corners"):
            if all(np.allclose(places[axis], positions(axis, own_rule), atol=1e-4) for axis in axes):
                options: Any = {"align_corners": own_rule == "align_corners"}
                options["antialias"] = bool(call.attributes.get("antialias"))
                return functional.interpolate(call[0], new[2:], mode=_FILTERS[mode], **options)
    if mode == "cubic" or call.attributes.get("antialias"):
        raise NotImplementedError("torch has no such filter")
    x = call.along(axes)
    for axis, place in places.items():
        x = _sampled(x, axis, place)
    return x


def _source_positions(old: int, new: int, rule: str, scale: float | None) -> NDArray[Any]:
    """Returns where in the source each new pixel of one axis lies."""
    pixels, scale = np.arange(new), scale or new / old
    if rule == "align_corners":
        return pixels * (old - 1) / max(new - 1, 1)
    if rule == "asymmetric" or (rule == "pytorch_half_pixel" and new == 1):
        return pixels / scale
    if rule in ("half_pixel", "pytorch_half_pixel"):
        return (pixels + 0.5) / scale - 0.5
    raise NotImplementedError(f"its coordinates are {rule}")


def _sampled(x: Tensor, axis: int, positions: NDArray[Any]) -> Tensor:
    """Interpolates linearly along one axis."""

    def at(pixels: NDArray[Any]) -> Tensor:
        return x.index_select(axis, torch.tensor(pixels.astype(np.int64), device=x.device))

    below, fractions = at(np.floor(positions)), positions % 1
    if not fractions.any():
        return below
    return below + (at(np.ceil(positions)) - below) * x.new_tensor(fractions.reshape(-1, *[1] * (-axis - 1)))


def grid_sample(call: Call) -> Tensor:
    mode, padding = _FILTERS[call.attributes.get("mode", "linear")], call.attributes.get("padding_mode", "zeros")
    x, grid = call.along([], 0), call.along([], 1)
    return functional.grid_sample(x, grid, mode, padding, bool(call.attributes.get("align_corners")))


def depth_to_space(call: Call) -> Tensor:
    x, block = call[0], call.attributes["blocksize"]
    if call.attributes.get("mode", "DCR") == "DCR":  # torch has the channels before the block's rows and columns
        x = x.unflatten(1, (block * block, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, block)


def space_to_depth(call: Call) -> Tensor:
    block = call.attributes["blocksize"]
    return torch.unflatten(functional.pixel_unshuffle(call[0], block), 1, (-1, block * block)).transpose(1, 2)


def global_average_pool(call: Call) -> Tensor:
    return call[0].mean(list(range(2, len(call.shape))), keepdim=True)


def global_max_pool(call: Call) -> Tensor:
    return call[0].reshape(-1, call.shape[1], math.prod(call.shapes[0][2:])).amax(2)
