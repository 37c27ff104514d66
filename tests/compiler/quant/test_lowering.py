from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from deploykit.common.host.libraries import import_onnxruntime
from deploykit.compiler.quant.lowering import lower
from deploykit.compiler.quant.template import export_template
from tests.support import SPEC, calibrated, leaves, logit_error, tiny_model


@pytest.fixture(scope="module")
def lowered():
    model = tiny_model()
    with torch.no_grad():  # channels that a norm switches off, all but switches off, and flips
        model.block1.bn1.weight[:3] = torch.tensor([0, 1e-12, -1])
        model.block1.bn1.bias[:2] = 2
        model.block2.conv1.weight[0] = 0
    simulation = calibrated(model)
    template = export_template(simulation, SPEC)
    return simulation, {target: ir.to_proto(lower(template, simulation, target)) for target in ("cpu", "gpu")}


@pytest.mark.parametrize(("target", "activations", "constants"), [("cpu", 11, 14), ("gpu", 6, 6)])
def test_graphs_are_standard_onnx_with_every_quantizer(lowered, target, activations, constants):
    model = lowered[1][target]
    onnx.checker.check_model(model, full_check=True)
    counts = Counter(node.op_type for node in model.graph.node)
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (activations, activations + constants)
    assert "BatchNormalization" not in counts
    assert [opset.domain for opset in model.opset_import] == [""]
    assert b"site-packages" not in model.SerializeToString()


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_graphs_compute_what_was_simulated(lowered, target):
    simulation, models = lowered
    onnxruntime, pixels = import_onnxruntime(), leaves(6, start=900)
    options = onnxruntime.SessionOptions()
    if target == "gpu":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(models[target].SerializeToString(), options, ["CPUExecutionProvider"])
    with simulation.simulating(target):
        expected = simulation(torch.tensor(pixels)).detach().numpy()
    assert logit_error(session.run(None, {"pixels": pixels})[0], expected) < 0.04


@pytest.mark.parametrize(
    ("target", "largest", "layers"), [("cpu", 64, 7), ("gpu", 127, 6)]
)  # a GPU's narrow head is float
def test_weights_fill_the_range_that_is_safe_on_the_target(lowered, target, largest, layers):
    weights = [t for t in lowered[1][target].graph.initializer if t.name.endswith("weight/codes")]
    assert len(weights) == layers
    assert {np.abs(onnx.numpy_helper.to_array(tensor).astype(int)).max() for tensor in weights} == {largest}


def test_a_layer_in_float_stays_so_with_onnx_runtimes_default_options(lowered, tmp_path):
    simulation, onnxruntime = lowered[0], import_onnxruntime()
    model = lower(export_template(simulation, SPEC), simulation, "cpu", also_float=["block2.conv1"])
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)
    assert (counts["QLinearConv"], counts["Conv"]) == (5, 1)
