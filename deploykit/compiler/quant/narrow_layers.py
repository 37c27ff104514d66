"""The layers that are faster in float16 than in int8 on a GPU. The rule is that of NVIDIA's ModelOpt.

The int8 kernels of tensor cores work on 16 channels at a time, so TensorRT would pad a narrower layer and convert
its tensors on both sides.
"""

from collections.abc import Mapping, Sequence

from deploykit.compiler.quant.layer import Layer
from deploykit.compiler.quant.widths import Widths

_LEAST_CHANNELS = 16


def narrow_layers(layers: Sequence[Layer], widths: Mapping[str, Widths]) -> frozenset[str]:
    """`layers` are in the order that they run.

    The stem is narrow too, but has int8 kernels of its own. A layer of fewer than 8 bits is never left out, since it
    was trained to work only with its rounding.
    """
    narrow = set()
    for layer in layers:
        inputs, outputs = layer.weight.shape[1] * layer.groups, layer.weight.shape[0]
        is_stem = layer is layers[0] and layer.is_conv
        if min(inputs, outputs) < _LEAST_CHANNELS and not is_stem and widths[layer.name] == Widths():
            narrow.add(layer.name)
    return frozenset(narrow)
