"""The `train` section of a recipe."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from deploykit.common.config.augmentation import Step, check_steps
from deploykit.common.config.types import AboveZero, NonNegative, Pattern, Share, Text
from deploykit.common.core.schema import Spec

AUTO_FEATURES = "auto"


class Mixed(Spec):
    """A further dataset, with its part of each batch."""

    data: Path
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
    epochs: PositiveInt | None = Field(None, description="Passes over the data. Default for `train`: 10.")
    steps: PositiveInt | None = Field(
        None, description="Optimizer steps, in place of epochs. An export chooses them by the loss to recover."
    )
    batch_size: PositiveInt = Field(8, description="Images in each step, for each process.")
    optimizer: Literal["adamw", "sgd"] = Field("adamw", description="For the weights. Thresholds always use Adam.")
    lr: NonNegative | None = Field(
        None, description="Peak learning rate. Default: 1e-3 in float, 2e-6 for PACT, and more below 8 bits."
    )
    momentum: Share = Field(0.9, description="SGD's momentum, or AdamW's first beta.")
    weight_decay: NonNegative = Field(0, description="On weights, but not on biases and norms.")
    schedule: Literal["cosine", "linear", "piecewise"] = Field("cosine", description="The decay after the warm-up.")
    warmup: Share = Field(0.1, description="Share of the steps that warm up.")
    milestones: tuple[Share, ...] = Field((0.5, 0.75), description="Shares of the steps at which `piecewise` drops.")
    gamma: Share = Field(0.1, description="What each such drop multiplies the rate by.")
    threshold_lr: NonNegative = Field(5e-3, description="Peak learning rate of a threshold, as a share of its start.")
    threshold_decay: NonNegative = Field(
        1e-6, description="L2 penalty on the narrowest activations' thresholds; a quarter for each bit more."
    )
    live_norm: bool | None = Field(
        None, description="Whether batch norm uses each batch's statistics. Default: in float, and below 4 bits."
    )
    amp: Literal["none", "bfloat16", "float16"] = Field("none", description="Mixed precision.")

    distill: Share | None = Field(
        None, description="The teacher's share of the loss; labels get the rest. Default: 1 with PACT or a teacher."
    )
    teacher: dict[str, Any] | Path | None = Field(
        None,
        description="A recipe, or its fields, for the teacher. Default: the float model that training starts from.",
    )
    temperature: AboveZero = Field(1, description="Softens both sets of scores in distillation.")
    features: Pattern | None = Field(
        None, description="With PACT: also distil the activations that match this regular expression, or `auto` ones."
    )
    feature_weight: NonNegative = Field(100, description="What their relative squared error is multiplied by.")
    label_smoothing: Share = Field(0, description="Share of a label's weight that is spread over all classes.")
    class_weights: Literal["balanced"] | tuple[NonNegative, ...] | None = Field(
        None, description="A factor on each class's loss, or `balanced` to make up for the rarity of classes."
    )
    mixup: NonNegative = Field(0, description="Blends pairs of images by a Beta(mixup, mixup) draw. 0 is off.")

    subset: PositiveInt | None = Field(None, description="Use only this many inputs of `data`, stratified and seeded.")
    folds: Annotated[int, Field(ge=2)] | None = Field(None, description="Cut `data` into this many stratified folds.")
    fold: NonNegativeInt = Field(0, description="The fold that is held out.")
    groups: Pattern | None = Field(
        None, description="A regular expression on paths. Files with the same match stay in the same fold."
    )
    only_class: Text | None = Field(None, description="After the split, keep only this class, by name or index.")
    sampler: Literal["random", "stratified", "pk"] = Field("random", description="How batches are drawn.")
    classes_per_batch: PositiveInt = Field(4, description="P of the `pk` sampler. K is `batch_size` over P.")
    class_draw: Literal["even", "size"] = Field("even", description="How `pk` draws classes.")
    mix: tuple[Mixed, ...] = Field(
        (), description="Further datasets in each batch: `data`, with `ratio` or `batch_size`. `data` fills the rest."
    )
    last_batch: Literal["fill", "partial", "drop"] = Field("fill", description="What an epoch's short batch becomes.")
    augment: Annotated[tuple[Step, ...], AfterValidator(check_steps)] | None = Field(
        None, description="The steps. Default: the random ones of `transform_ops`, else a flip when no label is used."
    )
    loader: Literal["torch", "dali"] = Field("torch", description="What decodes and augments.")
    workers: NonNegativeInt = Field(0, description="Processes of the `torch` loader. With 0 it works in the trainer's.")

    eval_every: PositiveInt = Field(1, description="Epochs between evaluations. Each also saves.")
    out: Path | None = Field(
        None, description="Folder for checkpoints and TensorBoard. Default for `train`: `runs/` and the recipe's name."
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
