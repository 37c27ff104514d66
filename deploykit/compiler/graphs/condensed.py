"""Adds the condensed outputs to a graph for a GPU, after its own."""

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from onnxscript.version_converter import convert_version
from torch import Tensor, nn
from torch.export import Dim

from deploykit.compiler.graphs.capture import to_onnx
from deploykit.compiler.objectives.base import GraphOutputs
from deploykit.compiler.objectives.condensing import Condensing


class WithCondensed(nn.Module):
    """Returns a network's outputs in float32, followed by any condensed ones."""

    def __init__(self, network: nn.Module, condensing: Condensing) -> None:
        super().__init__()
        self.network, self.condensing = network, condensing

    def forward(self, pixels: Tensor) -> GraphOutputs:
        returned = self.network(pixels)
        whole = [returned.float()] if isinstance(returned, Tensor) else [each.float() for each in returned]
        outputs = (*whole, *self.condensing(*whole)) if self.condensing.outputs else tuple(whole)
        return outputs if len(outputs) > 1 else outputs[0]


def append_condensed(model: ir.Model, condensing: Condensing) -> None:
    """Changes a graph in place. It must already have its precision, since these steps stay in float32."""
    graph, batch = model.graph, Dim("batch")
    examples = tuple(torch.zeros(2, *value.shape[1:]) for value in graph.outputs)  # type: ignore[index]
    program = torch.export.export(condensing, examples, dynamic_shapes=(tuple({0: batch} for _ in examples),))
    tail = to_onnx(program, [output.name for output in condensing.outputs])
    convert_version(tail, model.opset_imports[""])
    for taken, given in zip(tail.graph.inputs, graph.outputs, strict=True):
        taken.replace_all_uses_with(given)
    nodes, outputs, constants = list(tail.graph), list(tail.graph.outputs), list(tail.graph.initializers.values())
    tail.graph.outputs.clear()
    tail.graph.initializers.clear()
    tail.graph.remove(nodes)
    for constant in constants:
        constant.name = f"condensing/{constant.name}"
        graph.register_initializer(constant)
    graph.extend(nodes)
    graph.outputs.extend(outputs)
    NameFixPass()(model)
