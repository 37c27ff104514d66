"""What only an export knows: the outputs of the training transform, the eager model and the simulation."""

import io
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from deploykit.common.bundle.probes import Probes
from deploykit.common.core.inputs import InputSpec, Pixels
from deploykit.common.core.outputs import Outputs, finite_rows, relative_error
from deploykit.common.core.precision import TARGETS
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.datasets.generated import dead_leaves
from deploykit.compiler.graphs.capture import tracing_failure
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.sources.transforms import as_levels
from deploykit.errors import GateError
from deploykit.runtime.engines.parity import FLOAT32_LIMIT
from deploykit.runtime.media.image import open_image, read_photo
from deploykit.spelling import flag

_PHOTO_SHAPES = ((2.3, 3.1), (2.9, 2.2))  # in sizes of the resize: one wide and one tall
_GRAIN = 20
_RANGE_BATCH = 4  # an int8 graph dequantizes its weights once in each call
_PROBES_OF_BOXES_OR_MASKS = 4
_LARGEST_PHOTO_PIXELS = 5e7


def synthetic_probes(model: PreparedModel) -> Probes:
    pixels = np.stack([dead_leaves(model.spec, seed) for seed in range(_count(model, 4))])
    side = max(model.preprocessing.resize)
    photos = [_grainy_photo(side, shape, seed) for seed, shape in enumerate(_PHOTO_SHAPES)]
    probes = _probes(model, pixels, photos)
    in_one_batch = eager_outputs(model, pixels, batch_size=len(pixels))
    if relative_error(in_one_batch, probes.eager) > FLOAT32_LIMIT["cpu"]:
        raise tracing_failure(
            "an input's answer changes with its batch; look for a step across the batch, or randomness"
        )
    return probes


def real_probes(model: PreparedModel, data: Dataset) -> Probes:
    count = _count(model, 8)
    candidates = data.subset(np.random.default_rng(0).permutation(len(data))[: 8 * count].tolist())
    pixels = np.stack(list(islice(model.reader.rows(candidates), count)))
    photos = filter(None, (_plain_photo(model, source) for source in candidates))
    return _probes(model, pixels, list(islice(photos, count)))


def range_samples(model: PreparedModel, sets: Sequence[Probes]) -> list[NDArray[Any]]:
    """Makes small batches to measure a graph's activations on: the probes, and all black and all white."""
    flat = [np.full(model.spec.pixel_shape, level, np.uint8) for level in (0, 255)]
    rows = np.stack([*flat, *(row for probes in sets for row in probes.pixels)])
    step = min(model.batch_size, _RANGE_BATCH)
    return [model.reader.graph_input(rows[start : start + step]).numpy() for start in range(0, len(rows), step)]


def with_simulation(
    probes: Probes, simulation: Simulation, model: PreparedModel, also_float: Collection[str]
) -> Probes:
    """Adds the simulation's outputs for each target."""
    batches = [model.reader.graph_input(probes.pixels)]
    simulated = {target: simulation.quantized_outputs(batches, target, also_float) for target in TARGETS}
    return replace(probes, simulated=simulated)


def eager_outputs(model: PreparedModel, pixels: Pixels, batch_size: int = 1) -> Outputs:
    """Calls the user's bare module, so that the graphs' own normalisation is checked too."""
    normalised = torch.from_numpy(model.preprocessing.normalise(pixels))
    if model.network.time_first:
        normalised = normalised.transpose(1, 2).contiguous()
    return model.objective.run(model.network.call_model, normalised.split(batch_size))


def _count(model: PreparedModel, usual: int) -> int:
    """Chooses the number of probes. A model with few classes needs more for as steady a measure."""
    if model.task.meaning.locates:
        return _PROBES_OF_BOXES_OR_MASKS
    frames = 16 if model.task.meaning.width < 32 else usual
    return max(4, frames // (model.spec.frames or 1))


def _probes(model: PreparedModel, pixels: Pixels, files: Sequence[bytes]) -> Probes:
    eager = eager_outputs(model, pixels)
    if not finite_rows(eager).all():
        raise GateError(
            f"The model itself returns NaN or infinity; check its weights, {flag('mean')} and {flag('std')}."
        )
    if not model.transform or not files:
        return Probes(pixels, eager)
    images = (ImageOps.exif_transpose(open_image(data, model.reader.frontend.limits)) for data in files)
    levels = [as_levels(model.transform, image, model.preprocessing) for image in images]
    if len({each.shape for each in levels}) > 1:
        raise GateError(
            "Parity failed at 'training transform -> cpu front end': the transform's size follows the photo's."
        )
    return Probes(pixels, eager, files=files, transformed=np.stack(levels))


def _grainy_photo(side: int, shape: tuple[float, float], seed: int) -> bytes:
    """Makes a JPEG whose grain is finer than the resize keeps, so that a resize without antialiasing shows."""
    height, width = (min(round(side * share), 940) | 1 for share in shape)
    scene = Image.fromarray(dead_leaves(InputSpec(height=height // 2 + 1, width=width // 2 + 1), seed)).resize(
        (width, height)
    )
    grain = np.random.default_rng(seed).normal(0, _GRAIN, (height, width, 1))
    buffer = io.BytesIO()
    Image.fromarray((np.asarray(scene) + grain).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def opened_photo(model: PreparedModel, source: Path | Pixels) -> tuple[bytes, Image.Image] | None:
    """Reads a file, and opens its image without decoding it. Returns None for a video, an array or a huge photo."""
    if isinstance(source, Path):
        limits = model.reader.frontend.limits
        with suppress(Exception), source.open("rb") as file:  # a bad file is reported where accuracy is measured
            if data := read_photo(file, limits):
                image = open_image(data, limits)
                return (data, image) if image.height * image.width < _LARGEST_PHOTO_PIXELS else None
    return None


def is_plain(image: Image.Image) -> bool:
    """Tells whether there is only one way to make 8-bit RGB of it. `odd_files.py` checks the others."""
    return image.mode in ("RGB", "L", "P", "1") and not image.has_transparency_data


def _plain_photo(model: PreparedModel, source: Path | Pixels) -> bytes | None:
    if opened := opened_photo(model, source):
        data, image = opened
        with suppress(Exception):
            if is_plain(image):
                image.load()
                return data
    return None
