"""The steps of calibration in their order: equalize, choose thresholds, add headroom, and record it all in a table."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from deploykit.core.precision import Target
from deploykit.host.progress import meter
from deploykit.quant.calibration import calibrate
from deploykit.quant.equalization import equalize, measure_factors
from deploykit.quant.headroom import add_headroom
from deploykit.quant.simulation import Simulation
from deploykit.quant.table import CalibrationTable, Subject, input_means_of, thresholds_of

_EQUALIZATION_INPUTS = 48
# Generated images excite a network's deep features far less than photos do.
_MOST_HEADROOM = {"files": 1.5, "generated": 2.5}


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
    """Sets the activations' thresholds of a fresh simulation.

    Returns:
        The table with which `apply_table` takes another fresh simulation to the same state. `model` and `subject`
        are only recorded in it.
    """
    factors = measure_factors(simulation, inputs.with_progress("Equalizing", _EQUALIZATION_INPUTS))
    equalize(simulation, factors)
    calibrate(simulation, inputs.with_progress("Calibrating", inputs.count), target)
    add_headroom(simulation, next(inputs.first(inputs.count)), target, _MOST_HEADROOM[inputs.origin])
    input_means = input_means_of(simulation)
    for layer in simulation.layers:  # as rounded in the table, so that reusing it gives the same graph
        layer.input_mean.copy_(torch.tensor(input_means[layer.name]))
    return CalibrationTable(
        model=model,
        subject=subject,
        target=target,
        data=inputs.origin,
        thresholds=thresholds_of(simulation),
        equalization=factors,
        input_means=input_means,
    )
