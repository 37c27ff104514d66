"""The recipe. Every flag of `export` is a field here, under the same name."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, NonNegativeInt, PositiveInt

from deploykit.common.config.sections import CODE_PATH, InputSettings, ModelSettings
from deploykit.common.config.training import TrainingSettings
from deploykit.common.config.traits import SECRET, HoldsPath, Trait, path_or_shipped, setting
from deploykit.common.config.types import DATA_PATH, AboveZero, Bits, Pattern, Patterns, Share
from deploykit.common.core.precision import Quant, Target
from deploykit.common.core.schema import Spec


class CalibrationSettings(Spec):
    images: PositiveInt = setting(128, "The most inputs of `data` that calibration looks at.")
    generated_images: PositiveInt = setting(64, "How many images to generate when there is no `data`.")
    held_out: PositiveInt = setting(
        48, "The most inputs on which training chooses its best state. At most a fifth of `data`."
    )


class GateSettings(Spec):
    kept: Share = setting(0.99, "The fraction of each gated metric that the engine must keep.")
    agreement: Share | None = setting(
        None, "Without labels: judge only on what fraction of inputs it gives float's answer."
    )
    cosine: Share = setting(0.98, "For embeddings: the least mean cosine with the float model's vectors.")
    repair: bool = setting(True, "Whether a shortfall returns layers to float before the gate decides.")
    simulate: bool | None = setting(None, "Whether to measure the simulation's top-1 too. Default: below 8 bits.")
    repair_inputs: PositiveInt = setting(64, "The most inputs of `data` on which repair chooses layers.")
    minutes: AboveZero = setting(1, "How long the float model may run on `data`. `val` is measured whole.")


class LayerBits(Spec):
    weights: Bits | None = None
    activations: Bits | None = None


class Recipe(InputSettings, ModelSettings):
    """Everything that a user can ask of an export or a training run, as they wrote it."""

    version: Literal[1] = setting(1, "The recipe format.")
    description: str = setting("", "One line, shown by `deploykit recipes`.", Trait.FREE_ON_RESUME, SECRET)

    quant: Quant = setting("none", "How to quantize.", Trait.QUANTIZER)
    target: Target = setting("cpu", "Whose number grid calibration and PACT fit.", Trait.QUANTIZER)
    bits: Bits = setting(8, "Width of weights and activations, from 2 to 8. Below 8, it implies PACT.", Trait.QUANTIZER)
    weight_bits: Bits | None = setting(None, "Width of the weights, in place of `bits`.", Trait.QUANTIZER)
    activation_bits: Bits | None = setting(None, "Width of the layers' inputs, in place of `bits`.", Trait.QUANTIZER)
    keep_ends: bool = setting(True, "Whether the first and last layers stay at 8 bits.", Trait.QUANTIZER)
    layer_bits: dict[Pattern, Bits | LayerBits] = setting(
        {},
        "For layers whose name matches a regular expression: a width, or `weights` and `activations`.",
        Trait.QUANTIZER,
    )
    keep_float: Patterns = setting((), "Regular expressions of layers that are not quantized.", Trait.QUANTIZER)
    data: Path | None = setting(None, "Inputs for calibration and training. PACT needs no labels.", DATA_PATH)
    val: Path | None = setting(None, "Inputs on which the compiled engine is measured against float.", DATA_PATH)
    strict: bool = setting(
        False, "Fail unless the verdict is `passed`, also if it is undecided or not measured.", Trait.FREE_ON_RESUME
    )
    baseline: Path | None = setting(
        None, "The bundle in production, whose metrics the new one must also keep.", HoldsPath(), Trait.FREE_ON_RESUME
    )
    accelerate: bool = setting(False, "Search for a cheaper variant that answers first. It implies `quant: ptq`.")
    student: str | None = setting(
        None, "A smaller model, named as `model` is, from which `accelerate` makes the variant.", CODE_PATH, SECRET
    )
    keep: Share | None = setting(None, "The fraction of each gated metric to keep, in place of `gate.kept`.")
    search_minutes: AboveZero = setting(10, "How long `accelerate` may search.")
    calib: Path | None = setting(
        None,
        "A calibration table: a file, a bundle, or the name of a shipped one.",
        path_or_shipped("calib", "*.json"),
        Trait.FIXED_BY_QAT,
    )
    calibration: CalibrationSettings = CalibrationSettings()
    gate: Annotated[GateSettings, Trait.FREE_ON_RESUME] = GateSettings()
    train: TrainingSettings = TrainingSettings()

    seed: NonNegativeInt = setting(0, "Seeds every random choice.")
    device: Annotated[str, AfterValidator(str.lower)] = setting(
        "auto", "Where calibration and training run: auto, cpu or cuda:N.", Trait.FREE_ON_RESUME
    )
    out: Path = setting(Path("bundle"), "The bundle to write.", Trait.FREE_ON_RESUME)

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
