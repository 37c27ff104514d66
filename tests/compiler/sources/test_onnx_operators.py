"""Each operator against ONNX Runtime, which answers one image at a time, while the module takes three."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

from deploykit import load_graph
from deploykit.compiler.sources.graph_files.operators import OPERATORS

SHAPE = (1, 4, 7, 6)
RANDOM = np.random.default_rng(0)
END = 2**62


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def op(name, *inputs, outputs=1, **attributes):
    """A node. An input is "x" for the image, an array, None, or another node."""
    return name, inputs, outputs, attributes


def graph_of(last, opset):
    nodes, weights = [], []

    def name_of(value):
        if value is None or isinstance(value, str):
            return [value or ""]
        if not isinstance(value, tuple):
            weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(weights)}"))
            return [weights[-1].name]
        name, inputs, count, attributes = value
        inputs = [name_of(each)[-1] for each in inputs]
        nodes.append(helper.make_node(name, inputs, [f"v{len(nodes)}_{at}" for at in range(count)], **attributes))
        return nodes[-1].output

    outputs = [onnx.ValueInfoProto(name=name) for name in name_of(last)]
    image = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, SHAPE)
    graph = helper.make_graph(nodes, "test", [image], outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


POSITIVE = op("Exp", "x")
CHANNELS_FIRST = op("Transpose", "x", perm=[1, 0, 2, 3])  # its first axis is no batch
MATRIX = op("Reshape", "x", ints(28, 6))
MEAN = op("ReduceMean", "x", keepdims=0)  # a scalar
BEST = op("TopK", op("Reshape", op("ReduceMax", "x", ints(1, 3), keepdims=0), ints(1, 7)), ints(3), outputs=2)
IS_POSITIVE = op("Greater", "x", np.float32(0))
UNARY = "Abs Atan Ceil Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsNaN LeakyRelu Mish Neg Relu"
CASES = [
    *(op(name, "x") for name in [*UNARY.split(), "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Tanh"]),
    *(op(name, POSITIVE) for name in ("Log", "Reciprocal", "Sqrt", "Dropout")),
    *(op(name, "x", floats(4, 1, 1)) for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "PRelu")),
    *(op(name, op("Round", "x"), np.float32(1)) for name in ("Equal", "Less", "LessOrEqual", "GreaterOrEqual")),
    *(op(name, IS_POSITIVE, op("Not", op("Less", "x", floats(6)))) for name in ("And", "Or")),
    op("Sum", "x", CHANNELS_FIRST, MEAN),
    op("Sub", floats(4, 1, 1, 1), CHANNELS_FIRST),
    op("Mul", op("Squeeze", "x", ints(0)), "x"),
    op("Where", IS_POSITIVE, floats(2, 1, 1, 1), "x"),
    op("Pow", "x", np.float32(2)),
    op("Pow", POSITIVE, "x"),
    op("Mod", op("Cast", op("Mul", "x", np.float32(9)), to=onnx.TensorProto.INT64), ints(4)),
    op("Div", op("Cast", op("Mul", "x", np.float32(9)), to=onnx.TensorProto.INT32), np.int32(4)),
    op("Cast", IS_POSITIVE, to=onnx.TensorProto.FLOAT),
    op("Clip", op("Mul", "x", np.float32(5)), np.float32(0), np.float32(6)),
    op("Clip", "x", None, np.float32(0.5)),
    op("HardSigmoid", "x", alpha=1 / 6),
    op("Gelu", "x", approximate="tanh"),
    op("PRelu", "x", floats(6)),
    *(op(name, CHANNELS_FIRST, axis=axis) for name in ("Softmax", "LogSoftmax", "ArgMax") for axis in (0, 2)),
    *(op(f"Reduce{name}", "x", ints(1, -1)) for name in ("L2", "Max", "Mean", "Min", "Sum", "SumSquare")),
    op("AveragePool", "x", kernel_shape=[3, 3], pads=[2] * 4),
    op("ReduceSum", CHANNELS_FIRST, ints(0), keepdims=0),
    op("CumSum", MATRIX, np.int64(0)),
    op("Conv", "x", floats(6, 2, 3, 3), floats(6), group=2, pads=[1, 1, 1, 1], dilations=[2, 1]),
    op("Conv", "x", floats(2, 4, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    op("Conv", "x", floats(2, 4, 2, 2), auto_pad="SAME_LOWER"),
    op("Conv", CHANNELS_FIRST, floats(2, 1, 3, 3), pads=[0, 1, 2, 0]),
    op("ConvTranspose", "x", floats(4, 2, 3, 3), floats(2), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]),
    op("ConvTranspose", "x", floats(4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    op("ConvTranspose", "x", floats(4, 2, 3, 3), strides=[2, 2], pads=[1, 0, 0, 2]),
    op("MaxPool", "x", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    op("MaxPool", "x", kernel_shape=[2, 2], auto_pad="SAME_UPPER"),
    *(op("AveragePool", "x", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=each) for each in (0, 1)),
    *(op("AveragePool", "x", kernel_shape=[2, 2], pads=[0, 0, 1, 1], count_include_pad=each) for each in (0, 1)),
    op("GlobalAveragePool", "x"),
    op("GlobalMaxPool", "x"),
    op("BatchNormalization", "x", floats(4), floats(4), floats(4), floats(4) ** 2, epsilon=0.1),
    op("InstanceNormalization", "x", floats(4), floats(4)),
    op("LayerNormalization", "x", floats(7, 6), floats(7, 6), axis=2),
    op("LpNormalization", "x", axis=1),
    op("LRN", "x", size=3, alpha=0.5),
    op("Gemm", MATRIX, floats(5, 6), floats(1, 5), transB=1, alpha=2.0, beta=0.5),
    op("Gemm", op("Flatten", "x"), floats(168, 5)),
    op("MatMul", "x", floats(6, 5)),
    op("MatMul", "x", floats(6)),
    op("MatMul", floats(5, 7), "x"),
    op("MatMul", op("Transpose", MATRIX), MATRIX),
    op("Einsum", "x", floats(6, 5), "x", equation="bchw,wk,bdhw->bcdk"),
    *(op("Pad", "x", ints(0, 0, 1, 0, 0, 0, 2, 3), mode=mode) for mode in ("constant", "reflect", "edge", "wrap")),
    op("Pad", "x", ints(1, 2, 0, -1), np.float32(3), ints(0, 2)),
    *(
        op("Resize", "x", None, *size, mode=mode, coordinate_transformation_mode=rule, nearest_mode=rounding)
        for mode, rounding in (("nearest", "floor"), ("nearest", "round_prefer_floor"), ("linear", "floor"))
        for rule in ("half_pixel", "asymmetric", "align_corners")
        for size in ([np.float32([1, 1, 2, 1.4])], [None, ints(1, 4, 4, 12)])
    ),
    op("Resize", "x", None, None, ints(1, 4, 14, 12), mode="cubic"),
    op("GridSample", "x", op("Reshape", op("Tanh", "x"), ints(1, 12, 7, 2))),
    op("GridSample", "x", floats(1, 3, 3, 2), padding_mode="border", align_corners=1),
    *(op("DepthToSpace", op("Concat", "x", POSITIVE, axis=1), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    op("SpaceToDepth", op("Slice", "x", ints(1), ints(END), ints(2)), blocksize=2),
    op("Slice", CHANNELS_FIRST, ints(1, -1), ints(END, -END), ints(0, 3), ints(2, -2)),
    op("Concat", floats(1, 2, 7, 6), "x", axis=1),
    op("Concat", "x", floats(2, 4, 7, 6), POSITIVE, axis=0),
    op("Split", CHANNELS_FIRST, ints(1, 3), outputs=2),
    op("Split", "x", axis=-1, num_outputs=3, outputs=3),
    op("Unsqueeze", MATRIX, ints(0, 2)),
    op("Expand", op("ReduceMean", MATRIX, ints(0)), ints(2, 3, 6)),
    op("Tile", "x", ints(2, 1, 1, 2)),
    op("Gather", CHANNELS_FIRST, np.int64(-1)),
    op("Gather", "x", ints(2, 0, -1, 1).reshape(2, 2), axis=2),
    op("Gather", "x", BEST, axis=2),
    op("Gather", floats(7, 5), BEST),
    op("GatherElements", op("Reshape", "x", ints(1, -1)), BEST, axis=1),
    op("GatherND", "x", ints(0, 1, 0, -1).reshape(2, 2)),
    op("GatherND", MATRIX, op("Transpose", BEST)),
    op("ScatterND", MATRIX, ints(3, 9).reshape(2, 1), op("Slice", op("Neg", MATRIX), ints(0), ints(2))),
    BEST,
]
NEWER = [
    op("Attention", "x", POSITIVE, "x"),
    op("Attention", "x", POSITIVE, "x", floats(1, 4, 7, 7), scale=0.2),
    op("GroupNormalization", "x", floats(4), floats(4), num_groups=2),
    op("RMSNormalization", "x", floats(6)),
    op("Swish", "x", alpha=1.5),
]
OLDER = [
    op("Upsample", "x", np.float32([1, 1, 2, 2]), mode="linear"),
    op("Upsample", "x", np.float32([1, 1, 1.5, 3])),
    op("Softmax", "x", axis=1),  # which then meant all axes from the second on
    op("Slice", "x", starts=[1], ends=[3], axes=[1]),
    op("Pad", "x", pads=[0, 0, 1, 1, 0, 0, 0, 2], value=2.0),
    op("Clip", "x", min=0.0),
]
AS_TENSORFLOW = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
FROM_KERAS = [op("Resize", "x", np.float32([]), np.float32([1, 1, 2, 1.5]), **AS_TENSORFLOW)]
ALL = [(node, opset) for opset, nodes in ((20, CASES), (24, NEWER), (9, OLDER), (11, FROM_KERAS)) for node in nodes]


@pytest.mark.parametrize(("node", "opset"), ALL, ids=[f"{node[0]}-{at}" for at, (node, _) in enumerate(ALL)])
def test_an_operator_gives_onnx_runtimes_values_for_each_image_of_a_batch(node, opset, tmp_path):
    model = graph_of(node, opset)
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "graph.onnx")
    images = np.random.default_rng(1).normal(size=(3, *SHAPE[1:])).astype(np.float32)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    expected = zip(*(session.run(None, {"x": image[None]}) for image in images), strict=True)
    actual = load_graph(tmp_path / "graph.onnx").run(torch.from_numpy(images))
    for ours, theirs in zip(actual, expected, strict=True):
        theirs = np.concatenate(theirs) if theirs[0].shape[:1] == (1,) else np.stack(theirs)
        np.testing.assert_allclose(ours.detach().numpy(), theirs, rtol=1e-4, atol=1e-4)


def test_every_operator_has_a_case():
    tested = {node.op_type for last, opset in ALL for node in graph_of(last, opset).graph.node}
    assert set(OPERATORS) <= tested
