"""The `train` section of a recipe."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from deploykit.common.config.augmentation import Step, check_steps
from deploykit.common.config.traits import SECRET, Trait, path_or_shipped, setting
from deploykit.common.config.types import DATA_PATH, AboveZero, NonNegative, Pattern, Share, Text
from deploykit.common.core.schema import Spec

AUTO_FEATURES = "auto"


class Mixed(Spec):
    """A further dataset, with its part of each batch."""

    data: Annotated[Path, DATA_PATH]
    ratio: Annotated[Share, Field(gt=0, lt=1)] | None = None
    batch_size: PositiveInt | None = None

    @model_validator(mode="after")
    def _one_measure(self) -> Self:
        if (self.ratio is None) == (self.batch_size is None):
            raise ValueError("it needs either ratio or batch_size")
        return self

    def rows(self, whole_batch: int) -> int:
        """Returns how many inputs this dataset gives to a batch of `whole_batch`."""
        if self.batch_size:
            return self.batch_size
        return max(1, round((self.ratio or 0) * whole_batch))


class TrainingSettings(Spec):
    epochs: PositiveInt | None = setting(None, "Passes over the data. Default for `train`: 10.")
    steps: PositiveInt | None = setting(
        None, "Optimizer steps, in place of epochs. An export chooses them by the loss to recover."
    )
    batch_size: PositiveInt = setting(8, "Images in each step, for each process.")
    optimizer: Literal["adamw", "sgd"] = setting("adamw", "For the weights. Thresholds always use Adam.")
    lr: NonNegative | None = setting(
        None, "Peak learning rate. Default: 1e-3 in float, 2e-6 for PACT, and more below 8 bits."
    )
    momentum: Share = setting(0.9, "SGD's momentum, or AdamW's first beta.")
    weight_decay: NonNegative = setting(0, "On weights, but not on biases and norms.")
    schedule: Literal["cosine", "linear", "piecewise"] = setting("cosine", "The decay after the warm-up.")
    warmup: Share = setting(0.1, "Share of the steps that warm up.")
    milestones: tuple[Share, ...] = setting((0.5, 0.75), "Shares of the steps at which `piecewise` drops.")
    gamma: Share = setting(0.1, "What each such drop multiplies the rate by.")
    threshold_lr: NonNegative = setting(5e-3, "Peak learning rate of a threshold, as a share of its start.")
    threshold_decay: NonNegative = setting(
        1e-6, "L2 penalty on the narrowest activations' thresholds; a quarter for each bit more."
    )
    live_norm: bool | None = setting(
        None, "Whether batch norm uses each batch's statistics. Default: in float, and below 4 bits."
    )
    amp: Literal["none", "bfloat16", "float16"] = setting("none", "Mixed precision.")

    distill: Share | None = setting(
        None, "The teacher's share of the loss; labels get the rest. Default: 1 with PACT or a teacher."
    )
    teacher: dict[str, Any] | Path | None = setting(
        None,
        "A recipe, or its fields, for the teacher. Default: the float model that training starts from.",
        path_or_shipped("recipes", "*.yaml"),
        SECRET,
    )
    temperature: AboveZero = setting(1, "Softens both sets of scores in distillation.")
    features: Pattern | None = setting(
        None, "With PACT: also distil the activations that match this regular expression, or `auto` ones."
    )
    feature_weight: NonNegative = setting(100, "What their relative squared error is multiplied by.")
    label_smoothing: Share = setting(0, "Share of a label's weight that is spread over all classes.")
    class_weights: Literal["balanced"] | tuple[NonNegative, ...] | None = setting(
        None, "A factor on each class's loss, or `balanced` to make up for the rarity of classes."
    )
    mixup: NonNegative = setting(0, "Blends pairs of images by a Beta(mixup, mixup) draw. 0 is off.")

    subset: PositiveInt | None = setting(None, "Use only this many inputs of `data`, stratified and seeded.")
    folds: Annotated[int, Field(ge=2)] | None = setting(None, "Cut `data` into this many stratified folds.")
    fold: NonNegativeInt = setting(0, "The fold that is held out.")
    groups: Pattern | None = setting(
        None, "A regular expression on paths. Files with the same match stay in the same fold."
    )
    only_class: Text | None = setting(None, "After the split, keep only this class, by name or index.")
    sampler: Literal["random", "stratified", "pk"] = setting("random", "How batches are drawn.")
    classes_per_batch: PositiveInt = setting(4, "P of the `pk` sampler. K is `batch_size` over P.")
    class_draw: Literal["even", "size"] = setting("even", "How `pk` draws classes.")
    mix: tuple[Mixed, ...] = setting(
        (), "Further datasets in each batch: `data`, with `ratio` or `batch_size`. `data` fills the rest."
    )
    last_batch: Literal["fill", "partial", "drop"] = setting("fill", "What an epoch's short batch becomes.")
    augment: Annotated[tuple[Step, ...], AfterValidator(check_steps)] | None = setting(
        None, "The steps. Default: the random ones of `transform_ops`, else a flip when no label is used."
    )
    loader: Literal["torch", "dali"] = setting("torch", "What decodes and augments.")
    workers: NonNegativeInt = setting(
        0, "Processes of the `torch` loader. With 0 it works in the trainer's.", Trait.FREE_ON_RESUME
    )

    eval_every: PositiveInt = setting(1, "Epochs between evaluations. Each also saves.")
    out: Path | None = setting(
        None,
        "Folder for checkpoints and TensorBoard. Default for `train`: `runs/` and the recipe's name.",
        Trait.FREE_ON_RESUME,
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.folds and self.fold >= self.folds:
            raise ValueError(f"fold counts from 0, so it must be below {self.folds}")
        if not self.folds and (self.fold or self.groups):
            raise ValueError("fold and groups need folds")
        if self.sampler == "pk" and (self.mix or self.batch_size % self.classes_per_batch):
            raise ValueError("the pk sampler needs a batch_size that classes_per_batch divides, and no mix")
        if sum(part.rows(self.batch_size) for part in self.mix) >= self.batch_size:
            raise ValueError("mix leaves no room in the batch for data")
        return self
