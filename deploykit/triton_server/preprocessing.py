"""The DALI pipeline for Triton. No Python runs there, so it works `Preprocessing.window` out by itself."""

from typing import Any

from deploykit.core.inputs import INPUT_NAME, InputSpec
from deploykit.core.preprocessing import Preprocessing
from deploykit.core.tensor_names import ENCODED_NAME
from deploykit.media.dali_pipeline import decode_photos, resize_region


def serialized_pipeline(spec: InputSpec, preprocessing: Preprocessing, on_gpu: bool) -> bytes:
    from nvidia.dali import Pipeline, fn, types

    # Triton sets the device as it loads the pipeline. Naming one here would need a driver.
    pipeline = Pipeline(batch_size=spec.max_batch, num_threads=1, device_id=None)
    with pipeline:
        encoded = fn.external_source(name=ENCODED_NAME, dtype=types.UINT8, ndim=1)
        shape = fn.peek_image_shape(encoded, adjust_orientation=True)
        height, width = _resized(shape[0], shape[1], preprocessing)
        sizes = fn.cast(fn.stack(height, width), dtype=types.FLOAT)
        top, left = _centred(height - spec.height, preprocessing), _centred(width - spec.width, preprocessing)
        start, end = fn.stack(top, left) / sizes, fn.stack(top + spec.height, left + spec.width) / sizes
        pixels = resize_region(decode_photos(encoded, on_gpu), start, end, spec, preprocessing)
        if spec.layout == "float_nchw":
            if preprocessing.channel_order == "bgr" and spec.channels == 3:
                pixels = fn.color_space_conversion(pixels, image_type=types.RGB, output_type=types.BGR)
            mean, std = ([255 * value for value in values] for values in (preprocessing.mean, preprocessing.std))
            pixels = fn.crop_mirror_normalize(pixels, mean=mean, std=std, output_layout="CHW", dtype=types.FLOAT)
        pipeline.set_outputs(fn.copy(pixels, name=INPUT_NAME))
    return bytes(pipeline.serialize())


def _resized(height: Any, width: Any, steps: Preprocessing) -> tuple[Any, Any]:
    """In whole numbers, and with products for branches, which a serialized pipeline lacks."""
    rows, columns = steps.resize
    if not steps.keep_ratio:
        return 0 * height + rows, 0 * width + columns
    divide = _nearest if steps.size_rounding == "nearest" else lambda a, b: a // b
    wide = rows * width >= columns * height
    return (
        wide * (rows + 0 * height) + (1 - wide) * divide(columns * height, width),
        wide * divide(rows * width, height) + (1 - wide) * (columns + 0 * width),
    )


def _centred(spare: Any, steps: Preprocessing) -> Any:
    return _nearest(spare, 2) if steps.offset_rounding == "nearest" else spare // 2


def _nearest(numerator: Any, denominator: Any) -> Any:
    """As Python rounds: a half goes to the even side."""
    whole = numerator // denominator
    twice_the_rest = 2 * (numerator - whole * denominator)
    return whole + (twice_the_rest + (whole & 1) > denominator)
