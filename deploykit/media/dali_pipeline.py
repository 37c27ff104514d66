"""The one DALI pipeline, for the CPU and the GPU, for images and video."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deploykit.core.inputs import InputSpec
from deploykit.core.preprocessing import Preprocessing
from deploykit.host.cpu import cores
from deploykit.host.machine import Device
from deploykit.media.dali_requests import DecodeRequest

# Its nearest neighbour picks other pixels than Pillow's.
FILTERS = {"bilinear": "INTERP_LINEAR", "bicubic": "INTERP_CUBIC", "lanczos": "INTERP_LANCZOS3"}


def lacking_step(preprocessing: Preprocessing) -> str | None:
    """The step that keeps this pipeline from giving the pixels of training, if there is one."""
    if preprocessing.interpolation not in FILTERS:
        return f"{preprocessing.interpolation} filter"
    return "resize with a border" if preprocessing.border else None


def define_pipeline(spec: InputSpec, preprocessing: Preprocessing, device: Device, is_video: bool) -> Any:
    """Encoded bytes and a region in, uint8 pixels at the input size out.

    The region comes from `Preprocessing.window`. DALI's own `resize_shorter` and centre crop round otherwise than
    training did, which shifts the image by up to a pixel.
    """
    from nvidia.dali import Pipeline, fn, types

    on_gpu = device.kind == "cuda"
    pipeline = Pipeline(
        batch_size=1 if is_video else spec.max_batch,
        num_threads=cores(),
        device_id=device.index if on_gpu else None,
        prefetch_queue_depth=1,
        exec_dynamic=True,  # its outputs stay valid after the next run, while the engine reads them
    )
    with pipeline:
        encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1)
        start, end = (fn.external_source(name=name, dtype=types.FLOAT, ndim=1) for name in ("start", "end"))
        if is_video:
            frames = fn.external_source(name="frames", dtype=types.INT32, ndim=1)
            pixels = fn.decoders.video(encoded, device="mixed" if on_gpu else "cpu", frames=frames, affine=False)
        else:
            pixels = decode_photos(encoded, on_gpu)
        pipeline.set_outputs(resize_region(pixels, start, end, spec, preprocessing))
    pipeline.build()
    return pipeline


def decode_photos(encoded: Any, on_gpu: bool) -> Any:
    from nvidia.dali import fn

    return fn.decoders.image(encoded, device="mixed" if on_gpu else "cpu", jpeg_fancy_upsampling=True, affine=False)


def resize_region(pixels: Any, start: Any, end: Any, spec: InputSpec, preprocessing: Preprocessing) -> Any:
    """`start` and `end` are shares of the height and the width."""
    from nvidia.dali import fn, types

    if spec.channels == 1:
        pixels = fn.color_space_conversion(pixels, image_type=types.RGB, output_type=types.GRAY)
    return fn.resize(
        pixels,
        size=(spec.height, spec.width),
        roi_start=start,
        roi_end=end,
        roi_relative=True,
        interp_type=getattr(types, FILTERS[preprocessing.interpolation]),
        antialias=preprocessing.antialias,
    )


def feed(jobs: Sequence[DecodeRequest], spec: InputSpec, preprocessing: Preprocessing) -> dict[str, Any]:
    """The pipeline's inputs for one batch, which may be smaller than its largest."""
    windows = np.array([preprocessing.window(job.height, job.width, spec, job.place) for job in jobs])
    sizes, offsets = windows[:, :2], windows[:, 2:]
    inputs = {
        "encoded": [np.frombuffer(job.data, np.uint8) for job in jobs],
        "start": list((offsets / sizes).astype(np.float32)),
        "end": list(((offsets + np.array([spec.height, spec.width])) / sizes).astype(np.float32)),
    }
    if jobs[0].frames is not None:
        inputs["frames"] = [np.array(job.frames, np.int32) for job in jobs]
    return inputs
