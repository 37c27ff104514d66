"""The ONNX operators that only move or pick values."""

import math

import numpy as np
import torch
from torch import Tensor

from deploykit.compiler.sources.graph_files.call import Call


def transpose(call: Call) -> Tensor:
    rank = len(call.shape)
    order = call.from_end(call.attributes.get("perm", range(rank)[::-1]))
    x = call[0] if order[0] == -rank else call.apart(0)
    return x.permute([0] * (x.ndim - rank) + [x.ndim + axis for axis in order])


def concat(call: Call) -> Tensor:
    axis = call.axis()
    return torch.cat([call.along([axis], at) for at, shape in call.shapes.items() if 0 not in shape], axis)


def split(call: Call) -> list[Tensor]:
    axis = call.axis()
    return list(call.along([axis]).split([shape[axis] for shape in call.output_shapes], axis))


def slice_(call: Call) -> Tensor:
    starts, ends = call.known(1), call.known(2)
    axes = call.from_end(call.known(3, range(len(starts))))
    x = call.along(axes)
    for axis, *bounds in zip(axes, starts, ends, call.known(4, [1] * len(starts)), strict=True):
        size = call.shapes[0][axis]
        start, end, step = slice(*bounds).indices(size)
        if step < 0:
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(slice(None),) * (x.ndim + axis) + (slice(start, end, step),)]
    return x


def expand(call: Call) -> Tensor:
    new_axes = [1] * (len(call.shape) - len(call.shapes[0]))
    return call[0].reshape(-1, *new_axes, *call.shapes[0]).expand(-1, *call.shape)


def tile(call: Call) -> Tensor:
    return call.apart(0).repeat(1, *call.known(1))


def gather(call: Call) -> Tensor:
    axis, shape = call.axis(), call.shapes[0]
    if 1 not in call.varying:
        indices = np.ravel(call.known(1)) % shape[axis]
        if len(indices) == 1:
            return call.along([axis]).narrow(axis, int(indices[0]), 1)
        return call.along([axis]).index_select(axis, torch.tensor(indices, device=call.images.device))
    before, after = math.prod(shape[:axis]), math.prod(shape[axis:][1:])
    rows = _from_start(call[1], shape[axis]).reshape(-1, 1, math.prod(call.shapes[1]), 1)
    return call.apart(0).reshape(-1, before, shape[axis], after).gather(2, rows.expand(-1, before, -1, after))


def gather_elements(call: Call) -> Tensor:
    axis = call.axis()
    return call.apart(0).gather(axis, _from_start(call.apart(1), call.shapes[0][axis]))


def gather_nd(call: Call) -> Tensor:
    if call.attributes.get("batch_dims"):
        raise NotImplementedError("it has batch_dims")
    table, rows = _table_and_rows(call)
    return table.gather(1, rows)


def scatter_nd(call: Call) -> Tensor:
    """This is how exporters write an assignment to a slice, such as that of YOLO's boxes."""
    if call.attributes.get("reduction", "none") != "none":
        raise NotImplementedError("it has a reduction")
    table, rows = _table_and_rows(call)
    return table.scatter(1, rows, call.apart(2).reshape(rows.shape))


def _table_and_rows(call: Call) -> tuple[Tensor, Tensor]:
    """Flattens the axes that are indexed, and turns each tuple of indices into the number of a row."""
    shape, depth = call.shapes[0], call.shapes[1][-1]
    width = math.prod(shape[depth:])
    indices = call[1].reshape(-1, math.prod(call.shapes[1][:-1]), depth)
    rows = _from_start(indices[..., :1], shape[0])
    for axis in range(1, depth):
        rows = rows * shape[axis] + _from_start(indices[..., axis : axis + 1], shape[axis])
    table = call.apart(0).reshape(-1, math.prod(shape[:depth]), width)
    return table, rows.expand(table.shape[0], -1, width)


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def top_k(call: Call) -> list[Tensor]:
    axis = call.axis(-1)
    return list(call.along([axis]).topk(call.shape[axis], axis, largest=bool(call.attributes.get("largest", 1))))
