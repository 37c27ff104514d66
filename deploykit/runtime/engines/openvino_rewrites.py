"""Rewrites a model before OpenVINO compiles it, around what OpenVINO does slowly or not at all."""

from typing import Any

import numpy as np

from deploykit.common.host.libraries import import_openvino

_ELEMENTWISE = ("Convert", "Subtract", "Multiply", "FakeQuantize")
_TO_NCHW = [0, 3, 1, 2]
_FOCUS = tuple({2: row, 3: column} for column in (0, 1) for row in (0, 1))


def transpose_last(model: Any) -> None:
    """Moves the transpose of a model of static shape behind the normalisation. Any other model is left as it is.

    A graph transposes its pixels to NCHW and then normalises them, and OpenVINO turns them back to NHWC for the first
    convolution. That is a tenth of a MobileNet's time. If the transpose comes last, the two cancel.
    """
    pixels = model.get_parameters()[0]
    cast = _only_reader(pixels)
    transpose = cast and _only_reader(cast)
    if not transpose or (cast.get_type_name(), transpose.get_type_name()) != ("Convert", "Transpose"):
        return
    steps = [transpose]
    while (step := _only_reader(steps[-1])) and step.get_type_name() in _ELEMENTWISE and _reads_only(step, steps[-1]):
        steps.append(step)
    if len(steps) == 1 or _constant_of(transpose.input(1)).tolist() != _TO_NCHW:
        return

    ops = import_openvino().opset13
    batch, height, width, channels = pixels.get_output_shape(0)
    readers = list(steps[-1].output(0).get_target_inputs())
    # A whole row of pixels is one axis, since SIMD gains nothing on an axis of three.
    cast.input(0).replace_source_output(ops.reshape(pixels, [batch, height, width * channels], False).output(0))
    steps[1].input(0).replace_source_output(cast.output(0))
    for step in steps[1:]:
        for operand in step.inputs()[1:]:
            values = _constant_of(operand).ravel()
            if len(values) > 1:
                operand.replace_source_output(ops.constant(np.tile(values, width)).output(0))
    for step in (cast, *steps[1:]):
        step.validate_and_infer_types()
    as_images = ops.reshape(steps[-1], [batch, height, width, channels], False)
    transposed = ops.transpose(as_images, _TO_NCHW)
    for reader in readers:
        reader.replace_source_output(transposed.output(0))
    model.validate_nodes_and_infer_types()


def join_strided_slices(model: Any) -> None:
    """Turns YOLO's Focus, which stacks every second pixel four times over, into one transpose, which is faster."""
    for concat in model.get_ordered_ops():
        joins_channels = concat.get_type_name() == "Concat" and concat.get_axis() in (1, -3)
        if not joins_channels or not _is_static(concat) or len(concat.get_output_shape(0)) != 4:
            continue
        sources, starts = zip(*map(_sampling_of, concat.input_values()), strict=True)
        if starts == _FOCUS and all(source == sources[0] for source in sources):
            ops, (batch, channels, height, width) = import_openvino().opset13, sources[0].get_shape()
            blocks = ops.reshape(sources[0], [batch, channels, height // 2, 2, width // 2, 2], False)
            stacked = ops.reshape(ops.transpose(blocks, [0, 5, 3, 1, 2, 4]), list(concat.get_output_shape(0)), False)
            concat.output(0).replace(stacked.output(0))


def split_before_gathers(model: Any) -> None:
    """Turns a slice from 0 before a GatherElements, as in `rows[..., :4].gather(1, best)`, into a split.

    OpenVINO drops such a slice as needless, and then refuses the shapes that are left.
    """
    ops = import_openvino().opset13
    for gather in model.get_ordered_ops():
        if gather.get_type_name() != "GatherElements" or not _is_static(gather):
            continue
        data, wanted = gather.input_value(0), list(gather.get_input_shape(1))
        along = gather.get_axis() % len(wanted)
        wanted[along] = data.get_shape()[along]
        while (node := data.get_node()).get_type_name() == "Slice" and _is_static(node):
            if not (np.all(_constant_of(node.input(1)) == 0) and np.all(_constant_of(node.input(3)) == 1)):
                break
            data = node.input_value(0)
        for axis, size in enumerate(wanted):
            if data.get_shape()[axis] > size:
                data = ops.variadic_split(data, axis, [size, -1]).output(0)
        gather.input(0).replace_source_output(data)


def _sampling_of(value: Any) -> tuple[Any, dict[int, int]]:
    """Follows slices that take exactly every second value. Returns their source, and where they start on each axis."""
    starts: dict[int, int] = {}
    while (node := value.get_node()).get_type_name() == "Slice" and node.get_input_size() == 5 and _is_static(node):
        begins, _, steps, axes = (_constant_of(operand) for operand in node.inputs()[1:])
        if begins is None or steps is None or axes is None or set(steps) != {2} or starts.keys() & set(axes):
            break
        if any(node.get_input_shape(0)[axis] != 2 * value.get_shape()[axis] for axis in axes.tolist()):
            break
        starts |= zip(axes.tolist(), begins.tolist(), strict=True)
        value = node.input_value(0)
    return value, starts


def _is_static(node: Any) -> bool:
    return all(each.get_partial_shape().is_static for each in (*node.inputs(), *node.outputs()))


def _only_reader(node: Any) -> Any:
    readers = node.output(0).get_target_inputs()
    return next(iter(readers)).get_node() if len(readers) == 1 else None


def _reads_only(step: Any, source: Any) -> bool:
    """Says whether all that a step takes beside `source` is single values or one for each channel."""
    channels = source.get_output_shape(0)[1]
    operands = [_constant_of(operand) for operand in step.inputs()[1:]]
    return all(each is not None and (each.size == 1 or each.shape[-3:] == (channels, 1, 1)) for each in operands)


def _constant_of(operand: Any) -> Any:
    """Returns an input's values, or None unless it is a constant or the cast of one."""
    source = operand.get_source_output().get_node()
    if source.get_type_name() == "Convert":
        return _constant_of(source.input(0))
    return source.get_data() if source.get_type_name() == "Constant" else None
