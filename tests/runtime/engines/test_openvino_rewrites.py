import io

import numpy as np
import pytest
import torch
from torch import nn

from deploykit.common.host.libraries import openvino_core
from deploykit.compiler.sources.quiet import quietly
from deploykit.runtime.engines.openvino_rewrites import join_strided_slices


class Focus(nn.Module):
    def __init__(self, starts):
        super().__init__()
        self.starts = starts

    def forward(self, x):
        return torch.cat([x[..., row::2, column::2] for row, column in self.starts], -3) + 1


@pytest.mark.parametrize(
    ("starts", "is_joined"), [([(0, 0), (1, 0), (0, 1), (1, 1)], True), ([(0, 0), (0, 1), (1, 0), (1, 1)], False)]
)
def test_focus_becomes_a_transpose_and_other_slices_stay(starts, is_joined):
    images, written = torch.rand(2, 3, 8, 12), io.BytesIO()
    with quietly():
        torch.onnx.export(Focus(starts), (images,), written, dynamo=False)
    model = openvino_core().read_model(written.getvalue())
    join_strided_slices(model)
    assert ("Slice" not in {node.get_type_name() for node in model.get_ordered_ops()}) == is_joined
    compiled = openvino_core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_array_equal(compiled(images.numpy())[0], Focus(starts)(images))
