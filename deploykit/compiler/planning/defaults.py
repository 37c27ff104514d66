"""The settings whose default depends on the kind of run and on the bit width."""

from typing import Any, NamedTuple

from deploykit.common.config.augmentation import Step
from deploykit.common.config.schema import GateSettings, Recipe
from deploykit.common.config.training import AUTO_FEATURES, TrainingSettings

FEWEST_BITS_FOR_FROZEN_NORMS = 4

_FLIP_AXES = {1: "horizontal", 0: "vertical", -1: "both"}


class LowBitDefaults(NamedTuple):
    """What PACT needs at one width. They were chosen on held-out images of CIFAR-10, with ResNet-20."""

    steps: int
    lr: float
    """This and `steps` are for batches of `LOW_BIT_BATCH_SIZE`."""
    threshold_decay: float
    """PACT's gradient only raises a threshold, so with a smaller penalty the loss climbs as training goes on."""
    kept: float


LOW_BIT_BATCH_SIZE = 64
LOW_BITS = {
    4: LowBitDefaults(steps=800, lr=5e-4, threshold_decay=0.1, kept=0.98),
    3: LowBitDefaults(steps=1600, lr=1e-3, threshold_decay=0.45, kept=0.97),
    2: LowBitDefaults(steps=5600, lr=2e-3, threshold_decay=2.5, kept=0.95),
}


def low_bit_defaults(recipe: Recipe) -> LowBitDefaults | None:
    return LOW_BITS.get(recipe.fewest_bits) if recipe.quant == "pact" else None


def gate_settings(recipe: Recipe) -> GateSettings:
    """Fills in the gate's defaults. Few bits cost some accuracy, and whoever asks for them wants no layer in float."""
    gate = recipe.gate
    if low := low_bit_defaults(recipe):
        gate = gate.with_defaults(kept=low.kept, repair=False)
    return gate if recipe.keep is None else gate.model_copy(update={"kept": recipe.keep})


def training_settings(recipe: Recipe, length: dict[str, int]) -> TrainingSettings:
    """Fills in every default of training. `length` is the run's default steps or epochs."""
    given, is_pact = recipe.train, recipe.quant == "pact"
    distill = given.distill
    if distill is None:
        distill = float(is_pact or given.teacher is not None)
    defaults: dict[str, Any] = {
        "distill": distill,
        "lr": _usual_learning_rate(recipe),
        "live_norm": not is_pact,
        "augment": _usual_augmentation(recipe, uses_labels=distill < 1),
    }
    if low := low_bit_defaults(recipe):
        defaults |= {
            "lr": low.lr * given.batch_size / LOW_BIT_BATCH_SIZE,
            "live_norm": recipe.fewest_bits < FEWEST_BITS_FOR_FROZEN_NORMS,
            "threshold_decay": low.threshold_decay,
            "threshold_lr": 1e-3,
            "warmup": 0.03,
        }
        if distill and given.teacher is None:
            defaults |= {"temperature": 4, "features": AUTO_FEATURES, "feature_weight": 1000}
    if given.epochs is None and given.steps is None:
        defaults |= length
    return given.with_defaults(**defaults)


def _usual_learning_rate(recipe: Recipe) -> float:
    if recipe.quant != "pact":
        return 1e-3
    return 1e-4 if recipe.has_few_bits else 2e-6


def _usual_augmentation(recipe: Recipe, uses_labels: bool) -> tuple[Step, ...]:
    steps: list[Step] = []
    for operator in recipe.transform_ops:
        if crop := operator.RandCropImage:
            steps.insert(0, Step.model_validate({"random_resized_crop": {"scale": crop.scale, "ratio": crop.ratio}}))
        if flip := operator.RandFlipImage:
            steps.append(Step.model_validate({"flip": {"axes": _FLIP_AXES[flip.flip_code]}}))
    if not steps and not uses_labels:  # a mirrored image may have another label, but a teacher judges it afresh
        steps.append(Step.model_validate("flip"))
    return tuple(steps)
