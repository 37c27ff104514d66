"""What only an export knows: the outputs of the training transform, the eager model and the simulation."""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from deploykit.bundle.probes import Probes
from deploykit.core.inputs import InputSpec, Pixels
from deploykit.core.outputs import Logits
from deploykit.datasets.dataset import Dataset
from deploykit.datasets.generated import dead_leaves
from deploykit.errors import GateError
from deploykit.graphs.capture import tracing_failure
from deploykit.graphs.network import graph_input
from deploykit.media.image import open_image, read_photo
from deploykit.models.transforms import as_levels
from deploykit.preparing.model import PreparedModel
from deploykit.quant.simulation import Simulation
from deploykit.runtimes.parity import FLOAT32_LIMIT, relative_error

_PHOTO_SHAPES = ((2.3, 3.1), (2.9, 2.2))  # in sizes of the resize: one wide and one tall
_GRAIN = 20
_LARGEST_PHOTO_PIXELS = 5e7


def synthetic_probes(start: PreparedModel) -> Probes:
    pixels = np.stack([dead_leaves(start.spec, seed) for seed in range(_count(start, 4))])
    photos = [_grainy_photo(max(start.preprocessing.resize), shape, seed) for seed, shape in enumerate(_PHOTO_SHAPES)]
    probes = _probes(start, pixels, photos)
    if relative_error(eager_logits(start, pixels, len(pixels)), probes.logits["float"]) > FLOAT32_LIMIT["cpu"]:
        raise tracing_failure(
            "an input's answer changes with its batch; look for a step across the batch, or randomness"
        )
    return probes


def real_probes(start: PreparedModel, data: Dataset) -> Probes:
    count = _count(start, 8)
    spread = data.subset(np.random.default_rng(0).permutation(len(data))[: 8 * count].tolist())
    pixels = np.stack(list(islice(start.reader.rows(spread), count)))
    return _probes(start, pixels, list(islice(filter(None, (_plain_photo(start, source) for source in spread)), count)))


def range_samples(start: PreparedModel, sets: Sequence[Probes]) -> list[NDArray[Any]]:
    """Batches of one as the graphs take them, to measure activations on: the probes, and all black and all white."""
    flat = [np.full(start.spec.pixel_shape, level, np.uint8) for level in (0, 255)]
    rows = [*flat, *(row for probes in sets for row in probes.pixels)]
    return [graph_input(row[None], start.spec, start.preprocessing).numpy() for row in rows]


@torch.no_grad()
def with_simulation(probes: Probes, simulation: Simulation, start: PreparedModel) -> Probes:
    logits = dict(probes.logits)
    for target in ("cpu", "gpu"):
        simulation.use(target)
        logits[target] = simulation(graph_input(probes.pixels, start.spec, start.preprocessing)).numpy()
    return replace(probes, logits=logits)


@torch.no_grad()
def eager_logits(start: PreparedModel, pixels: Pixels, batch_size: int = 1) -> Logits:
    """Of the bare model, so that the graphs' own normalisation is checked too."""
    batch = torch.from_numpy(start.preprocessing.normalise(pixels))
    batch = batch.transpose(1, 2).contiguous() if start.network.time_first else batch
    return torch.cat([start.network.call_model(row) for row in batch.split(batch_size)]).numpy()


def _count(start: PreparedModel, usual: int) -> int:
    """A model with few classes needs more inputs for as steady a measure."""
    return max(4, (16 if len(start.classes.labels) < 32 else usual) // (start.spec.frames or 1))


def _probes(start: PreparedModel, pixels: Pixels, files: Sequence[bytes]) -> Probes:
    if not np.isfinite(logits := eager_logits(start, pixels)).all():
        raise GateError("The model itself returns NaN or infinity; check its weights, --mean and --std.")
    if not start.transform or not files:
        return Probes(pixels, {"float": logits})
    images = (ImageOps.exif_transpose(open_image(data, start.reader.frontend.limits)) for data in files)
    levels = [as_levels(start.transform, image, start.preprocessing) for image in images]
    if len({each.shape for each in levels}) > 1:
        raise GateError(
            "Parity failed at 'training transform -> cpu front end': the transform's size follows the photo's."
        )
    return Probes(pixels, {"float": logits}, files, np.stack(levels))


def _grainy_photo(side: int, shape: tuple[float, float], seed: int) -> bytes:
    """Its grain is finer than the resize keeps, so that a resize without antialiasing shows."""
    height, width = (min(round(side * share), 940) | 1 for share in shape)
    scene = Image.fromarray(dead_leaves(InputSpec(height=height // 2 + 1, width=width // 2 + 1), seed)).resize(
        (width, height)
    )
    grain = np.random.default_rng(seed).normal(0, _GRAIN, (height, width, 1))
    buffer = io.BytesIO()
    Image.fromarray((np.asarray(scene) + grain).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def opened_photo(start: PreparedModel, source: Path | Pixels) -> tuple[bytes, Image.Image] | None:
    """A file's content, and its image with only the header read. None for a video, an array or a huge photo."""
    if isinstance(source, Path):
        limits = start.reader.frontend.limits
        with suppress(Exception), source.open("rb") as file:  # a bad file is reported where accuracy is measured
            if data := read_photo(file, limits):
                image = open_image(data, limits)
                return (data, image) if image.height * image.width < _LARGEST_PHOTO_PIXELS else None
    return None


def is_plain(image: Image.Image) -> bool:
    """Whether there is only one way to make 8-bit RGB of it. `odd_files.py` checks the others."""
    return image.mode in ("RGB", "L", "P", "1") and not image.has_transparency_data


def _plain_photo(start: PreparedModel, source: Path | Pixels) -> bytes | None:
    if opened := opened_photo(start, source):
        data, image = opened
        with suppress(Exception):
            if is_plain(image):
                image.load()
                return data
    return None
