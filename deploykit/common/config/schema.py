"""The recipe. Every flag of `export` is a field here, under the same name."""

from pathlib import Path
from typing import Annotated, Literal, TypeVar, cast

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from deploykit.common.config.sections import InputSettings, ModelSettings
from deploykit.common.config.training import TrainingSettings
from deploykit.common.config.types import (
    AboveZero,
    Bits,
    Pattern,
    Patterns,
    Share,
)
from deploykit.common.core.precision import Quant, Target
from deploykit.common.core.schema import Spec

Section = TypeVar("Section", bound=Spec)


class CalibrationSettings(Spec):
    images: PositiveInt = Field(128, description="The most inputs of `data` that calibration looks at.")
    generated_images: PositiveInt = Field(64, description="How many images to generate when there is no `data`.")
    held_out: PositiveInt = Field(
        48, description="The most inputs on which training chooses its best state. At most a fifth of `data`."
    )


class GateSettings(Spec):
    kept: Share = Field(0.99, description="The fraction of each gated metric that the engine must keep.")
    agreement: Share | None = Field(
        None, description="Without labels: judge only on what fraction of inputs it gives float's answer."
    )
    cosine: Share = Field(0.98, description="For embeddings: the least mean cosine with the float model's vectors.")
    repair: bool = Field(True, description="Whether a shortfall returns layers to float before the gate decides.")
    simulate: bool | None = Field(
        None, description="Whether to measure the simulation's top-1 too. Default: below 8 bits."
    )
    repair_inputs: PositiveInt = Field(64, description="The most inputs of `data` on which repair chooses layers.")
    minutes: AboveZero = Field(1, description="How long the float model may run on `data`. `val` is measured whole.")


class LayerBits(Spec):
    weights: Bits | None = None
    activations: Bits | None = None


class Recipe(InputSettings, ModelSettings):
    """Everything that a user can ask of an export or a training run, as they wrote it."""

    version: Literal[1] = Field(1, description="The recipe format.")
    description: str = Field("", description="One line, shown by `deploykit recipes`.")

    quant: Quant = Field("none", description="How to quantize.")
    target: Target = Field("cpu", description="Whose number grid calibration and PACT fit.")
    bits: Bits = Field(8, description="Width of weights and activations, from 2 to 8. Below 8, it implies PACT.")
    weight_bits: Bits | None = Field(None, description="Width of the weights, in place of `bits`.")
    activation_bits: Bits | None = Field(None, description="Width of the layers' inputs, in place of `bits`.")
    keep_ends: bool = Field(True, description="Whether the first and last layers stay at 8 bits.")
    layer_bits: dict[Pattern, Bits | LayerBits] = Field(
        {}, description="For layers whose name matches a regular expression: a width, or `weights` and `activations`."
    )
    keep_float: Patterns = Field((), description="Regular expressions of layers that are not quantized.")
    data: Path | None = Field(None, description="Inputs for calibration and training. PACT needs no labels.")
    val: Path | None = Field(None, description="Inputs on which the compiled engine is measured against float.")
    strict: bool = Field(
        False, description="Fail unless the verdict is `passed`, also if it is undecided or not measured."
    )
    baseline: Path | None = Field(
        None, description="The bundle in production, whose metrics the new one must also keep."
    )
    accelerate: bool = Field(
        False, description="Search for a cheaper variant that answers first. It implies `quant: ptq`."
    )
    keep: Share | None = Field(None, description="The fraction of each gated metric to keep, in place of `gate.kept`.")
    search_minutes: AboveZero = Field(10, description="How long `accelerate` may search.")
    calib: Path | None = Field(None, description="A calibration table: a file, a bundle, or the name of a shipped one.")
    calibration: CalibrationSettings = CalibrationSettings()
    gate: GateSettings = GateSettings()
    train: TrainingSettings = TrainingSettings()

    seed: NonNegativeInt = Field(0, description="Seeds every random choice.")
    device: Annotated[str, AfterValidator(str.lower)] = Field(
        "auto", description="Where calibration and training run: auto, cpu or cuda:N."
    )
    out: Path = Field(Path("bundle"), description="The bundle to write.")

    def section(self, kind: type[Section]) -> Section:
        """Returns a copy of only the fields that `kind` has."""
        values = {name: getattr(self, name) for name in kind.model_fields}
        return cast(Section, kind.model_construct(self.model_fields_set & values.keys(), **values))

    @property
    def has_few_bits(self) -> bool:
        """Whether weights or activations have fewer than 8 bits, or some layers have a width of their own."""
        return self.fewest_bits < 8 or bool(self.layer_bits)

    @property
    def fewest_bits(self) -> int:
        """The lesser of the usual widths of weights and activations."""
        return min(self.weight_bits or self.bits, self.activation_bits or self.bits)

    @property
    def is_int8(self) -> bool:
        return self.quant in ("ptq", "pact")
