"""What training and export both begin with: the network with its settings, and its calibrated simulation."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.bundle.origin import Origin
from deploykit.config.schema import Recipe
from deploykit.core.classes import Classes
from deploykit.core.inputs import InputSpec
from deploykit.core.preprocessing import Preprocessing
from deploykit.datasets.dataset import Dataset, open_dataset
from deploykit.errors import DeploykitError, ModelError, first_line
from deploykit.graphs.capture import example_input, tracing_failure
from deploykit.graphs.network import Network, graph_input
from deploykit.host.progress import meter
from deploykit.media.cpu import CpuFrontEnd
from deploykit.models.blame import offending_line
from deploykit.models.loading import load_model
from deploykit.models.settings import resolve_classes, resolve_input
from deploykit.models.source import Transform
from deploykit.models.transforms import reference_transform
from deploykit.preparing.data import FittingData
from deploykit.preparing.reader import Reader
from deploykit.preparing.training_checkpoints import RunHeader
from deploykit.quant.calibration import calibrate, fit_weight_thresholds
from deploykit.quant.equalization import equalize, measure_factors
from deploykit.quant.headroom import add_headroom
from deploykit.quant.simulation import Simulation
from deploykit.quant.table import CalibrationTable, Subject, apply_table, input_means_of, thresholds_of

log = logging.getLogger(__name__)

_BATCH = 8
_EQUALIZATION_IMAGES = 48
# Generated images excite a network's deep features far less than photos do.
_HEADROOM = {"files": 1.5, "generated": 2.5}


@dataclass(frozen=True)
class PreparedModel:
    recipe: Recipe
    """With the model's own `score` and `sampling`, where it gave none."""
    network: Network
    origin: Origin
    spec: InputSpec
    preprocessing: Preprocessing
    classes: Classes
    reader: Reader
    transform: Transform | None
    has_own_transform: bool = False
    """Whether the user named that transform."""

    def open(self, data: Path) -> Dataset:
        return open_dataset(data, self.classes, clips=self.spec.frames is not None)

    @property
    def batch_size(self) -> int:
        """For a pass that keeps its activations."""
        return max(1, _BATCH // (self.spec.frames or 1))

    @property
    def subject(self) -> Subject:
        return Subject.of(self.origin.weights_sha256, self.spec, self.preprocessing)


def load_start(
    recipe: Recipe,
    module: nn.Module | None = None,
    trained: RunHeader | None = None,
    transform: Transform | None = None,
) -> PreparedModel:
    """What a `trained` checkpoint settled on counts as the model's own settings."""
    log.info("Loading %s.", recipe.model if module is None else type(module).__name__)
    model = load_model(recipe, module)
    if trained:
        own = trained.preprocessing.model_dump() | {"input_size": (trained.input.height, trained.input.width)}
        model = model.with_settings(own, trained.classes)
    spec, preprocessing = resolve_input(recipe, model)
    network = Network(model.module, spec, preprocessing, model.clip_axes).eval()
    outputs = _count_outputs(network, spec)
    network.needs_pairs = _fails_on_one_input(network, spec)
    reader = Reader(CpuFrontEnd(spec, preprocessing, model.sampling))

    @torch.no_grad()
    def answer(file: Path) -> int | None:
        if model.origin.random_weights or not (rows := reader.read(file)):
            return None
        return int(network(graph_input(np.stack(rows), spec, preprocessing)).mean(0).argmax())

    classes = resolve_classes(recipe, model, outputs, answer)
    scored = recipe.model_copy(update={"score": recipe.score or model.score, "sampling": model.sampling})
    is_own = transform is not None or recipe.transform is not None
    transform = reference_transform(recipe, model, spec, preprocessing, transform)
    return PreparedModel(scored, network, model.origin, spec, preprocessing, classes, reader, transform, is_own)


def _fails_on_one_input(network: Network, spec: InputSpec) -> bool:
    try:
        with torch.no_grad():
            return len(network(example_input(spec)[:1])) != 1
    except Exception:
        return True


def _count_outputs(network: Network, spec: InputSpec) -> int:
    batch = example_input(spec)
    try:
        with torch.no_grad():
            rows, outputs = network(batch).shape
    except DeploykitError:
        raise
    except Exception as error:
        size = f"{len(batch)} {'clips' if spec.frames else 'images'} of {'x'.join(map(str, spec.normalised_shape))}"
        grey = "; for one channel, give --set mean=M --set std=S" if "to have 1 channels" in str(error) else ""
        raise ModelError(f"The model fails on {size}{offending_line(error)}: {first_line(error)}{grey}.") from error
    if rows != len(batch):
        raise tracing_failure(f"it gives {rows} answers for {len(batch)} inputs; look for a fixed batch size")
    return int(outputs)


def start_quantizing(
    simulation: Simulation, start: PreparedModel, data: FittingData, table: CalibrationTable | None
) -> CalibrationTable:
    """Sets every threshold, from a saved `table` or else by calibrating. Returns the table that it then matches."""
    if table:
        apply_table(simulation, table)
    else:
        table = _calibrate(simulation, start, data)
    fit_weight_thresholds(simulation, start.recipe.target)
    simulation.use(start.recipe.target)
    return table


def _calibrate(simulation: Simulation, start: PreparedModel, data: FittingData) -> CalibrationTable:
    settings, target = start.recipe.calibration, start.recipe.target
    count = min(len(data.fit), settings.generated_images if data.generated else settings.images)
    log.info("Calibrating on %d %s.", count, "generated images" if data.generated else f"inputs of {data.fit.path}")

    def batches(description: str, limit: int) -> Iterator[Tensor]:
        with meter(description, min(count, limit)) as advance:
            for batch in start.reader.in_order(data.fit.subset(range(min(count, limit))), start.batch_size):
                yield batch
                advance(len(batch))

    factors = measure_factors(simulation, batches("Equalizing", _EQUALIZATION_IMAGES))
    equalize(simulation, factors)
    calibrate(simulation, batches("Calibrating", count), target)
    table = CalibrationTable(
        model=start.origin.name,
        subject=start.subject,
        target=target,
        data="generated" if data.generated else "files",
        thresholds={},
        equalization=factors,
        input_means=input_means_of(simulation),
    )
    add_headroom(simulation, next(start.reader.in_order(data.fit, start.batch_size)), target, _HEADROOM[table.data])
    for layer in simulation.layers:  # as rounded in the table, so that reusing it gives the same graph
        layer.input_mean.copy_(torch.tensor(table.input_means[layer.name]))
    return table.model_copy(update={"thresholds": thresholds_of(simulation)})
