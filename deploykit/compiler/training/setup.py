"""Sets a run up from its plan: the loader, the teacher and the evaluation."""

import copy

import torch
from torch import Tensor, nn

from deploykit.common.config.training import TrainingSettings
from deploykit.common.core.classes import LabelKind
from deploykit.common.datasets.dataset import how_to_label
from deploykit.compiler.graphs.network import Network
from deploykit.compiler.graphs.normalised import FromNormalised
from deploykit.compiler.meaning.prepared import PreparedModel, objective_for
from deploykit.compiler.planning.plan import Plan, TeacherPlan
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.sources.loading import load_model
from deploykit.compiler.sources.settings import resolve_input
from deploykit.compiler.training.class_weights import class_weights
from deploykit.compiler.training.dali_box_loader import DaliBoxLoader
from deploykit.compiler.training.dali_loader import DaliLoader
from deploykit.compiler.training.data import FittingData
from deploykit.compiler.training.evaluation import HeldOutEvaluation
from deploykit.compiler.training.features import Features
from deploykit.compiler.training.loaders import Loader, TorchLoader
from deploykit.compiler.training.located_loader import LocatedLoader
from deploykit.compiler.training.loop import TrainingSetup
from deploykit.compiler.training.samplers import Sampler
from deploykit.compiler.training.world import World
from deploykit.errors import UsageError

_KINDS_OF_STEP = {"iou_crop": ("boxes",), "zoom_out": ("boxes", "mask")}


def make_loader(settings: TrainingSettings, seed: int, data: FittingData, model: PreparedModel, world: World) -> Loader:
    """Raises UsageError if the data, the sampler or the augmentation does not suit the model."""
    datasets, kind = [data.fit, *data.mixed], model.task.label_kind
    if (settings.distill or 0) < 1:
        model.objective.check_supervised()
        for part in datasets:
            if part.all_labels is None:
                raise UsageError(f"{part.path} has no labels; {how_to_label(kind)}, or learn from a teacher alone.")
    labels = data.fit.labels
    if labels and not data.fit.has_one_class_each:
        if settings.sampler != "random":
            raise UsageError(f"The {settings.sampler} sampler needs one class for each input; with {kind}, use random.")
        labels = None
    sampler = Sampler([len(part) for part in datasets], labels, settings, seed, world.rank, world.size)
    dtype = torch.float16 if settings.amp == "float16" else torch.float32
    loader = _loader_class(settings, kind)(datasets, sampler, settings.augment or (), model.reader, world.device, dtype)
    loader.check()
    return loader


def _loader_class(settings: TrainingSettings, kind: LabelKind) -> type[Loader]:
    for step in settings.augment or ():
        if kind not in _KINDS_OF_STEP.get(step.name, (kind,)):
            raise UsageError(f"The step {step.name} is for {' or '.join(_KINDS_OF_STEP[step.name])}; leave it out.")
    if kind == "boxes":
        return DaliBoxLoader if settings.loader == "dali" else LocatedLoader
    if kind == "mask":
        if settings.loader == "dali":
            raise UsageError("The DALI loader lacks masks; use train.loader: torch.")
        return LocatedLoader
    return DaliLoader if settings.loader == "dali" else TorchLoader


def make_setup(
    plan: Plan,
    model: PreparedModel,
    network: nn.Module,
    data: FittingData,
    loader: Loader,
    world: World,
    by_metric: bool,
) -> TrainingSetup:
    """`network` is what learns: the model's own network, or a simulation of it that still computes in float."""
    settings = plan.training
    student = FromNormalised(network, model.objective, model.spec, model.preprocessing).to(world.device)
    teacher = None
    if settings.distill:
        teacher = _named_teacher(plan.teacher, model) if plan.teacher else copy.deepcopy(student)
        teacher.to(world.device).eval().requires_grad_(False)
        _check_same_outputs(student, teacher, torch.zeros(2, *model.spec.normalised_shape, device=world.device))
    elif data.held_out.all_labels is None:
        raise UsageError(f"{data.held_out.path} has no labels to evaluate on.")

    if model.task.label_kind == "identity" and (settings.distill or 0) < 1 and (settings.mix or settings.mixup):
        raise UsageError(
            "The triplet loss pairs the inputs of one dataset, unblended; leave out train.mix and train.mixup."
        )
    if model.task.label_kind == "boxes" and (settings.label_smoothing or settings.class_weights):
        raise UsageError("A detector has its own loss; leave out train.label_smoothing and train.class_weights.")
    weights = class_weights(settings, model.task, data.fit)

    features = None
    if settings.features:
        if not isinstance(network, Simulation) or teacher is None or plan.teacher:
            raise UsageError("train.features needs PACT that is distilled from the model's own float weights.")
        features = Features(student, teacher, settings.features)

    batch_size = max(settings.batch_size, model.batch_size)
    evaluation = HeldOutEvaluation(student, teacher, model, data.held_out, world, batch_size, settings.temperature)
    return TrainingSetup(
        student,
        teacher,
        loader,
        evaluation.run,
        settings,
        model.objective,
        world,
        by_metric,
        features,
        None if weights is None else weights.to(world.device),
    )


def _named_teacher(plan: TeacherPlan, student: PreparedModel) -> nn.Module:
    """It sees the student's pixels, through its own mean and deviation."""
    loaded = load_model(plan.model)
    spec, preprocessing = resolve_input(plan.input, loaded)
    if spec.pixel_shape != student.spec.pixel_shape:
        shapes = f"The teacher takes {spec.pixel_shape} and the student {student.spec.pixel_shape}"
        raise UsageError(f"{shapes}; set the teacher's input_size.")
    objective = objective_for(plan.model, loaded, spec, preprocessing)
    if objective.meaning.inside != student.objective.meaning.inside:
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
