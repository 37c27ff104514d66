import numpy as np
import onnx_ir as ir
import pytest

from deploykit import GateError
from deploykit.compiler.graphs.tensorrt_rules import check_for_tensorrt, problems


def node(model, name):
    return next(node for node in model.graph if node.name == name)


def replace(name, position, array):
    def plant(model):
        value = ir.Value(name="planted", const_value=(tensor := ir.tensor(np.asarray(array))))
        value.dtype = tensor.dtype
        node(model, name).replace_input_with(position, value)

    return plant


def wrong_axis(model):
    node(model, "block1.conv1/weight/dequantize").attributes["axis"] = ir.AttrInt64("axis", 1)  # also 16 long


def float_input(model):
    node(model, "stem.0").replace_input_with(0, node(model, "input/quantize").inputs[0])


def dynamic_height(model):
    model.graph.inputs[0].shape = ir.Shape(["batch", "height", 32, 3])


def test_our_gpu_graphs_pass_and_the_cpu_graph_does_not(int8_bundle, fp16_bundle):
    assert [list(problems(ir.load(bundle / "gpu.onnx"))) for bundle in (int8_bundle, fp16_bundle)] == [[], []]
    with pytest.raises(GateError, match="not fit for TensorRT: the node 'input/quantize' is not int8"):
        check_for_tensorrt(ir.load(int8_bundle / "cpu.onnx"))


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (replace("input/quantize", 2, np.int8(3)), "zero point other than 0"),
        (replace("input/quantize", 2, np.uint8(0)), "would be run as int8"),
        (replace("input/quantize", 1, np.float32(0)), "scale above 0"),
        (replace("input/quantize", 1, np.float16(1)), "float16 scale"),
        (replace("input/quantize", 1, np.ones(3, np.float32)), "scales an activation by channel"),
        (replace("input/dequantize", 1, np.float32(7)), "another scale"),
        (replace("stem.0/weight/dequantize", 0, np.ones((16, 3, 3, 3), np.int32)), "dequantizes int32"),
        (replace("stem.0", 2, np.ones(16, np.float32)), "mixes float types"),
        (replace("stem.0", 2, np.ones(16, np.float64)), "float64"),
        (wrong_axis, "output channels are on axis 0"),
        (float_input, "int8 weights but a float input"),
        (dynamic_height, "dynamic axis"),
    ],
)
def test_a_planted_fault_is_named(int8_bundle, plant, message):
    model = ir.load(int8_bundle / "gpu.onnx")
    plant(model)
    with pytest.raises(GateError, match=message):
        check_for_tensorrt(model)
