"""Resolves a recipe, once, into a frozen plan. Each later step is given its part of the plan, and changes none."""

import logging
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Literal

from deploykit.common.config.recipes import build_recipe
from deploykit.common.config.schema import CalibrationSettings, GateSettings, Recipe
from deploykit.common.config.sections import InputSettings, ModelSettings
from deploykit.common.config.training import TrainingSettings
from deploykit.common.core.precision import Quant, Target
from deploykit.common.datasets.python_data import DataSource
from deploykit.compiler.planning.defaults import gate_settings, low_bit_defaults, training_settings
from deploykit.compiler.planning.given import NOTHING, Given
from deploykit.compiler.planning.inheritance import inherit_settings, own_checkpoint
from deploykit.compiler.planning.training_checkpoints import TrainingCheckpoint
from deploykit.compiler.quant.widths import WidthChange, WidthRules, Widths
from deploykit.errors import UsageError
from deploykit.redaction import without_secrets
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_EXPORT_STEPS = 32
_TRAIN_EPOCHS = 10

DataUse = Literal["fit", "calibrate and gate", "learn and gate"]
"""What `data` is for. It gives the verdict only in an export without `val`. PACT and the search learn from it."""


@dataclass(frozen=True)
class DataPlan:
    """Which inputs are fitted on, and which judge the result."""

    source: DataSource | None
    val: DataSource | None
    calibration: CalibrationSettings
    selection: TrainingSettings
    """Its subset, folds, class and further datasets apply to calibration too."""
    seed: int
    use: DataUse
    trained_on: str
    """The inputs that the checkpoint was trained on, as `common/datasets/fingerprints.py` records them."""

    @property
    def path(self) -> Path | None:
        """`source` if it is on disk, where it may name the classes."""
        return self.source if isinstance(self.source, Path) else None

    @property
    def val_path(self) -> Path | None:
        return self.val if isinstance(self.val, Path) else None


@dataclass(frozen=True)
class QuantizationPlan:
    method: Quant
    target: Target
    widths: WidthRules
    calibration: CalibrationSettings
    table: Path | None
    """A calibration table to reuse."""

    @property
    def is_int8(self) -> bool:
        return self.method in ("ptq", "pact")


@dataclass(frozen=True)
class TeacherPlan:
    model: ModelSettings
    input: InputSettings


@dataclass(frozen=True)
class Plan:
    model: ModelSettings
    input: InputSettings
    data: DataPlan
    quantization: QuantizationPlan
    training: TrainingSettings
    """No default is left open in it."""
    training_as_given: TrainingSettings
    """What the user set. An export chooses the rest anew once it has seen the calibrated network."""
    teacher: TeacherPlan | None
    """None where the model's own float weights teach, or nothing does."""
    gate: GateSettings
    strict: bool
    baseline: Path | None
    search_minutes: float | None
    """How long the planner may search. None without `--accelerate`."""
    trained: TrainingCheckpoint | None
    """The last checkpoint, if deploykit wrote it."""
    seed: int
    device: str
    out: Path
    record: Recipe
    """The resolved recipe. It is only stored in training checkpoints, so that a later run can follow them."""
    given: Given


def plan_export(recipe: Recipe, given: Given = NOTHING) -> Plan:
    """Plans an export. What the recipe leaves open comes from its last checkpoint, if `train` wrote that."""
    trained = given.trained or own_checkpoint(recipe)
    if trained and not given.trained:
        if trained.header.is_untrained and not trained.is_pact:
            name = without_secrets(recipe.checkpoint[-1])
            log.warning("%s holds the weights that its run started with, so a new head is still random.", name)
        recipe = inherit_settings(recipe, trained, has_module=given.model is not None)
    if recipe.has_few_bits:
        recipe = recipe.with_defaults(quant="pact")
    elif recipe.accelerate:
        recipe = recipe.with_defaults(quant="ptq")
    if not recipe.is_int8:
        _refuse_settings_of_int8(recipe)
        if recipe.data and not trained:
            unused = f"{flag('data')} is not used with {flag('quant', recipe.quant)}"
            log.warning("%s; use ptq or pact, or measure with %s.", unused, flag("val"))

    training = training_settings(recipe, length={"steps": _EXPORT_STEPS})
    trains = recipe.quant == "pact" and not (trained and trained.is_pact)
    if recipe.quant != "pact":  # nothing trains, so nothing needs labels
        training = training.model_copy(update={"distill": 1})
    teacher = _teacher(recipe, training) if trains else None
    use: DataUse = "fit"
    if not (given.val or recipe.val):
        use = "learn and gate" if trains or recipe.accelerate else "calibrate and gate"
    return _plan(recipe, recipe.section(ModelSettings), training, teacher, trained, given, use)


def plan_training(recipe: Recipe, usual_folder: Path, given: Given = NOTHING, resumed: Recipe | None = None) -> Plan:
    """Plans a run that writes to `usual_folder`, unless the recipe sets `train.out`.

    A run that is `resumed` keeps the defaults that it started with, also if another release has chosen them.
    """
    if recipe.quant not in ("none", "pact"):
        raise UsageError(f"train has nothing to do for quant: {recipe.quant}; use none or pact, or `deploykit export`.")
    trained = own_checkpoint(recipe)
    if trained:
        if trained.is_pact:
            remedy = f"export it, or go on with its run by {flag('resume', True)}"
            raise UsageError(f"{recipe.checkpoint[-1]} is the result of PACT; {remedy}.")
        recipe = inherit_settings(recipe, trained, has_module=given.model is not None)

    training = training_settings(recipe, length={"epochs": _TRAIN_EPOCHS})
    if resumed and low_bit_defaults(recipe):
        chosen = training.model_fields_set - recipe.train.model_fields_set
        training = training.model_copy(update={name: getattr(resumed.train, name) for name in chosen})
    training = training.model_copy(update={"out": training.out or usual_folder})
    model = recipe.section(ModelSettings)
    if recipe.quant == "none":  # float training is what fills a new head, so a tensor that does not fit is dropped
        model = model.model_copy(update={"drop_mismatched": True, "allow_random_weights": True})
    recipe = recipe.model_copy(update={"accelerate": False})  # it is for the export
    return _plan(recipe, model, training, _teacher(recipe, training), trained, given, "fit")


def width_rules(recipe: Recipe) -> WidthRules:
    changes = {}
    for pattern, bits in recipe.layer_bits.items():
        if isinstance(bits, int):
            changes[pattern] = WidthChange(bits, bits)
        else:
            changes[pattern] = WidthChange(bits.weights, bits.activations)
    usual = Widths(recipe.weight_bits or recipe.bits, recipe.activation_bits or recipe.bits)
    return WidthRules(usual, recipe.keep_ends, changes, recipe.keep_float)


def _plan(
    recipe: Recipe,
    model: ModelSettings,
    training: TrainingSettings,
    teacher: TeacherPlan | None,
    trained: TrainingCheckpoint | None,
    given: Given,
    use: DataUse,
) -> Plan:
    data, val = given.data or recipe.data, given.val or recipe.val
    trained_on = trained.header.trained_on if trained else ""
    widths = width_rules(recipe)
    return Plan(
        model=model,
        input=recipe.section(InputSettings),
        data=DataPlan(data, val, recipe.calibration, training, recipe.seed, use, trained_on),
        quantization=QuantizationPlan(recipe.quant, recipe.target, widths, recipe.calibration, recipe.calib),
        training=training,
        teacher=teacher,
        gate=gate_settings(recipe),
        strict=recipe.strict,
        baseline=recipe.baseline,
        search_minutes=recipe.search_minutes if recipe.accelerate else None,
        trained=trained,
        seed=recipe.seed,
        device=recipe.device,
        out=recipe.out,
        training_as_given=recipe.train,
        record=recipe.model_copy(update={"train": training}),
        given=given,
    )


def _refuse_settings_of_int8(recipe: Recipe) -> None:
    names = (flag("calib"), flag("bits"), flag("accelerate", True))
    if name := next(compress(names, (recipe.calib, recipe.has_few_bits, recipe.accelerate)), None):
        raise UsageError(f"{name} has no use with {flag('quant', recipe.quant)}; use {flag('quant', 'ptq')} or pact.")


def _teacher(recipe: Recipe, training: TrainingSettings) -> TeacherPlan | None:
    if not training.distill or training.teacher is None:
        return None
    if isinstance(training.teacher, Path):
        own = build_recipe(training.teacher)
    else:
        own = build_recipe(flags=training.teacher)
    own = own.model_copy(update={"allow_pickle": recipe.allow_pickle, "layout": "uint8_nhwc"})
    return TeacherPlan(own.section(ModelSettings), own.section(InputSettings))
