"""The operator that marks int8 in an exported program. Import this module before loading such a program."""

import torch
from torch import Tensor


@torch.library.custom_op("deploykit::quantize_dequantize", mutates_args=())
def _quantize_dequantize(x: Tensor, scale: Tensor) -> Tensor:
    """Rounds to int8 and back, as TensorRT's Q and DQ do. The scale is float32, and broadcasts over `x`."""
    return (x.float() / scale).round_().clamp_(-128, 127).mul_(scale).to(x.dtype)


_quantize_dequantize.register_fake(lambda x, scale: torch.empty_like(x))

QUANTIZE_DEQUANTIZE = torch.ops.deploykit.quantize_dequantize.default
