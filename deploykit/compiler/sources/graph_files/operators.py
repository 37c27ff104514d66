"""ONNX's operators in torch, as opset 20 and later define them. `call.py` says how they take a batch.

Where one raises NotImplementedError, the text ends a sentence about the node.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from string import ascii_letters
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from deploykit.compiler.sources.graph_files import indexing, windows
from deploykit.compiler.sources.graph_files.call import Call

Operator = Callable[[Call], Tensor | Sequence[Tensor]]

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def _unary(function: Callable[..., Tensor], **defaults: Any) -> Operator:
    """Makes an operator of a function that takes one tensor, and then the attributes that `defaults` names."""
    return lambda call: function(call[0], *(call.attributes.get(name, usual) for name, usual in defaults.items()))


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda call: reduce(function, call.broadcast())


def _along_axis(function: Callable[[Tensor, int], Tensor], default: int) -> Operator:
    return lambda call: function(call.along([call.axis(default)]), call.axis(default))


def _reduction(function: Callable[..., Tensor]) -> Operator:
    def reduced(call: Call) -> Tensor:
        all_axes = () if call.attributes.get("noop_with_empty_axes") else range(len(call.shapes[0]))
        axes = call.from_end(call.known(1, all_axes))
        if not axes:
            return call[0]
        return function(call.along(axes), dim=axes, keepdim=bool(call.attributes.get("keepdims", 1)))

    return reduced


def _divided(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


def _power(call: Call) -> Tensor:
    if 1 in call.arrays and not call.shapes[1]:
        return torch.pow(call[0], call.known(1))
    return torch.pow(*call.broadcast())


def _cast(call: Call) -> Tensor:
    """Casts to the module's own float type, to bool or to int64."""
    if call.attributes["to"] in _FLOATS:
        return call[0] if call[0].is_floating_point() else call[0].type_as(call.images)
    return call[0].bool() if call.attributes["to"] == TensorProto.BOOL else call[0].long()


def _clip(call: Call) -> Tensor:
    if len(call.varying) > 1:
        return torch.clamp(call[0], call.optional(1), call.optional(2))
    lowest, highest = (call.arrays[at].item() if at in call.arrays else None for at in (1, 2))
    if (lowest, highest) == (0, 6):  # the quantizer knows this one
        return functional.relu6(call[0])
    return call[0] if lowest is highest is None else call[0].clamp(lowest, highest)


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-3) and beta == 0.5:
        return functional.hardsigmoid(x)
    return (x * alpha + beta).clamp(0, 1)


def _prelu(call: Call) -> Tensor:
    slopes = call.shapes[1]
    if len(slopes) >= len(call.shape) - 1 > 0 and slopes[1 - len(call.shape)] == math.prod(slopes):  # by channel
        return functional.prelu(call[0], call[1].flatten())
    x, slope = call.broadcast()
    return torch.where(x < 0, x * slope, x)


def _matmul(call: Call) -> Tensor:
    if 1 not in call.varying and len(call.shapes[1]) == 2:
        return functional.linear(call.along([-1]), call[1].T)
    if len(call.shapes[1]) == 1 and 1 not in call.varying:
        return call.along([-1]) @ call[1]
    if min(map(len, call.shapes.values())) < 2:
        raise NotImplementedError("it multiplies by a vector")
    return torch.matmul(*call.broadcast(least_rank=3))


def _gemm(call: Call) -> Tensor:
    alpha, beta = call.attributes.get("alpha", 1), call.attributes.get("beta", 1)
    if set(call.varying) != {0} or call.attributes.get("transA"):
        raise NotImplementedError("it is no linear layer")
    weight, bias = call[1] if call.attributes.get("transB") else call[1].T, call.optional(2)
    if bias is not None:
        bias = (beta * bias).expand(1, call.shape[1])[0]
    return functional.linear(call[0], alpha * weight, bias)


def _einsum(call: Call) -> Tensor:
    equation = call.attributes["equation"].replace(" ", "")
    terms, result = equation.split("->")
    batch = next(letter for letter in ascii_letters if letter not in equation)
    terms = [batch + term if at in call.varying else term for at, term in enumerate(terms.split(","))]
    operands = [call.apart(at) if at in call.varying else call[at] for at in call.shapes]
    return torch.einsum(f"{','.join(terms)}->{batch}{result}", *operands)


def _attention(call: Call) -> Tensor:
    if len(call.shape) != 4 or max(call.shapes) > 3 or call.attributes.get("softcap"):
        raise NotImplementedError("it is not PyTorch's plain attention")
    query, key, value = (call.along([], at) for at in range(3))
    mask = call.along([], 3) if len(call.shapes.get(3, ())) == 4 else call.optional(3)
    options: Any = {"is_causal": bool(call.attributes.get("is_causal")), "scale": call.attributes.get("scale")}
    return functional.scaled_dot_product_attention(query, key, value, mask, **options)


def _epsilon(call: Call) -> float:
    return float(call.attributes.get("epsilon", 1e-5))


def _batch_norm(call: Call) -> Tensor:
    return functional.batch_norm(call[0], call[3], call[4], call[1], call[2], eps=_epsilon(call))


def _group_norm(call: Call) -> Tensor:
    groups = call.attributes.get("num_groups", call.shape[1])  # an instance norm has one for each channel
    return functional.group_norm(call[0], groups, call[1], call[2], _epsilon(call))


def _layer_norm(call: Call) -> Tensor:
    axis = call.axis(-1)
    return functional.layer_norm(call.along([axis]), call.shape[axis:], call[1], call.optional(2), _epsilon(call))


def _rms_norm(call: Call) -> Tensor:
    axis = call.axis(-1)
    return functional.rms_norm(call.along([axis]), list(call.shape[axis:]), call[1], _epsilon(call))


def _lp_norm(call: Call) -> Tensor:
    return functional.normalize(call.along([call.axis(-1)]), call.attributes.get("p", 2), call.axis(-1))


def _cumulative_sum(call: Call) -> Tensor:
    if call.attributes.get("exclusive") or call.attributes.get("reverse"):
        raise NotImplementedError("it is exclusive or reversed")
    (axis,) = call.from_end([call.arrays[1].item()])
    return call.along([axis]).cumsum(axis)


_UNARY = (
    *("Abs", "Atan", "Ceil", "Cos", "Erf", "Exp", "Floor", "IsNaN", "Log", "Neg", "Reciprocal", "Relu", "Round"),
    *("Sigmoid", "Sign", "Sin", "Sqrt", "Tanh"),
)
_BINARY: dict[str, Any] = {
    "Add": torch.add,
    "Sum": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": _divided,
    "Min": torch.minimum,
    "Max": torch.maximum,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Equal": torch.eq,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
}
_RESHAPING = ("Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze")  # every result is reshaped anyway

OPERATORS: dict[str, Operator] = {
    **{name: _unary(getattr(torch, name.lower())) for name in _UNARY},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **dict.fromkeys(_RESHAPING, lambda call: call[0]),
    "Not": _unary(torch.logical_not),
    "Cast": _cast,
    "Mod": lambda call: (torch.fmod if call.attributes.get("fmod") else torch.remainder)(*call.broadcast()),
    "Pow": _power,
    "Where": lambda call: torch.where(*call.broadcast()),
    # Activations
    "Clip": _clip,
    "Elu": _unary(functional.elu, alpha=1.0),
    "Gelu": lambda call: functional.gelu(call[0], approximate=call.attributes.get("approximate", "none")),
    "HardSigmoid": _unary(_hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _unary(functional.hardswish),
    "LeakyRelu": _unary(functional.leaky_relu, alpha=0.01),
    "LogSoftmax": _along_axis(torch.log_softmax, default=-1),
    "Mish": _unary(functional.mish),
    "PRelu": _prelu,
    "Selu": _unary(functional.selu),
    "Softmax": _along_axis(torch.softmax, default=-1),
    "Softplus": _unary(functional.softplus),
    "Swish": _unary(lambda x, alpha: x * torch.sigmoid(x if alpha == 1 else alpha * x), alpha=1),
    # Layers and norms
    "Attention": _attention,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "LRN": _unary(functional.local_response_norm, size=None, alpha=1e-4, beta=0.75, bias=1.0),
    "RMSNormalization": _rms_norm,
    # Reductions
    "ArgMax": _along_axis(torch.argmax, default=0),
    "AveragePool": windows.average_pool,
    "CumSum": _cumulative_sum,
    "GlobalAveragePool": windows.global_average_pool,
    "GlobalMaxPool": windows.global_max_pool,
    "MaxPool": windows.max_pool,
    "ReduceL2": _reduction(partial(torch.linalg.vector_norm, ord=2)),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, **options: x.square().sum(**options)),
    "TopK": indexing.top_k,
    # Moving values
    "Concat": indexing.concat,
    "DepthToSpace": windows.depth_to_space,
    "Expand": indexing.expand,
    "Gather": indexing.gather,
    "GatherElements": indexing.gather_elements,
    "GatherND": indexing.gather_nd,
    "GridSample": windows.grid_sample,
    "Pad": windows.pad,
    "Resize": windows.resize,
    "ScatterND": indexing.scatter_nd,
    "Slice": indexing.slice_,
    "SpaceToDepth": windows.space_to_depth,
    "Split": indexing.split,
    "Tile": indexing.tile,
    "Transpose": indexing.transpose,
}
