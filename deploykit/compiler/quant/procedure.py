"""The steps of calibration in their order, and the table that records what they found."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from deploykit.common.core.outputs import relative_error, rows_of
from deploykit.common.core.precision import Target
from deploykit.common.host.progress import meter
from deploykit.compiler.quant.bias_correction import correct_biases
from deploykit.compiler.quant.calibration import calibrate, fit_weight_thresholds
from deploykit.compiler.quant.costs import cheap_and_sensitive, layer_costs, single_pixel_convolutions
from deploykit.compiler.quant.equalization import equalize, measure_factors, rounded
from deploykit.compiler.quant.headroom import add_headroom
from deploykit.compiler.quant.sensitivity import profile
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.smoothing import Gain
from deploykit.compiler.quant.table import CalibrationTable, Subject, thresholds_of

_EQUALIZATION_INPUTS = 48
_HARMLESS_NOISE = 0.2  # a ResNet has about half of this, and a MobileNet twice
# Bias correction takes as many inputs as fit in this many multiply-adds, within these bounds.
_COST_OF_CORRECTION = 1e11
_FEWEST_CORRECTION_INPUTS, _MOST_CORRECTION_INPUTS = 8, 96


@dataclass(frozen=True)
class CalibrationInputs:
    origin: Literal["generated", "files"]
    count: int
    first: Callable[[int], Iterator[Tensor]]
    """Gives batches, as the graph takes them, of that many inputs from the start."""

    def with_progress(self, description: str, most: int) -> Iterator[Tensor]:
        """Yields the batches of the first `most` inputs, while a progress bar counts them."""
        count = min(self.count, most)
        with meter(description, count) as advance:
            for batch in self.first(count):
                yield batch
                advance(len(batch))


def run_calibration(
    simulation: Simulation, inputs: CalibrationInputs, target: Target, model: str, subject: Subject
) -> CalibrationTable:
    """Calibrates a fresh simulation, and returns the table with which `apply_table` takes another to the same state.

    `model` and `subject` are only recorded in the table.
    """
    factors = measure_factors(simulation, inputs.with_progress("Equalizing", _EQUALIZATION_INPUTS))
    equalize(simulation, factors)
    calibrate(simulation, inputs.with_progress("Calibrating", inputs.count), target)
    batch = next(inputs.first(inputs.count))
    fit_weight_thresholds(simulation, target)
    for layer in simulation.layers:  # as the table has it, so that reusing the table gives the same graph
        layer.input_mean.copy_(torch.tensor(rounded(layer.input_mean)))

    costs = layer_costs(simulation, batch[:2])
    if not simulation.has_few_bits:  # whoever asks for few bits wants every layer in integers
        _choose_float_layers(simulation, batch, costs, target)
    corrections = {}
    if inputs.origin == "files":
        add_headroom(simulation, batch, target, most=1.5)
        if any(isinstance(module, Gain) and module.is_conv for module in simulation.modules()):
            corrections = _correct_biases(simulation, inputs, sum(costs.values()), target)
    else:  # photos excite the deep features up to ten times as much, and have other mean errors
        add_headroom(simulation, batch, target, most=6, deep_noise=4)
    return CalibrationTable(
        model=model,
        subject=subject,
        target=target,
        data=inputs.origin,
        thresholds=thresholds_of(simulation),
        equalization=factors,
        input_means={layer.name: rounded(layer.input_mean) for layer in simulation.layers},
        float_layers=simulation.sensitive_layers,
        bias_corrections=corrections,
    )


def _choose_float_layers(simulation: Simulation, batch: Tensor, costs: dict[str, float], target: Target) -> None:
    simulation.leave_in_float(single_pixel_convolutions(simulation, batch[:2], costs))
    if _noise(simulation, [batch], target) > _HARMLESS_NOISE:
        sensitivity = profile(simulation, [batch], target).sensitivity
        for name in simulation.float_layers("cpu"):
            del sensitivity[name]
        simulation.leave_in_float([*simulation.sensitive_layers, *cheap_and_sensitive(sensitivity, costs)])


def _noise(simulation: Simulation, batches: Sequence[Tensor], target: Target) -> float:
    """Measures how far quantization moves the outputs of a typical input, as a fraction of their spread."""
    pair = simulation.quantized_outputs(batches, target), simulation.objective.run(simulation, batches)
    rows = range(sum(map(len, batches)))
    return statistics.median(relative_error(*(rows_of(outputs, row, row + 1) for outputs in pair)) for row in rows)


def _correct_biases(
    simulation: Simulation, inputs: CalibrationInputs, cost: float, target: Target
) -> dict[str, tuple[list[float], list[float]]]:
    """Corrects the biases if that helps on other inputs, and returns the corrections as the table has them."""
    count = min(max(_FEWEST_CORRECTION_INPUTS, int(_COST_OF_CORRECTION / cost)), _MOST_CORRECTION_INPUTS)
    batches = list(inputs.first(min(count, inputs.count)))
    if len(batches) < 4:  # a quarter of them judges
        batches = list(torch.cat(batches).chunk(4))
    for_fitting, for_judging = [batch for at, batch in enumerate(batches) if at % 4], batches[::4]
    before = _noise(simulation, for_judging, target)
    correct_biases(simulation, for_fitting)
    helps = _noise(simulation, for_judging, target) < before
    corrections = {}
    for layer in simulation.layers:
        for_cpu, for_gpu = map(rounded, layer.bias_correction * helps)
        corrections[layer.name] = (for_cpu, for_gpu)
        layer.bias_correction.copy_(torch.tensor([for_cpu, for_gpu]))
    return corrections if helps else {}
