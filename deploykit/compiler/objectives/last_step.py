"""Tells what kind of operation a model's output came from, by the record that autograd keeps."""

import re
from typing import Literal

import torch
from torch import Tensor

LastStep = Literal["softmax", "sigmoid", "log_softmax", "layer", "other"]

# These only move, average or scale values.
_PASSING = re.compile(
    r"(Unsafe)?View|Reshape|Squeeze|Unsqueeze|Select|Slice|Index|Permute|Transpose|TBack|Clone|Alias|ToCopy|Cat|Stack"
    r"|Mean|Sum|Add(Back)|Mul|Div|AdaptiveAvgPool|AvgPool|AsStrided|Unbind|Split|Upsample"
)
_LAYER = re.compile(r"Addmm|MmBack|MvBack|Linear|Convolution")


def last_step_of(output: Tensor) -> LastStep:
    """Names the last operation, where the values bear it out. `output` must come from inputs that need gradients."""
    node = output.grad_fn
    while node is not None and _PASSING.match(node.name()):
        node = next((source for source, _ in node.next_functions if source is not None), None)
    name = "" if node is None else node.name()

    values = output.detach().float().reshape(len(output) if output.ndim else 1, -1)
    if values.min() >= 0 and values.max() <= 1:
        sums_to_one = values.shape[1] > 1 and torch.allclose(values.sum(dim=1), torch.tensor(1.0), atol=1e-4)
        if sums_to_one:
            return "softmax"
        if name.startswith(("Sigmoid", "Softmax")):  # one column of a softmax is a probability by itself
            return "sigmoid"
    if name.startswith("LogSoftmax"):
        return "log_softmax"
    return "layer" if _LAYER.match(name) else "other"


def is_straight_from_a_layer(output: Tensor) -> bool:
    """Tells whether nothing at all comes after the last linear layer or convolution, not even a factor or an offset."""
    return output.grad_fn is not None and _LAYER.match(output.grad_fn.name()) is not None
