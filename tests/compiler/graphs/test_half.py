import onnx
import pytest
import torch
from torch import nn

import deploykit
from deploykit.common.bundle.reader import Bundle
from tests.support import TinyResNet, settled, tiny_model


class Resampling(TinyResNet):
    """Resize keeps float32 scales, and the mask is beyond float16."""

    def forward(self, x):
        x = nn.functional.interpolate(x, scale_factor=0.75, mode="bilinear")
        weights = x.masked_fill(x < -2, -1e9).softmax(dim=3)
        return super().forward(x + weights)


@pytest.mark.parametrize("layout", ["uint8_nhwc", "float_nchw"])
def test_a_float16_graph_keeps_its_input_and_output_types_and_its_answers(tmp_path, layout):
    torch.manual_seed(0)
    out = deploykit.export(settled(Resampling()), quant="fp16", layout=layout, out=tmp_path / "bundle")
    check = Bundle.open(out).manifest.checks[-1]
    assert "float16" in check.stage
    assert 1e-5 < check.error < 0.02


def test_weights_too_large_for_float16_stay_in_float32(tmp_path):
    model = tiny_model()
    with torch.no_grad():
        model.fc.weight[0, 0] = 1e6
    graph = onnx.load(deploykit.export(model, quant="fp16", out=tmp_path / "bundle") / "gpu.onnx").graph
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert weights.pop("model.fc.weight")[0, 0] == 1e6
    assert {tensor.dtype.name for tensor in weights.values() if tensor.ndim == 4} == {"float16"}
