"""The DALI front end. On a GPU it decodes there and leaves the pixels for the engine."""

import io
import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from deploykit.core.device_pixels import DevicePixels, on_host
from deploykit.core.inputs import InputSpec, Pixels
from deploykit.core.limits import Limits
from deploykit.core.preprocessing import Preprocessing
from deploykit.core.sampling import Sampling
from deploykit.errors import InputError, UnavailableError, first_line
from deploykit.host.libraries import import_library
from deploykit.host.machine import Device, require_gpu
from deploykit.media.cpu import CpuFrontEnd
from deploykit.media.dali_pipeline import define_pipeline, feed, lacking_step
from deploykit.media.dali_requests import DecodeRequest, NotForDali, request_for
from deploykit.media.frontend import Block, FrontEnd, Loaded
from deploykit.media.resize import Picture, fit
from deploykit.media.source import Source, blaming, name_of

log = logging.getLogger(__name__)

_TRIAL_LIMIT = 4  # of 255, on average; GPU JPEG decoders upsample colour in their own way


class DaliFrontEnd(FrontEnd):
    """A file that DALI cannot decode, or would decode otherwise than a viewer, goes through the CPU front end."""

    name = "dali"
    install = "pip install nvidia-dali-cuda120"

    @classmethod
    def require(cls, device: Device) -> None:
        import_library("nvidia.dali", cls.install)
        if device.kind == "cuda":
            require_gpu(device)

    def __init__(
        self,
        spec: InputSpec,
        preprocessing: Preprocessing,
        sampling: Sampling,
        device: Device,
        limits: Limits | None = None,
    ) -> None:
        super().__init__(spec, preprocessing, sampling, device, limits)
        if step := lacking_step(preprocessing):
            raise UnavailableError(f"it has no {step}; use --frontend cpu")
        self.batch_size = spec.max_batch
        self._cpu = CpuFrontEnd.like(self)
        self._pipelines: dict[bool, Any] = {}
        self._lock = threading.Lock()
        self._reported: set[str] = set()
        self._try_out()

    def load(self, sources: Sequence[Source]) -> Loaded:
        loaded = Loaded()
        images: dict[int, DecodeRequest] = {}
        videos: dict[int, DecodeRequest] = {}
        rest: dict[int, str] = {}
        for position, source in enumerate(sources):
            try:
                with blaming(source):
                    job = request_for(source, self)
            except InputError as error:
                loaded.errors[position] = error
                continue
            if isinstance(job, NotForDali):
                rest[position] = job.reason
            else:
                (images if job.frames is None else videos)[position] = job

        photos = list(images.items())
        for start in range(0, len(photos), self.batch_size):
            self._decode(dict(photos[start : start + self.batch_size]), loaded, rest)
        for position, job in videos.items():
            self._decode_video(position, job, loaded, rest)
        self._decode_on_cpu(sources, rest, loaded)
        return loaded

    def _decode(self, jobs: dict[int, DecodeRequest], loaded: Loaded, rest: dict[int, str]) -> None:
        """One bad sample fails DALI's whole batch, so a failed batch is halved until the sample stands alone."""
        try:
            pixels = self._run(list(jobs.values()))
        except RuntimeError:
            if len(jobs) == 1:
                rest |= dict.fromkeys(jobs, "DALI failed on it")
                return
            entries = list(jobs.items())
            for half in (entries[: len(jobs) // 2], entries[len(jobs) // 2 :]):
                self._decode(dict(half), loaded, rest)
            return
        loaded.blocks.append(Block(pixels, list(jobs)))

    def _decode_video(self, position: int, job: DecodeRequest, loaded: Loaded, rest: dict[int, str]) -> None:
        assert job.frames is not None
        try:
            crops = [self._run([replace(job, place=place)]) for place in self.sampling.places]
        except RuntimeError:
            rest[position] = "DALI failed on it"
            return
        loaded.blocks += [Block(pixels, [position] * len(pixels)) for pixels in crops]
        loaded.frames[position] = job.frames

    def _run(self, jobs: Sequence[DecodeRequest]) -> Pixels | DevicePixels:
        is_video = jobs[0].frames is not None
        with self._lock:
            # A pipeline that has raised cannot run again, so it goes back only after a success.
            pipeline = self._pipelines.pop(is_video, None)
            pipeline = pipeline or define_pipeline(self.spec, self.preprocessing, self.device, is_video)
            (output,) = pipeline.run(**feed(jobs, self.spec, self.preprocessing))
            self._pipelines[is_video] = pipeline
        tensor = output.as_tensor()
        frames = jobs[0].frames
        shape = (
            (len(frames) // (self.spec.frames or 1), *self.spec.pixel_shape)
            if frames
            else (len(jobs), *self.spec.frame_shape)
        )
        if np.prod(tensor.shape()) != np.prod(shape):
            raise RuntimeError(f"DALI gave pixels of shape {tensor.shape()}")

        def to_host() -> Pixels:
            return np.array(tensor.as_cpu()).reshape(shape)

        return DevicePixels(tensor.data_ptr(), shape, to_host) if self.device.kind == "cuda" else to_host()

    def _decode_on_cpu(self, sources: Sequence[Source], reasons: dict[int, str], loaded: Loaded) -> None:
        positions = list(reasons)
        own = self._cpu.load([sources[position] for position in positions])
        loaded.blocks += [Block(block.pixels, [positions[owner] for owner in block.owners]) for block in own.blocks]
        loaded.errors |= {positions[index]: error for index, error in own.errors.items()}
        loaded.frames |= {positions[index]: frames for index, frames in own.frames.items()}
        for position, reason in reasons.items():
            if position not in loaded.errors and reason not in self._reported:
                self._reported.add(reason)
                log.warning(
                    "%s and inputs like it go through the CPU front end: %s.", name_of(sources[position]), reason
                )

    def _try_out(self) -> None:
        """A DALI that cannot run here would otherwise send every file to the CPU front end."""
        sample = io.BytesIO()
        bands = (Image.radial_gradient("L"), Image.linear_gradient("L"), Image.linear_gradient("L").rotate(90))
        Image.merge("RGB", bands).resize((320, 240)).save(sample, "JPEG", quality=95)
        job = DecodeRequest(sample.getvalue(), 240, 320)
        try:
            pixels = self._run([job])
        except RuntimeError as error:
            raise UnavailableError(f"its pipeline fails ({first_line(error)}); use --frontend cpu") from error
        expected = fit(Picture.of(np.asarray(Image.open(sample))), self.preprocessing, self.spec)
        if (difference := np.abs(on_host(pixels)[0].astype(int) - expected).mean()) > _TRIAL_LIMIT:
            raise UnavailableError(f"its pixels are off by {difference:.1f} of 255; use --frontend cpu")
