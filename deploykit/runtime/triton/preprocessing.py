"""The DALI pipeline for Triton. No Python runs there, so it works `Preprocessing.window` out by itself."""

from typing import Any

from nvidia.dali import Pipeline, fn, math, types

from deploykit.common.core.inputs import INPUT_NAME, InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.core.tensor_names import ENCODED_NAME
from deploykit.runtime.media.dali_pipeline import add_border, decode_photos, resize_region

DALI_THREADS = 8  # for the part of JPEG decoding that stays on the CPU


def serialized_pipeline(spec: InputSpec, preprocessing: Preprocessing, on_gpu: bool) -> bytes:
    """Returns the `model.dali` file, which turns encoded photos into the input of the network."""
    # Triton sets the device as it loads the pipeline. Naming one here would need a driver.
    pipeline = Pipeline(batch_size=spec.max_batch, num_threads=DALI_THREADS, device_id=None)
    with pipeline:
        encoded = fn.external_source(name=ENCODED_NAME, dtype=types.UINT8, ndim=1)
        shape = fn.peek_image_shape(encoded, adjust_orientation=True)
        height, width = _resized(shape[0], shape[1], preprocessing)
        pixels = _fitted(decode_photos(encoded, on_gpu), height, width, spec, preprocessing)
        if spec.layout == "float_nchw":
            if preprocessing.channel_order == "bgr" and spec.channels == 3:
                pixels = fn.color_space_conversion(pixels, image_type=types.RGB, output_type=types.BGR)
            mean = [255 * value for value in preprocessing.mean]
            std = [255 * value for value in preprocessing.std]
            pixels = fn.crop_mirror_normalize(pixels, mean=mean, std=std, output_layout="CHW", dtype=types.FLOAT)
        pipeline.set_outputs(fn.copy(pixels, name=INPUT_NAME))
    return bytes(pipeline.serialize())


def _fitted(pixels: Any, height: Any, width: Any, spec: InputSpec, steps: Preprocessing) -> Any:
    """Resizes to `height` and `width`, and crops or pads to the input size."""
    sizes = fn.stack(height, width)
    kept = fn.stack(math.min(height, spec.height), math.min(width, spec.width))
    first = _half(sizes - kept, steps.offset_rounding)
    start, end = first / sizes, (first + kept) / sizes
    if not steps.border:
        return resize_region(pixels, start, end, spec, steps)
    pixels = resize_region(pixels, start, end, spec, steps, size=fn.cast(kept, dtype=types.FLOAT))
    lacking = math.max(fn.stack(spec.height - height, spec.width - width), 0)
    before = 0 * lacking if steps.pad_at == "corner" else _half(lacking, steps.border_rounding)
    corner = fn.cast(-before, dtype=types.INT32)
    return add_border(pixels, corner, spec, steps.border)


def _resized(height: Any, width: Any, steps: Preprocessing) -> tuple[Any, Any]:
    """Returns the height and width after the resize, in whole numbers."""
    rows, columns = steps.resize
    if not steps.keep_ratio:
        return _constant(rows, like=height), _constant(columns, like=width)
    # To cover `resize`, a wider image must match its height. To fit inside a border, a taller image must.
    matches_height = rows * width < columns * height if steps.border else rows * width >= columns * height
    new_height = _where(matches_height, _scaled(height, rows, height, steps), _scaled(height, columns, width, steps))
    new_width = _where(matches_height, _scaled(width, rows, height, steps), _scaled(width, columns, width, steps))
    return math.max(new_height, 1), math.max(new_width, 1)


def _scaled(side: Any, new: int, old: Any, steps: Preprocessing) -> Any:
    """Returns the new length of one side, when the other goes from `old` to `new`."""
    if steps.size_rounding == "floor":
        return new * side // old
    if steps.size_rounding == "nearest":
        return _divide_to_nearest(new * side, old)
    side, old = fn.cast(side, dtype=types.FLOAT64), fn.cast(old, dtype=types.FLOAT64)
    exact = side / old * new if steps.size_rounding == "nearest_by_ratio" else side * (new / old)
    whole = fn.cast(math.floor(exact), dtype=types.INT64)
    if steps.size_rounding == "floor_by_scale":
        return whole
    rest = exact - whole
    return whole + (rest > 0.5) + (rest == 0.5) * (whole & 1)


def _constant(value: int, like: Any) -> Any:
    """Turns a number into a node of the pipeline, with the type of the node `like`."""
    return 0 * like + value


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Chooses by multiplying, because a serialized pipeline has no branches."""
    return condition * if_true + (1 - condition) * if_false


def _half(spare: Any, rounding: str) -> Any:
    if rounding == "nearest":
        return _divide_to_nearest(spare, 2)
    return spare // 2


def _divide_to_nearest(numerator: Any, denominator: Any) -> Any:
    """Divides and rounds as Python's `round` does: a half goes to the even side."""
    whole = numerator // denominator
    twice_the_rest = 2 * (numerator - whole * denominator)
    is_odd = whole & 1
    rounds_up = twice_the_rest + is_odd > denominator
    return whole + rounds_up
