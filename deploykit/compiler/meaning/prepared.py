"""Loads the model of a plan, and settles its input, its classes and its task."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.common.bundle.origin import Origin
from deploykit.common.config.schema import Recipe
from deploykit.common.config.sections import ModelSettings
from deploykit.common.core.classes import Classes
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.outputs import Meaning
from deploykit.common.core.preprocessing import Preprocessing, Tiling
from deploykit.common.core.sampling import Sampling
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.datasets.generated import dead_leaves
from deploykit.common.datasets.python_data import DataSource, open_source
from deploykit.common.tasks.base import Task
from deploykit.common.tasks.registry import TASKS, make_task
from deploykit.compiler.graphs.capture import example_input, tracing_failure
from deploykit.compiler.graphs.network import Network, at_inner_size
from deploykit.compiler.meaning.classes import name_classes
from deploykit.compiler.meaning.evidence import confirm_task
from deploykit.compiler.meaning.locating import locating_objective
from deploykit.compiler.meaning.reader import Reader
from deploykit.compiler.meaning.task import read_meaning
from deploykit.compiler.objectives.base import Objective
from deploykit.compiler.objectives.registry import make_objective
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.quant.table import Subject
from deploykit.compiler.sources.blame import offending_line
from deploykit.compiler.sources.loading import LoadedModel, load_model
from deploykit.compiler.sources.originals import Original
from deploykit.compiler.sources.settings import settle_input, stated_input, with_input_of_tensors
from deploykit.compiler.sources.source import KnownDetector, Transform
from deploykit.compiler.sources.transforms import alpha_of, own_transform, reference_transform
from deploykit.errors import DeploykitError, ModelError, UsageError, first_line
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.spelling import flag, override

log = logging.getLogger(__name__)

FRAMES_IN_A_BATCH = 8
_LARGE_IMAGES_WITH_GRADIENTS = 2
_TRIAL_INPUTS = 2


@dataclass(frozen=True)
class PreparedModel:
    """The user's float model, with everything that is settled about what it takes and what it means."""

    network: Network
    origin: Origin
    spec: InputSpec
    preprocessing: Preprocessing
    sampling: Sampling
    task: Task
    reader: Reader
    transform: Transform | None
    """The transform of training, which the front ends are checked against."""
    has_own_transform: bool = False
    """Whether the user named that transform."""
    original: Original | None = None
    """The model as it was given, if `network` holds an adapter of ours or its library has post-processing."""
    detector: KnownDetector | None = None
    drops_alpha_unasked: bool = False
    """Whether `preprocessing` drops alpha only because that is the default."""

    @property
    def as_given(self) -> nn.Module:
        """The user's module with its weights loaded, before any adapter."""
        return self.original.module if self.original else self.network.model

    @property
    def objective(self) -> Objective:
        return self.network.objective

    @property
    def classes(self) -> Classes:
        return self.task.classes

    @property
    def batch_size(self) -> int:
        """How many inputs to give a pass that keeps its activations."""
        if self.task.meaning.locates:  # their inputs are large, and each holds many answers
            return _LARGE_IMAGES_WITH_GRADIENTS
        return max(1, FRAMES_IN_A_BATCH // (self.spec.frames or 1))

    @property
    def subject(self) -> Subject:
        """What a calibration table must have been made for."""
        steps = self.preprocessing
        if self.drops_alpha_unasked:  # the tables that were made while the default was white stay valid
            steps = steps.model_copy(update={"alpha": "white"})
        return Subject.of(self.origin.weights_sha256, self.spec, steps)

    def open_labelled(self, data: DataSource, split: str = "val") -> Dataset:
        return open_source(data, self.spec, self.preprocessing, self.classes, self.task.label_kind, split)

    def open_unlabelled(self, data: DataSource, split: str = "val") -> Dataset:
        return open_source(data, self.spec, self.preprocessing, None, self.task.label_kind, split)


def prepare_model(plan: Plan) -> PreparedModel:
    """Loads the model, runs it on a trial batch, and settles its input, its task and its classes."""
    recipe, module = plan.recipe, plan.given.model
    log.info("Loading %s.", recipe.model if module is None else type(module).__name__)
    leniency = {"drop_mismatched": True, "allow_random_weights": True} if plan.fills_head else {}
    loaded = load_model(recipe.model_copy(update=leniency), module)
    if plan.trained:  # what its run settled on counts as the model's own settings
        header = plan.trained.header
        settings = header.preprocessing.model_dump() | {"input_size": (header.input.height, header.input.width)}
        loaded = replace(loaded, settings=settings, classes=header.classes, own_labels=True, transform=None)
    transform = own_transform(recipe, plan.given.transform)
    if transform and plan.trained and loaded.inner_transform:
        log.info("The transform is not read, since training has settled it together with the detector's own.")
        transform = None
    data = plan.given.data or plan.given.val
    wanted = recipe if transform or plan.trained else with_input_of_tensors(recipe, data, loaded)
    stated = stated_input(wanted, loaded, transform)
    # What the model returns decides how an unknown resize is filled in, so it first runs on a provisional one.
    provisional = {"resize": stated["input_size"], "interpolation": "bilinear"} | stated
    objective, returned = read_objective(recipe, loaded, *settle_input(provisional, wanted, loaded))
    locates = objective.meaning.locates
    spec, preprocessing = settle_input(stated, wanted, loaded, recipe.target == "gpu", locates)
    reference = reference_transform(wanted, loaded, spec, preprocessing, transform, locates)
    if reference and wanted.alpha is None and not plan.trained:
        preprocessing = preprocessing.model_copy(update={"alpha": alpha_of(reference, preprocessing)})
    objective = confirm_task(objective, returned, plan, loaded, spec, preprocessing)
    meaning = objective.meaning
    _check_fit(recipe, meaning, spec, preprocessing)
    preprocessing = preprocessing.model_copy(update={"tiling": _tiling(recipe, meaning)})
    reader = Reader(CpuFrontEnd(spec, preprocessing, loaded.sampling))
    network = Network(loaded.module, objective, spec, preprocessing, loaded.clip_axes).eval()
    network.needs_pairs = _fails_on_one_input(network, spec)
    classes = name_classes(plan, loaded, network, reader)
    asked_alpha = wanted.alpha or (plan.trained.header.recipe.alpha if plan.trained else None)
    return PreparedModel(
        network=network,
        origin=loaded.origin,
        spec=spec,
        preprocessing=preprocessing,
        sampling=loaded.sampling,
        task=make_task(classes, meaning),
        reader=reader,
        transform=reference,
        has_own_transform=transform is not None,
        original=loaded.original,
        detector=loaded.detector,
        drops_alpha_unasked=preprocessing.alpha == "drop" and asked_alpha is None,
    )


def _tiling(recipe: Recipe, meaning: Meaning) -> Tiling | None:
    if not recipe.tile:
        if recipe.tile is None and recipe.tile_overlap is not None:
            raise UsageError(f"{flag('tile_overlap')} is given, but nothing is cut; add {flag('tile', True)}.")
        return None
    tiling = TASKS[meaning.task].tiling
    if tiling is None:
        raise UsageError(f"{flag('tile', True)} is for boxes and masks, and the task is {meaning.task}; leave it out.")
    return tiling if recipe.tile_overlap is None else tiling.model_copy(update={"overlap": recipe.tile_overlap})


def _check_fit(recipe: Recipe, meaning: Meaning, spec: InputSpec, preprocessing: Preprocessing) -> None:
    """Refuses a recipe that the task cannot carry out."""
    is_one_number = meaning.width == 1 and meaning.score == "none" and not meaning.final_activation
    if is_one_number and meaning.task in ("classification", "embedding") and recipe.is_int8:
        raise UsageError(
            "The model gives one number that is no score, so the accuracy gate could not see what int8 does to it; "
            f"use {flag('task', 'regression')}."
        )
    if recipe.accelerate and recipe.tile:
        raise UsageError(f"{flag('accelerate', True)} would shrink what {flag('tile', True)} keeps large; give one.")
    if not meaning.locates:
        return
    keeps_all = preprocessing.border or not preprocessing.keep_ratio
    if not keeps_all or preprocessing.resize != (spec.height, spec.width):
        remedy = f"{flag('resize_to')} or {flag('letterbox', True)} keeps them"
        log.warning("The centre crop hides the edges of an image from the model; %s.", remedy)


def read_objective(
    wanted: ModelSettings, model: LoadedModel, spec: InputSpec, preprocessing: Preprocessing
) -> tuple[Objective, object]:
    """Runs the model once, and reads which output is meant and what it stands for. Also returns what the model did."""
    pixels = np.stack([dead_leaves(spec, seed) for seed in range(_TRIAL_INPUTS)])
    batch = at_inner_size(torch.from_numpy(preprocessing.normalise(pixels)), preprocessing.inner_size)
    if model.clip_axes == "tchw":
        batch = batch.transpose(1, 2).contiguous()
    try:
        returned = _call_with_record(model.module, batch)
    except DeploykitError:
        raise
    except Exception as error:
        size = f"{len(batch)} {'clips' if spec.frames else 'images'} of {'x'.join(map(str, spec.normalised_shape))}"
        lacks_grey = "to have 1 channels" in str(error)
        grey = f"; for one channel, give {override('mean=M', 'std=S')}" if lacks_grey else ""
        raise ModelError(f"The model fails on {size}{offending_line(error)}: {first_line(error)}{grey}.") from error
    objective = locating_objective(returned, wanted, model, spec)
    if objective is None:
        head, meaning = read_meaning(returned, wanted, model)
        objective = make_objective(meaning, head)
    rows = len(next(iter(objective.named(objective.outputs_of(returned)).values())))
    if rows != len(batch):
        raise tracing_failure(f"it gives {rows} answers for {len(batch)} inputs; look for a fixed batch size")
    return objective, returned


def _call_with_record(module: nn.Module, batch: Tensor) -> object:
    """Has autograd record the way from the input alone, so that no tensor which the model keeps is tied to it."""
    trainable = [weight for weight in module.parameters() if weight.requires_grad and not nn.parameter.is_lazy(weight)]
    for weight in trainable:
        weight.requires_grad_(False)
    try:
        with torch.enable_grad():
            return module(batch.clone().requires_grad_().clone())
    except RuntimeError:  # some operations refuse a tensor that requires gradients
        with torch.no_grad():
            return module(batch)
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


@torch.no_grad()
def _fails_on_one_input(network: Network, spec: InputSpec) -> bool:
    try:
        outputs = network.objective.named(network(example_input(spec)[:1]))
    except Exception:
        return True
    return any(len(output) != 1 for output in outputs.values())
