"""The DALI pipeline for Triton. No Python runs there, so it works `Preprocessing.window` out by itself."""

import operator
from typing import Any

from deploykit.core.inputs import INPUT_NAME, InputSpec
from deploykit.core.preprocessing import Preprocessing
from deploykit.core.tensor_names import ENCODED_NAME
from deploykit.media.dali_pipeline import decode_photos, resize_region

DALI_THREADS = 8  # for the part of JPEG decoding that stays on the CPU


def serialized_pipeline(spec: InputSpec, preprocessing: Preprocessing, on_gpu: bool) -> bytes:
    """Returns the `model.dali` file, which turns encoded photos into the input of the network."""
    from nvidia.dali import Pipeline, fn, types

    # Triton sets the device as it loads the pipeline. Naming one here would need a driver.
    pipeline = Pipeline(batch_size=spec.max_batch, num_threads=DALI_THREADS, device_id=None)
    with pipeline:
        encoded = fn.external_source(name=ENCODED_NAME, dtype=types.UINT8, ndim=1)
        shape = fn.peek_image_shape(encoded, adjust_orientation=True)
        height, width = _resized(shape[0], shape[1], preprocessing)
        sizes = fn.cast(fn.stack(height, width), dtype=types.FLOAT)
        top = _crop_offset(height - spec.height, preprocessing)
        left = _crop_offset(width - spec.width, preprocessing)
        start = fn.stack(top, left) / sizes
        end = fn.stack(top + spec.height, left + spec.width) / sizes
        pixels = resize_region(decode_photos(encoded, on_gpu), start, end, spec, preprocessing)
        if spec.layout == "float_nchw":
            if preprocessing.channel_order == "bgr" and spec.channels == 3:
                pixels = fn.color_space_conversion(pixels, image_type=types.RGB, output_type=types.BGR)
            mean = [255 * value for value in preprocessing.mean]
            std = [255 * value for value in preprocessing.std]
            pixels = fn.crop_mirror_normalize(pixels, mean=mean, std=std, output_layout="CHW", dtype=types.FLOAT)
        pipeline.set_outputs(fn.copy(pixels, name=INPUT_NAME))
    return bytes(pipeline.serialize())


def _resized(height: Any, width: Any, steps: Preprocessing) -> tuple[Any, Any]:
    """Returns the height and width after the resize, in whole numbers."""
    rows, columns = steps.resize
    if not steps.keep_ratio:
        return _constant(rows, like=height), _constant(columns, like=width)
    divide = _divide_to_nearest if steps.size_rounding == "nearest" else operator.floordiv
    is_wide = rows * width >= columns * height
    new_height = _where(is_wide, _constant(rows, like=height), divide(columns * height, width))
    new_width = _where(is_wide, divide(rows * width, height), _constant(columns, like=width))
    return new_height, new_width


def _constant(value: int, like: Any) -> Any:
    """Turns a number into a node of the pipeline, with the type of the node `like`."""
    return 0 * like + value


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Chooses by multiplying, because a serialized pipeline has no branches."""
    return condition * if_true + (1 - condition) * if_false


def _crop_offset(spare: Any, steps: Preprocessing) -> Any:
    if steps.offset_rounding == "nearest":
        return _divide_to_nearest(spare, 2)
    return spare // 2


def _divide_to_nearest(numerator: Any, denominator: Any) -> Any:
    """Divides and rounds as Python's `round` does: a half goes to the even side."""
    whole = numerator // denominator
    twice_the_rest = 2 * (numerator - whole * denominator)
    is_odd = whole & 1
    rounds_up = twice_the_rest + is_odd > denominator
    return whole + rounds_up
