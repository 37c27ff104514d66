"""Reads the inputs of calibration and training."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deploykit.common.core.geometry import Framing
from deploykit.common.core.inputs import Pixels
from deploykit.common.datasets.dataset import Dataset
from deploykit.errors import DeploykitError, InputError
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.resize import Picture, fit
from deploykit.runtime.media.source import Read, blaming

log = logging.getLogger(__name__)

_TILES_IN_ALL = 256  # that calibration takes, if there are fewer inputs than that
_TILES_OF_A_HELD_OUT_INPUT = 4


class WholeInputs(NamedTuple):
    """A batch in which an input may fill several rows, as a video does."""

    positions: list[int]
    """Where each input stands in its dataset. Those that cannot be read are left out."""
    rows_per_input: list[int]
    pixels: Pixels
    framings: list[Framing]
    """Where the source lies in each row, for a model that takes images and one crop of each."""


class Reader:
    """Decodes as the CPU front end does, and names each unreadable file once."""

    def __init__(self, frontend: CpuFrontEnd) -> None:
        self.frontend = frontend
        self._middle = CpuFrontEnd.like(frontend, clips=1, crops=1)
        self._untiled = replace(frontend, preprocessing=frontend.preprocessing.without_tiles())
        self._reported: set[str] = set()

    def read(self, source: Path | Pixels) -> list[Pixels]:
        """Returns the rows that a prediction would average, without any tiles. Empty if it cannot be read."""
        with self._leaving_out():
            return self._untiled.read(source).rows
        return []

    def draw(
        self, source: Path | Pixels, seed: int, whole: bool, view: Callable[[Picture], Picture] = lambda same: same
    ) -> Pixels | None:
        """Draws one image or clip from a random place in a video: `whole`, or a `view` of it at the input size."""
        frontend, length = self.frontend, self.frontend.spec.frames

        def choose(count: int) -> Sequence[int]:
            random = np.random.default_rng(seed)
            return frontend.sampling.indices(count, random.random) if length else [int(random.integers(count))]

        def finish(picture: Picture) -> Pixels:
            if not whole:
                return fit(view(picture), frontend.preprocessing, frontend.spec)
            image = picture.as_shown()
            return np.asarray(image.convert("L"))[..., None] if frontend.spec.channels == 1 else np.asarray(image)

        reduce_for = None if whole else frontend.preprocessing  # a small crop needs every pixel
        with self._leaving_out(), blaming(source):
            if (picture := frontend.still(source, reduce_for)) is not None:
                frames = [finish(picture)] * (length or 1)
            else:
                frames, _ = frontend.frames(source, choose, finish, reduce_for)
            return np.stack(frames) if length else frames[0]
        return None

    def rows(self, data: Dataset) -> Iterator[Pixels]:
        """Yields each image or clip once, unaugmented. Of an image's tiles, it yields a sample."""
        found = False
        for position, source in enumerate(data):
            with self._leaving_out():
                rows, _ = self._sampled(self._middle.read(source), max(1, _TILES_IN_ALL // len(data)), position)
                found = True
                yield from rows
        if not found:
            raise DeploykitError(f"None of the {len(data)} inputs taken from {data.path} can be read.")

    def in_order(self, data: Dataset, batch_size: int) -> Iterator[Tensor]:
        """Yields the images or clips of `rows` in batches, as a graph takes them."""
        rows = self.rows(data)
        while batch := list(islice(rows, batch_size)):
            yield self.graph_input(np.stack(batch))

    def graph_input(self, pixels: Pixels) -> Tensor:
        """Converts the front end's pixels to what a `Network` takes."""
        if self.frontend.spec.layout == "uint8_nhwc":
            return torch.tensor(pixels)
        return torch.tensor(self.frontend.preprocessing.normalise(pixels))

    def whole_inputs(self, data: Dataset, inputs_per_batch: int) -> Iterator[WholeInputs]:
        """Yields each input with all the rows that a prediction would average, or with a sample of its tiles."""
        if self.frontend.preprocessing.tiling:
            inputs_per_batch = max(1, inputs_per_batch // _TILES_OF_A_HELD_OUT_INPUT)
        for start in range(0, len(data), inputs_per_batch):
            readable = {}
            for position in range(start, min(start + inputs_per_batch, len(data))):
                with self._leaving_out():
                    read = self.frontend.read(data[position])
                    readable[position] = self._sampled(read, _TILES_OF_A_HELD_OUT_INPUT, position)
            if readable:
                yield WholeInputs(
                    list(readable),
                    [len(rows) for rows, _ in readable.values()],
                    np.stack([row for rows, _ in readable.values() for row in rows]),
                    [framing for _, framings in readable.values() for framing in framings],
                )

    def _sampled(self, read: Read, tiles: int, seed: int) -> tuple[list[Pixels], list[Framing]]:
        """Returns an input's rows with their framings. If they are tiles, it picks so many at random."""
        framings = self.frontend.framings(read.sizes)
        if not self.frontend.preprocessing.tiling:
            return read.rows, framings
        picked = np.random.default_rng(seed).permutation(len(framings))[:tiles]
        return [read.rows[at].copy() for at in picked], [framings[at] for at in picked]

    @contextmanager
    def _leaving_out(self) -> Iterator[None]:
        """Ends the block if its input cannot be read, and says so the first time."""
        try:
            yield
        except InputError as error:
            if str(error) not in self._reported:
                self._reported.add(str(error))
                log.warning("Left out %s.", error)
