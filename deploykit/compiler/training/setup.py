"""Sets a run up from its plan: the loader, the teacher and the evaluation."""

import copy
import logging

import torch
from torch import Tensor, nn

from deploykit.common.config.schema import Recipe
from deploykit.common.config.training import TrainingSettings
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.datasets.kinds.base import LabelKind
from deploykit.common.datasets.kinds.boxes import Boxes
from deploykit.common.datasets.kinds.registry import LABEL_KINDS
from deploykit.compiler.graphs.network import FromNormalised, Network
from deploykit.compiler.meaning.prepared import PreparedModel, read_objective
from deploykit.compiler.objectives.regression import RegressionObjective
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.sources.loading import load_model
from deploykit.compiler.sources.settings import resolve_input
from deploykit.compiler.training.augment import COLOURING_STEPS
from deploykit.compiler.training.dali_loader import DaliBoxLoader, DaliLoader
from deploykit.compiler.training.data import FittingData
from deploykit.compiler.training.devices import World
from deploykit.compiler.training.evaluation import HeldOutEvaluation
from deploykit.compiler.training.features import FeatureDistillation
from deploykit.compiler.training.loaders import Loader, LocatedLoader, TorchLoader, label_tensor
from deploykit.compiler.training.loop import Trainer
from deploykit.compiler.training.samplers import Sampler
from deploykit.errors import UsageError

log = logging.getLogger(__name__)

_INPUTS_FOR_A_SCALE = 64


def make_loader(recipe: Recipe, data: FittingData, model: PreparedModel, world: World) -> Loader:
    """Makes a run's loader. Raises UsageError if the data or the settings do not suit the model."""
    settings, datasets, kind = recipe.train, [data.fit, *data.mixed], LABEL_KINDS[model.task.label_kind]
    if (settings.distill or 0) < 1:
        model.objective.check_supervised()
        if refused := [f"train.{name}" for name in model.objective.refused_settings if getattr(settings, name)]:
            raise UsageError(f"The loss of the task {model.task.name} cannot follow {refused[0]}; leave it out.")
        for part in datasets:
            if part.all_labels is None:
                raise UsageError(f"{part.path} has no labels; {kind.advice}, or learn from a teacher alone.")
            kind.check_learnable(part.all_labels, part.path)
        if isinstance(model.objective, RegressionObjective):
            _check_moving_steps(settings, is_map=model.task.meaning.locates)
    if settings.sampler != "random" and not kind.is_one_class:
        raise UsageError(f"The {settings.sampler} sampler needs one class an input; with {kind.name}, use random.")
    labels = data.fit.labels if kind.is_one_class else None
    sampler = Sampler([len(part) for part in datasets], labels, settings, recipe.seed, world.rank, world.size)
    return _loader_class(settings, kind)(datasets, kind, sampler, model.reader, world.device)


def _check_moving_steps(settings: TrainingSettings, is_map: bool) -> None:
    """Speaks up about steps that move pixels, since a regressor's labels stay as they are."""
    if moving := [step.name for step in settings.augment or () if step.name not in COLOURING_STEPS]:
        if is_map:
            raise UsageError(f"{moving[0]} would leave the maps behind; use some of {', '.join(COLOURING_STEPS)}.")
        log.warning("%s moves pixels and not labels; for an angle, a position or a count, leave it out.", moving[0])


def _loader_class(settings: TrainingSettings, kind: LabelKind) -> type[Loader]:
    names = [step.name for step in settings.augment or ()]
    if "iou_crop" in names and "boxes" not in kind.shapes:
        raise UsageError("The step iou_crop is for boxes; leave it out.")
    if "zoom_out" in names and not kind.shapes:
        raise UsageError("The step zoom_out is for boxes or masks; leave it out.")
    if settings.loader == "torch":
        return LocatedLoader if kind.shapes else TorchLoader
    if kind.shapes and not isinstance(kind, Boxes):
        raise UsageError(f"The DALI loader lacks {kind.name}; use train.loader: torch.")
    return DaliBoxLoader if kind.shapes else DaliLoader


def make_trainer(
    plan: Plan, model: PreparedModel, network: nn.Module, data: FittingData, loader: Loader, world: World
) -> Trainer:
    """Sets up the training of `network`: the model's own, or a simulation of it that still computes in float."""
    settings = plan.recipe.train
    student = FromNormalised(network, model.objective, model.spec, model.preprocessing).to(world.device)
    teacher = None
    if settings.distill:
        teacher = _named_teacher(plan.teacher, model) if plan.teacher else copy.deepcopy(student)
        teacher.to(world.device).eval().requires_grad_(False)
        _check_same_outputs(student, teacher, torch.zeros(2, *model.spec.normalised_shape, device=world.device))
    elif data.held_out.all_labels is None:
        raise UsageError(f"{data.held_out.path} has no labels to evaluate on.")

    if isinstance(model.objective, RegressionObjective):
        model.objective.scale_to(_some_targets(model, data.fit, teacher, world))
    factors = class_weights(settings, len(model.classes.labels), data.fit)
    if factors is not None:
        factors = factors.to(world.device)
    features = None
    if settings.features:
        if not isinstance(network, Simulation) or teacher is None or plan.teacher:
            raise UsageError("train.features needs PACT that is distilled from the model's own float weights.")
        features = FeatureDistillation(student, teacher, settings.features)

    batch_size = max(settings.batch_size, model.batch_size)
    evaluate = HeldOutEvaluation(student, teacher, model, data.held_out, world, batch_size, settings.temperature).run
    weights = network if isinstance(network, Simulation) else model.network.model
    return Trainer(student, weights, teacher, loader, evaluate, settings, model.objective, world, features, factors)


@torch.no_grad()
def _some_targets(model: PreparedModel, data: Dataset, teacher: nn.Module | None, world: World) -> Tensor:
    """Returns the teacher's outputs for the first inputs, or else their labels."""
    data = data.subset(range(min(len(data), _INPUTS_FOR_A_SCALE)))
    if teacher is None:
        return label_tensor(data.kind, data.labels or [])
    batches = (model.preprocessing.normalise(row[None]) for row in model.reader.rows(data))
    return torch.cat([output for batch in batches for output in teacher(torch.tensor(batch).to(world.device)).values()])


def class_weights(settings: TrainingSettings, count: int, data: Dataset) -> Tensor | None:
    """Returns the factor on the loss of each of `count` classes, or None if they are not weighed."""
    wanted = settings.class_weights
    if wanted is None:
        return None
    if settings.distill == 1:
        raise UsageError("train.class_weights weighs the labels, which this run does not use; lower train.distill.")
    if wanted == "balanced":
        return torch.tensor(data.kind.balanced_weights(data.labels or [], count), dtype=torch.float32)
    if len(wanted) != count:
        raise UsageError(f"train.class_weights has {len(wanted)} numbers; give one for each of the {count} classes.")
    return torch.tensor(wanted, dtype=torch.float32)


def _named_teacher(recipe: Recipe, student: PreparedModel) -> nn.Module:
    """Loads a teacher, which sees the student's pixels through its own mean and deviation."""
    loaded = load_model(recipe)
    spec, preprocessing = resolve_input(recipe, loaded)
    if spec.pixel_shape != student.spec.pixel_shape:
        shapes = f"The teacher takes {spec.pixel_shape} and the student {student.spec.pixel_shape}"
        raise UsageError(f"{shapes}; set the teacher's input_size.")
    objective, _ = read_objective(recipe, loaded, spec, preprocessing)
    if objective.meaning.final_activation != student.objective.meaning.final_activation:
        raise UsageError(
            "Of the teacher and the student, only one ends in a softmax or sigmoid; remove it from that one."
        )
    network = Network(loaded.module, objective, spec, preprocessing, loaded.clip_axes)
    return FromNormalised(network, student.objective, spec, student.preprocessing)


@torch.no_grad()
def _check_same_outputs(student: nn.Module, teacher: nn.Module, batch: Tensor) -> None:
    teachers = teacher(batch)
    for name, output in student.eval()(batch).items():
        ours, theirs = ("x".join(map(str, each.shape[1:])) for each in (output, teachers[name]))
        if ours != theirs:
            what = "classes" if output.ndim == 2 else name
            raise UsageError(f"The teacher has {theirs} {what} and the student {ours}; they must have the same.")
