"""Resolves a recipe, and what a checkpoint of `train` passes on, into the plan of a run. No later step changes it."""

import logging
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Literal

from torch import nn

from deploykit.common.config.recipes import build_recipe
from deploykit.common.config.schema import GateSettings, Recipe
from deploykit.common.config.training import TrainingSettings
from deploykit.common.config.traits import Trait, fields_with
from deploykit.common.datasets.python_data import DataSource, PythonData
from deploykit.compiler.planning.defaults import gate_settings, low_bit_defaults, training_settings
from deploykit.compiler.planning.training_checkpoints import TrainingCheckpoint, read_training_checkpoint
from deploykit.compiler.quant.widths import WidthRules, Widths
from deploykit.compiler.sources.loading import is_factory
from deploykit.compiler.sources.source import Transform
from deploykit.errors import UsageError
from deploykit.redaction import without_secrets
from deploykit.runtime.checks.own_metric import MetricFunction
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_EXPORT_STEPS = 32
_TRAIN_EPOCHS = 10

DataUse = Literal["fit", "calibrate and gate", "learn and gate"]
"""What `data` is for. It gives the verdict only in an export without `val`. PACT and the search learn from it."""
_QUANTIZER = fields_with(Trait.QUANTIZER, Recipe)
_FILTERS = fields_with(Trait.FILTER, Recipe)


@dataclass(frozen=True)
class Given:
    """The objects that a Python caller gives, each in place of the recipe's field of the same name."""

    model: nn.Module | None = None
    transform: Transform | None = None
    data: PythonData | None = None
    val: PythonData | None = None
    metric: MetricFunction | None = None
    trained: TrainingCheckpoint | None = None
    """The state of a module that `prepare_qat` made, in place of a PACT checkpoint."""


NOTHING = Given()


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """With what a checkpoint passes on, and with every default of `train` filled in. Training checkpoints store it."""
    training_as_given: TrainingSettings
    """What the user set. An export chooses the rest anew once it has seen the calibrated network."""
    given: Given
    trained: TrainingCheckpoint | None
    """The last checkpoint, if deploykit wrote it."""
    teacher: Recipe | None
    """None where the model's own float weights teach, or nothing does."""
    use: DataUse = "fit"
    fills_head: bool = False
    """Whether it trains in float, which fills a new head. A tensor that does not fit the model is then dropped."""

    @property
    def gate(self) -> GateSettings:
        return gate_settings(self.recipe)

    @property
    def data(self) -> DataSource | None:
        return self.given.data or self.recipe.data

    @property
    def val(self) -> DataSource | None:
        return self.given.val or self.recipe.val

    @property
    def trained_on(self) -> str:
        """The inputs that the checkpoint was trained on, as `common/datasets/overlap.py` records them."""
        return self.trained.header.trained_on if self.trained else ""


def plan_export(recipe: Recipe, given: Given = NOTHING) -> Plan:
    """Plans an export. What the recipe leaves open comes from its last checkpoint, if `train` wrote that."""
    trained = given.trained or _own_checkpoint(recipe)
    if trained and not given.trained:
        if trained.header.is_untrained and not trained.is_pact:
            name = without_secrets(recipe.checkpoint[-1])
            log.warning("%s holds the weights that its run started with, so a new head is still random.", name)
        recipe = _inherit_settings(recipe, trained, has_module=given.model is not None)
    if recipe.student:
        recipe = recipe.model_copy(update={"accelerate": True})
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
    return Plan(recipe.model_copy(update={"train": training}), recipe.train, given, trained, teacher, use)


def plan_training(recipe: Recipe, usual_folder: Path, given: Given = NOTHING, resumed: Recipe | None = None) -> Plan:
    """Plans a run that writes to `usual_folder`, unless the recipe sets `train.out`.

    A run that is `resumed` keeps the defaults that it started with, also if another release has chosen them.
    """
    if recipe.quant not in ("none", "pact"):
        raise UsageError(f"train has nothing to do for quant: {recipe.quant}; use none or pact, or `deploykit export`.")
    trained = _own_checkpoint(recipe)
    if trained:
        if trained.is_pact:
            remedy = f"export it, or go on with its run by {flag('resume', True)}"
            raise UsageError(f"{recipe.checkpoint[-1]} is the result of PACT; {remedy}.")
        recipe = _inherit_settings(recipe, trained, has_module=given.model is not None)

    training = training_settings(recipe, length={"epochs": _TRAIN_EPOCHS})
    if resumed and low_bit_defaults(recipe):
        chosen = training.model_fields_set - recipe.train.model_fields_set
        training = training.model_copy(update={name: getattr(resumed.train, name) for name in chosen})
    training = training.model_copy(update={"out": training.out or usual_folder})
    resolved = recipe.model_copy(update={"train": training, "accelerate": False})  # that is for the export
    return Plan(resolved, recipe.train, given, trained, _teacher(recipe, training), fills_head=recipe.quant == "none")


def width_rules(recipe: Recipe) -> WidthRules:
    changes = {
        pattern: (bits, bits) if isinstance(bits, int) else (bits.weights, bits.activations)
        for pattern, bits in recipe.layer_bits.items()
    }
    usual = Widths(recipe.weight_bits or recipe.bits, recipe.activation_bits or recipe.bits)
    return WidthRules(usual, recipe.keep_ends, changes, recipe.keep_float)


def _refuse_settings_of_int8(recipe: Recipe) -> None:
    names = (flag("calib"), flag("bits"), flag("accelerate", True))
    if name := next(compress(names, (recipe.calib, recipe.has_few_bits, recipe.accelerate)), None):
        raise UsageError(f"{name} has no use with {flag('quant', recipe.quant)}; use {flag('quant', 'ptq')} or pact.")


def _teacher(recipe: Recipe, training: TrainingSettings) -> Recipe | None:
    if not training.distill or training.teacher is None:
        return None
    if isinstance(training.teacher, Path):
        own = build_recipe(training.teacher)
    else:
        own = build_recipe(flags=training.teacher)
    return own.model_copy(update={"allow_pickle": recipe.allow_pickle, "layout": "uint8_nhwc"})


def _own_checkpoint(recipe: Recipe) -> TrainingCheckpoint | None:
    """Reads the recipe's last checkpoint, if deploykit wrote it."""
    if not recipe.checkpoint:
        return None
    return read_training_checkpoint(recipe.checkpoint[-1], recipe.allow_pickle)


def _inherit_settings(recipe: Recipe, trained: TrainingCheckpoint, has_module: bool) -> Recipe:
    """Fills in what the recipe leaves open from the run that wrote its last checkpoint.

    A PACT checkpoint holds the student only. The recipe then loads the float weights that the student started from:
    the checkpoints given before it, or else those that its run loaded.
    """
    name, theirs = recipe.checkpoint[-1], trained.header.recipe
    given = recipe.model_fields_set
    if not has_module and "model" not in given and is_factory(theirs.model):  # a file must not choose code to run
        raise UsageError(f"{name} was trained from {theirs.model}; name that model, or pass its {flag('recipe')}.")
    if trained.header.module and not has_module and "model" not in given:
        raise UsageError(
            f"{name} was trained from a {trained.header.module} that was given in Python; give that module again, "
            "or name a function that builds it, as file.py:factory."
        )
    update = {key: getattr(theirs, key) for key in fields_with(Trait.INHERITED, Recipe) if key not in given}
    if update.get("score") == "softmax":  # the default, which must not look like a demand for a second softmax
        del update["score"]
    update["sampling"] = recipe.sampling.over(theirs.sampling)

    if not trained.is_pact:
        # The filters of the recipe that it was trained with were for the weights that it started from.
        spent = [key for key in _FILTERS if getattr(recipe, key) == getattr(theirs, key)]
        return recipe.model_copy(update=update | {key: Recipe.model_fields[key].default for key in spent})

    for key in _QUANTIZER:
        if key in given and getattr(recipe, key) != getattr(theirs, key):
            raise UsageError(f"{name} was trained with {key}: {getattr(theirs, key)}, so it cannot take another.")
    update |= {key: getattr(theirs, key) for key in (*_QUANTIZER, *_FILTERS, "pretrained")}
    update["checkpoint"] = recipe.checkpoint[:-1] or theirs.checkpoint
    return recipe.model_copy(update=update)
