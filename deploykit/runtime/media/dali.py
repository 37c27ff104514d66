"""The DALI front end. On a GPU it decodes there and leaves the pixels for the engine."""

import io
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from math import prod
from typing import get_args

import numpy as np
from PIL import Image

from deploykit.common.core.inputs import DevicePixels, Pixels, on_host
from deploykit.common.core.limits import Limits
from deploykit.common.host import machine
from deploykit.common.host.cpu import cores
from deploykit.common.host.libraries import import_library
from deploykit.common.host.machine import Device, require_gpu
from deploykit.errors import InputError, UnavailableError, first_line
from deploykit.runtime.media.colour_standards import STANDARD_OF_TAG, ColourStandard
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.dali_pipeline import PipelinePool, define_pipeline, feed, lacking_step
from deploykit.runtime.media.dali_requests import (
    MAX_BYTES_HELD,
    DecodeRequest,
    NotForDali,
    request_for,
    request_for_ordinary_jpeg,
    request_for_photo,
)
from deploykit.runtime.media.frontend import Block, FrontEnd, Loaded
from deploykit.runtime.media.source import Source, name_of, outcome_of
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_PHOTO_PIPELINES = 3
_MAX_PIXELS_DECODED = 200e6  # in one call; DALI holds every photo of a batch at its full size
# DALI must give the CPU front end's pixels on small trial files, before it is trusted with the user's.
_TRIAL_WIDTH, _TRIAL_HEIGHT = 320, 240
_TRIAL_FRAMES = 4
# How far a trial may be off, in levels of 255 on average. GPU decoders upsample colour in their own way.
_PHOTO_TRIAL_LIMIT = 4
_VIDEO_TRIAL_LIMIT = 2.5


def dali_install_command() -> str:
    """Chooses a build. That for CUDA 13 shares its libraries with PyTorch and TensorRT, but needs a new driver."""
    build = "cuda130" if float(machine.cuda().version or "0") >= 13 else "cuda120"
    return f"pip install nvidia-dali-{build}"


@dataclass(eq=False)
class DaliFrontEnd(FrontEnd):
    """A file that DALI cannot decode, or would decode otherwise than a viewer, goes through the CPU front end."""

    name = "dali"

    @classmethod
    def require(cls, device: Device) -> None:
        import_library("nvidia.dali", dali_install_command())
        if device.kind == "cuda":
            require_gpu(device)

    def __post_init__(self) -> None:
        self.require(self.device)
        if step := lacking_step(self.preprocessing):
            raise UnavailableError(f"it has no {step}; use {flag('frontend', 'cpu')}")
        self.batch_size = self.spec.max_batch
        self._cpu = CpuFrontEnd.like(self)
        in_full = self.preprocessing.model_copy(update={"reduced_decoding": False})  # as DALI decodes
        self._unlimited = CpuFrontEnd(self.spec, in_full, self.sampling.model_copy(update={"crops": 1}))
        """The CPU front end for the trials: one crop, and none of the user's limits."""
        define = partial(define_pipeline, self.spec, self.preprocessing, self.device)
        self._pools: dict[ColourStandard | None, PipelinePool] = {
            None: PipelinePool(partial(define, None), _PHOTO_PIPELINES),
            **{standard: PipelinePool(partial(define, standard), cores()) for standard in get_args(ColourStandard)},
        }
        self._video_faults: dict[ColourStandard, str | None] = {}
        self._one_trial = threading.Lock()
        self._reported: set[str] = set()
        photo = _trial_photo()  # a pipeline that fails would otherwise send every file to the CPU front end
        if fault := self._fault_on(photo, request_for_photo(photo, Limits()), _PHOTO_TRIAL_LIMIT):
            raise UnavailableError(f"{fault}; use {flag('frontend', 'cpu')}")

    def load(self, sources: Sequence[Source]) -> Loaded:
        loaded = Loaded()
        photos: dict[int, DecodeRequest] = {}  # these wait to be decoded together
        bytes_held = pixels = 0
        for_the_cpu: dict[int, str] = {}  # the positions of the inputs that DALI does not take, each with the reason
        for position, source in enumerate(sources):
            request = self._request_for(source)
            if isinstance(request, InputError):
                loaded.errors[position] = request
            elif isinstance(request, NotForDali):
                for_the_cpu[position] = request
            elif request.standard:
                for_the_cpu |= self._decode_video(position, request, loaded)
            else:
                photos[position] = request
                bytes_held += len(request.data)
                pixels += request.height * request.width
                if len(photos) == self.batch_size or bytes_held >= MAX_BYTES_HELD or pixels >= _MAX_PIXELS_DECODED:
                    for_the_cpu |= self._decode_photos(photos, loaded)
                    photos, bytes_held, pixels = {}, 0, 0
        if photos:
            for_the_cpu |= self._decode_photos(photos, loaded)
        loaded.add((position, self._cpu.read_or_error(sources[position])) for position in sorted(for_the_cpu))
        for position, reason in for_the_cpu.items():
            if position not in loaded.errors and reason not in self._reported:
                self._reported.add(reason)
                name = name_of(sources[position])
                log.warning("%s and inputs like it go through the CPU front end: %s.", name, reason)
        return loaded

    def _request_for(self, source: Source) -> DecodeRequest | NotForDali | InputError:
        if not self.spec.frames and (ordinary := request_for_ordinary_jpeg(source, self.limits)):
            return ordinary
        return outcome_of(source, lambda: request_for(source, self))

    def _decode_photos(self, requests: dict[int, DecodeRequest], loaded: Loaded) -> dict[int, str]:
        """Adds photos to `loaded`, and returns the reason for each that is left to the CPU."""
        try:
            loaded.blocks.append(Block(self._run(list(requests.values())), list(requests)))
        except RuntimeError:  # one bad sample fails the whole batch, so that is halved until the sample stands alone
            if len(requests) == 1:
                return dict.fromkeys(requests, "DALI failed on it")
            entries, middle = list(requests.items()), len(requests) // 2
            first, second = dict(entries[:middle]), dict(entries[middle:])
            return self._decode_photos(first, loaded) | self._decode_photos(second, loaded)
        loaded.sizes |= {position: [(each.height, each.width)] for position, each in requests.items()}
        return {}

    def _decode_video(self, position: int, request: DecodeRequest, loaded: Loaded) -> dict[int, str]:
        """Adds a video to `loaded`, or returns the reason why it is left to the CPU."""
        assert request.frames is not None
        assert request.standard is not None
        if fault := self._video_fault(request.standard):
            return {position: f"on a trial of {request.standard} video, {fault}"}
        try:
            crops = [self._run([request._replace(place=place)]) for place in self.sampling.places]
        except RuntimeError:
            return {position: "DALI failed on it"}
        loaded.blocks += [Block(pixels, [position] * len(pixels)) for pixels in crops]
        loaded.frames[position] = request.frames
        loaded.sizes[position] = [(request.height, request.width)] * len(request.frames)
        return {}

    def _run(self, requests: Sequence[DecodeRequest]) -> Pixels | DevicePixels:
        """Decodes a batch of photos, or one video."""
        tensor = self._pools[requests[0].standard].run(feed(requests, self.spec, self.preprocessing))
        shape: tuple[int, ...] = (len(requests), *self.spec.frame_shape)
        if frames := requests[0].frames:
            shape = (len(frames) // (self.spec.frames or 1), *self.spec.pixel_shape)
        if prod(tensor.shape()) != prod(shape):
            raise RuntimeError(f"DALI gave pixels of shape {tensor.shape()}")

        def to_host() -> Pixels:
            return np.array(tensor.as_cpu()).reshape(shape)

        if self.device.kind == "cuda":
            return DevicePixels(tensor.data_ptr(), shape, to_host)
        return to_host()

    def _video_fault(self, standard: ColourStandard) -> str | None:
        """Tries DALI on a colour standard, once, when the first video of it comes."""
        with self._one_trial:
            if standard not in self._video_faults:
                data = _trial_video(standard)
                request = request_for(data, self._unlimited)
                self._video_faults[standard] = self._fault_on(data, request, _VIDEO_TRIAL_LIMIT)
            return self._video_faults[standard]

    def _fault_on(self, data: bytes, request: DecodeRequest | NotForDali, limit: float) -> str | None:
        """Returns what DALI gets wrong on a trial file, if anything."""
        assert isinstance(request, DecodeRequest)
        try:
            actual = on_host(self._run([request]))[0]
        except RuntimeError as error:
            return f"its pipeline fails ({first_line(error)})"
        rows = self._unlimited.read(data).rows
        difference = np.abs(actual.astype(int) - rows[0]).mean()
        if difference > limit:
            return f"its pixels are off by {difference:.1f} of 255"
        return None


def _trial_photo() -> bytes:
    file = io.BytesIO()
    _gradients().save(file, "JPEG", quality=95)
    return file.getvalue()


def _trial_video(standard: ColourStandard) -> bytes:
    """Encodes VP9, which DALI decodes on a CPU and on a GPU. Its colours are strong, so that a wrong standard shows."""
    import av

    tag = next(tag for tag, named in STANDARD_OF_TAG.items() if named == standard)
    pixels = (np.asarray(_gradients()) * 0.75 + 32).astype(np.uint8)
    file = io.BytesIO()
    with av.open(file, "w", "webm") as container:
        stream = container.add_stream(
            "libvpx-vp9", 25, {"deadline": "realtime"}, width=_TRIAL_WIDTH, height=_TRIAL_HEIGHT
        )
        stream.codec_context.colorspace = tag
        for number in range(_TRIAL_FRAMES):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = number, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def _gradients() -> Image.Image:
    ramp = Image.linear_gradient("L")
    return Image.merge("RGB", (Image.radial_gradient("L"), ramp, ramp.rotate(90))).resize((_TRIAL_WIDTH, _TRIAL_HEIGHT))
