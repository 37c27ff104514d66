"""Sets a job up from a recipe: its open defaults, its teacher, its loader and its evaluation."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from deploykit.config.augmentation import Step
from deploykit.config.recipes import build_recipe
from deploykit.config.schema import Recipe
from deploykit.core.inputs import InputSpec
from deploykit.core.preprocessing import Preprocessing
from deploykit.errors import UsageError
from deploykit.graphs.network import Network
from deploykit.models.loading import load_model
from deploykit.models.settings import resolve_input
from deploykit.preparing.data import FittingData
from deploykit.preparing.reader import Reader
from deploykit.training.dali_loader import DaliLoader
from deploykit.training.evaluation import evaluate
from deploykit.training.features import Features
from deploykit.training.loaders import Loader, TorchLoader
from deploykit.training.loop import TrainingSetup
from deploykit.training.samplers import Sampler
from deploykit.training.world import World

log = logging.getLogger(__name__)

_EXPORT_STEPS = 32
_TRAIN_EPOCHS = 10
_FLIP_AXES = {1: "horizontal", 0: "vertical", -1: "both"}


class FromNormalised(nn.Module):
    """Lets a network that takes a graph's input take a loader's batches, which `preprocessing` normalised."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, spec: InputSpec, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network = network
        self.wants_pixels = spec.layout == "uint8_nhwc"
        self.is_bgr = preprocessing.channel_order == "bgr"
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.wants_pixels:
            images = images.movedim(1, -1) * self.std + self.mean
            images = images.flip(-1) if self.is_bgr else images
        logits: Tensor = self.network(images)
        return logits


def with_defaults(recipe: Recipe, exporting: bool) -> Recipe:
    """Fills in the settings whose default depends on the kind of run."""
    given, pact = recipe.train, recipe.quant == "pact"
    distill = float(pact or given.teacher is not None) if given.distill is None else given.distill
    augment: list[Step] = []
    for operator in recipe.transform_ops:
        if crop := operator.RandCropImage:
            augment.insert(0, Step.model_validate({"random_resized_crop": {"scale": crop.scale, "ratio": crop.ratio}}))
        if flip := operator.RandFlipImage:
            augment.append(Step.model_validate({"flip": {"axes": _FLIP_AXES[flip.flip_code]}}))
    defaults: dict[str, Any] = {
        "distill": distill,
        "lr": 1e-3 if not pact else 1e-4 if recipe.has_few_bits else 2e-6,
        "live_norm": not pact,
        # A mirrored image may have another label, but a teacher judges it afresh.
        "augment": tuple(augment or [Step.model_validate("flip")] * (distill == 1)),
    }
    if given.epochs is None and given.steps is None:
        defaults |= {"steps": _EXPORT_STEPS} if exporting else {"epochs": _TRAIN_EPOCHS}
    unset = {name: value for name, value in defaults.items() if getattr(given, name) is None}
    return recipe.model_copy(update={"train": given.model_copy(update=unset)})


def make_loader(recipe: Recipe, data: FittingData, reader: Reader, world: World) -> Loader:
    settings = recipe.train
    datasets = [data.fit, *data.mixed]
    if (settings.distill or 0) < 1 and (bare := [part.path for part in datasets if part.all_labels is None]):
        raise UsageError(f"{bare[0]} has no labels; give class folders or a list, or learn from a teacher alone.")
    sampler = Sampler([len(part) for part in datasets], data.fit.labels, settings, recipe.seed, world.rank, world.size)
    dtype = torch.float16 if settings.amp == "float16" else torch.float32
    kind = DaliLoader if settings.loader == "dali" else TorchLoader
    loader = kind(datasets, sampler, settings.augment or (), reader, world.device, dtype)
    if isinstance(loader, DaliLoader):
        loader.check()
    return loader


def make_job(
    recipe: Recipe,
    student: nn.Module,
    own_teacher: Callable[[], nn.Module],
    data: FittingData,
    loader: Loader,
    world: World,
    by_top1: bool,
) -> TrainingSetup:
    """`student` and `own_teacher()` take a graph's input. The latter teaches unless the recipe names another."""
    spec, preprocessing = loader.reader.frontend.spec, loader.reader.frontend.preprocessing
    adapted = FromNormalised(student, spec, preprocessing).to(world.device)
    teacher = None
    if recipe.train.distill:
        named = recipe.train.teacher is not None
        teacher = (
            _named_teacher(recipe, spec, preprocessing) if named else FromNormalised(own_teacher(), spec, preprocessing)
        )
        teacher.to(world.device).eval().requires_grad_(False)
        blank = torch.zeros(2, *spec.normalised_shape, device=world.device)
        with torch.no_grad():
            if (theirs := teacher(blank).shape[1]) != (ours := adapted.eval()(blank).shape[1]):
                raise UsageError(f"The teacher has {theirs} classes and the student {ours}; they must have the same.")
    elif data.held_out.all_labels is None:
        raise UsageError(f"{data.held_out.path} has no labels to evaluate on.")
    features = None
    if recipe.train.features:
        if recipe.quant != "pact" or teacher is None or recipe.train.teacher is not None:
            raise UsageError("train.features needs PACT that is distilled from the model's own float weights.")
        features = Features(adapted, teacher, recipe.train.features)
    score = recipe.score or "softmax"
    rows = max(recipe.train.batch_size, 8 // (spec.frames or 1))
    scores = partial(
        evaluate, adapted, teacher, data.held_out, loader.reader, score, world, rows, recipe.train.temperature
    )
    return TrainingSetup(adapted, teacher, loader, scores, recipe.train, score, world, by_top1, features)


def _named_teacher(recipe: Recipe, spec: InputSpec, preprocessing: Preprocessing) -> nn.Module:
    """It sees the student's pixels, through its own mean and deviation."""
    source: Any = recipe.train.teacher
    own = build_recipe(source) if isinstance(source, Path) else build_recipe(flags=source)
    own = own.model_copy(update={"allow_pickle": recipe.allow_pickle, "layout": "uint8_nhwc"})
    model = load_model(own)
    own_spec, own_steps = resolve_input(own, model)
    if own_spec.pixel_shape != spec.pixel_shape:
        shapes = f"The teacher takes {own_spec.pixel_shape} and the student {spec.pixel_shape}"
        raise UsageError(f"{shapes}; set the teacher's input_size.")
    return FromNormalised(Network(model.module, own_spec, own_steps, model.clip_axes), own_spec, preprocessing)
