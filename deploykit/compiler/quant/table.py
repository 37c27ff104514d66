"""The calibration table: everything that calibration learned from data. Stored data, with a format version."""

import hashlib
import json
from pathlib import Path
from typing import Final, Literal

import torch
from pydantic import Field, FiniteFloat, ValidationError

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.precision import Target
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.core.schema import Positive, Spec
from deploykit.compiler.quant.calibration import fit_weight_thresholds
from deploykit.compiler.quant.equalization import equalize, readers_by_source
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.smoothing import Gain
from deploykit.errors import UsageError, join_first
from deploykit.spelling import flag

FORMAT: Final = "deploykit-calibration"
FORMAT_VERSION = 2
"""Format 2 adds `float_layers`, `bias_corrections`, and the factors of the gains before convolutions."""
_LARGEST_BYTES = 10**8


class Subject(Spec):
    """What a table is valid for."""

    weights_sha256: str
    preprocessing_sha256: str

    @classmethod
    def of(cls, weights_sha256: str, spec: InputSpec, preprocessing: Preprocessing) -> "Subject":
        # Defaults are left out, so that a field added later does not outdate every table.
        settings = [spec.pixel_shape, preprocessing.model_dump(exclude_defaults=True)]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        return cls(weights_sha256=weights_sha256, preprocessing_sha256=digest)


class CalibrationTable(Spec):
    format: Literal["deploykit-calibration"] = FORMAT
    format_version: int = FORMAT_VERSION
    model: str
    subject: Subject
    target: Target
    data: Literal["generated", "files"]
    thresholds: dict[str, tuple[FiniteFloat, Positive]]
    equalization: dict[str, list[Positive]]
    input_means: dict[str, list[FiniteFloat]]
    float_layers: tuple[str, ...] = ()
    bias_corrections: dict[str, tuple[list[FiniteFloat], list[FiniteFloat]]] = Field(default_factory=dict)
    """For the layers that have any: that of the CPU and that of the GPU."""

    def write(self, path: Path) -> None:
        """Writes JSON with one line for each tensor, so that two tables can be compared by eye."""
        entries = []
        for key, value in self.model_dump().items():
            if isinstance(value, dict):
                lines = (
                    f"  {json.dumps(name)}: {json.dumps(row, separators=(',', ':'))}" for name, row in value.items()
                )
                entries.append(f' "{key}": {{\n' + ",\n".join(lines) + "\n }")
            else:
                entries.append(f' "{key}": {json.dumps(value)}')
        path.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")


def thresholds_of(simulation: Simulation) -> dict[str, tuple[float, float]]:
    return {quantizer.name: quantizer.thresholds for quantizer in simulation.quantizers}


def read_table(path: Path, subject: Subject) -> CalibrationTable:
    """Reads a calibration table that was made for this subject.

    Raises:
        UsageError: The file cannot be read, is not a table, is damaged or too new, or has another subject.
    """
    try:
        raw = json.loads(path.read_bytes()) if path.stat().st_size <= _LARGEST_BYTES else None
    except OSError as error:
        raise UsageError(f"Cannot read the calibration table {path}: {error.strerror}.") from error
    except (ValueError, RecursionError):
        raw = None
    if not isinstance(raw, dict) or raw.get("format") != FORMAT:
        raise UsageError(f"{path} is not a calibration table; give the calibration.json of an int8 bundle.")
    version = raw.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}, and this deploykit reads up to {FORMAT_VERSION}; upgrade it.")
    try:
        table = CalibrationTable.model_validate(raw)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise UsageError(f"The calibration table {path} is damaged at {where}; calibrate again.") from error
    if table.subject != subject:
        other = "weights" if table.subject.weights_sha256 != subject.weights_sha256 else "preprocessing"
        raise UsageError(
            f"{path} was made for other {other} (of {table.model}); drop {flag('calib')} to calibrate again."
        )
    return table


@torch.no_grad()
def apply_table(simulation: Simulation, table: CalibrationTable, target: Target) -> None:
    """Takes a fresh simulation to where calibration took the one that the table came from."""
    unfit = _unfit_names(simulation, table)
    if unfit:
        raise UsageError(
            f"The calibration table does not fit this network at {join_first(sorted(unfit))}; calibrate again."
        )
    equalize(simulation, table.equalization)
    for quantizer in simulation.quantizers:
        quantizer.set_thresholds(*table.thresholds[quantizer.name])
    for layer in simulation.layers:
        layer.input_mean.copy_(torch.tensor(table.input_means[layer.name]))
        layer.bias_correction.copy_(torch.tensor(table.bias_corrections.get(layer.name, 0)))
    simulation.leave_in_float(table.float_layers)
    fit_weight_thresholds(simulation, target)


def _unfit_names(simulation: Simulation, table: CalibrationTable) -> set[str]:
    """Returns the names that only the table or only the network has, and those whose channels differ in number."""
    sources = readers_by_source(simulation)
    quantizers = {quantizer.name for quantizer in simulation.quantizers}
    source_channels = {source.name: len(readers[0].input_mean) for source, readers in sources.items()}
    input_channels = {layer.name: len(layer.input_mean) for layer in simulation.layers}
    output_channels = {layer.name: len(layer.bias) for layer in simulation.layers}
    unfit = (
        (quantizers ^ table.thresholds.keys())
        | _unfit_rows(table.equalization, source_channels)
        | _unfit_rows(table.input_means, input_channels)
        | {name for name, rows in table.bias_corrections.items() if {*map(len, rows)} != {output_channels.get(name)}}
    )
    if table.format_version == 1:  # it rounds the output of every convolution, and has no gain before any
        unfit -= table.thresholds.keys() - quantizers
        unfit -= {source.name for source in sources if isinstance(source, Gain) and source.is_conv}
    return unfit


def _unfit_rows(rows: dict[str, list[float]], sizes: dict[str, int]) -> set[str]:
    return {name for name in {*rows, *sizes} if len(rows.get(name, ())) != sizes.get(name)}
