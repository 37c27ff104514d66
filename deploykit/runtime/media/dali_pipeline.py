"""The one DALI pipeline, for the CPU and the GPU, for images and video."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.host.cpu import cores
from deploykit.common.host.machine import Device
from deploykit.runtime.media.colour_standards import SHIFT_TOWARDS_FFMPEG, ColourStandard, correction_to
from deploykit.runtime.media.dali_requests import DecodeRequest

# Its nearest neighbour picks other pixels than Pillow's.
FILTERS = {"bilinear": "INTERP_LINEAR", "bicubic": "INTERP_CUBIC", "lanczos": "INTERP_LANCZOS3"}


def lacking_step(preprocessing: Preprocessing) -> str | None:
    """Returns the step that keeps this pipeline from giving the pixels of training, if there is one."""
    if preprocessing.interpolation not in FILTERS:
        return f"{preprocessing.interpolation} filter"
    return "tiling" if preprocessing.tiling else None


def define_pipeline(
    spec: InputSpec, preprocessing: Preprocessing, device: Device, video_standard: ColourStandard | None
) -> Any:
    """Builds the pipeline from encoded bytes and a region to uint8 pixels. With no standard, it takes photos.

    The region comes from `Preprocessing.window`. DALI's own `resize_shorter` and centre crop round otherwise than
    training did, which shifts the image by up to a pixel.
    """
    from nvidia.dali import Pipeline, fn, types

    on_gpu = device.kind == "cuda"
    pipeline = Pipeline(
        batch_size=1 if video_standard else spec.max_batch,
        num_threads=1 if video_standard else cores(),  # each video has a pipeline to itself
        device_id=device.index if on_gpu else None,
        prefetch_queue_depth=1,
        exec_dynamic=True,  # its outputs stay valid after the next run, while the engine reads them
    )
    with pipeline:
        encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1)
        start, end = (fn.external_source(name=name, dtype=types.FLOAT, ndim=1) for name in ("start", "end"))
        if video_standard:
            frames = fn.external_source(name="frames", dtype=types.INT32, ndim=1)
            pixels = fn.decoders.video(encoded, device="mixed" if on_gpu else "cpu", frames=frames, affine=False)
        else:
            pixels = decode_photos(encoded, on_gpu)
        size = fn.external_source(name="size", dtype=types.FLOAT, ndim=1) if preprocessing.border else None
        pixels = resize_region(pixels, start, end, spec, preprocessing, video_standard or "BT.601", size)
        if preprocessing.border:
            corner = fn.external_source(name="corner", dtype=types.INT32, ndim=1)
            pixels = add_border(pixels, corner, spec, preprocessing.border)
        pipeline.set_outputs(pixels)
    pipeline.build()
    return pipeline


class PipelinePool:
    """Lets up to `size` pipelines run at once, so that one's work on the CPU overlaps another's on the GPU."""

    def __init__(self, define: Callable[[], Any], size: int) -> None:
        self._define = define
        self._places = threading.Semaphore(size)
        self._idle: list[Any] = []

    def run(self, inputs: dict[str, Any]) -> Any:
        with self._places:
            try:
                pipeline = self._idle.pop()
            except IndexError:
                pipeline = self._define()
            (output,) = pipeline.run(**inputs)
            self._idle.append(pipeline)  # only after a success: a pipeline that has raised cannot run again
        return output.as_tensor()


def decode_photos(encoded: Any, on_gpu: bool) -> Any:
    from nvidia.dali import fn

    return fn.decoders.image(encoded, device="mixed" if on_gpu else "cpu", jpeg_fancy_upsampling=True, affine=False)


def resize_region(
    pixels: Any,
    start: Any,
    end: Any,
    spec: InputSpec,
    preprocessing: Preprocessing,
    standard: ColourStandard = "BT.601",
    size: Any = None,
) -> Any:
    """Resizes a region to the input size or, where a border will follow, to each sample's own `size`.

    `start` and `end` are fractions of the height and the width. Colours are corrected after the resize.
    """
    from nvidia.dali import fn, types

    pixels = fn.resize(
        pixels,
        size=(spec.height, spec.width) if size is None else size,
        roi_start=start,
        roi_end=end,
        roi_relative=True,
        interp_type=getattr(types, FILTERS[preprocessing.interpolation]),
        antialias=preprocessing.antialias,
    )
    if standard != "BT.601":
        matrix = correction_to(standard).ravel().tolist()
        pixels = fn.coord_transform(pixels, M=matrix, T=SHIFT_TOWARDS_FFMPEG, dtype=types.UINT8)
    if spec.channels == 1:
        pixels = fn.color_space_conversion(pixels, image_type=types.RGB, output_type=types.GRAY)
    return pixels


def add_border(pixels: Any, corner: Any, spec: InputSpec, colour: tuple[int, ...]) -> Any:
    """Pads to the input size. `corner` is the input's top left in the image's coordinates, so zero or less."""
    from nvidia.dali import fn

    return fn.slice(
        pixels,
        start=corner,
        shape=(spec.height, spec.width),
        axis_names="HW",
        out_of_bounds_policy="pad",
        fill_values=list(colour),
    )


def feed(requests: Sequence[DecodeRequest], spec: InputSpec, preprocessing: Preprocessing) -> dict[str, Any]:
    """Returns the pipeline's inputs for one batch, which may be smaller than its largest."""
    shapes = [(request.height, request.width, request.place) for request in requests]
    window_of = {shape: preprocessing.window(shape[0], shape[1], spec, shape[2]) for shape in set(shapes)}
    windows = np.array([window_of[shape] for shape in shapes])
    sizes, offsets = windows[:, :2], windows[:, 2:]
    first, kept = np.maximum(offsets, 0), np.minimum(sizes, (spec.height, spec.width))
    inputs = {
        "encoded": [np.frombuffer(request.data, np.uint8) for request in requests],
        "start": (first / sizes).astype(np.float32),
        "end": ((first + kept) / sizes).astype(np.float32),
    }
    if preprocessing.border:
        inputs["size"] = kept.astype(np.float32)
        inputs["corner"] = np.minimum(offsets, 0).astype(np.int32)
    if requests[0].frames is not None:
        inputs["frames"] = [np.array(request.frames, np.int32) for request in requests]
    return inputs
