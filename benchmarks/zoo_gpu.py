"""Builds the int8 GPU graph of each model of the zoo with TensorRT for RTX, which needs no GPU, and counts warnings.

python benchmarks/zoo_gpu.py [MODEL ...]

Only a graph's structure matters here, so it is calibrated on a few images, and neither checked nor gated.
It exits 1 if a build fails or warns.
"""

import logging
import sys
import time
from logging.handlers import BufferingHandler
from pathlib import Path

import tensorrt_rtx
import torch
from common import WORK, data_folder
from zoo import ZOO, Model

from deploykit import DeploykitError
from deploykit.api.arguments import recipe_and_objects
from deploykit.common.bundle.graphs import FULL
from deploykit.common.core.inputs import InputSpec
from deploykit.compiler.export.inputs import open_inputs
from deploykit.compiler.export.probing import synthetic_probes
from deploykit.compiler.export.writing import write_lowered
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import plan_export
from deploykit.compiler.quant.template import export_template
from deploykit.compiler.training.calibrating import calibrated_simulation
from deploykit.runtime.engines.tensorrt_build import build_engine

FEW_IMAGES = {"calibration.images": 2, "calibration.held_out": 2}


def write_gpu_graph(entry: Model, folder: Path) -> InputSpec:
    name = data_folder() / entry.name if entry.name.endswith(".onnx") else entry.name
    keywords = {"model": name, "quant": "ptq", "target": "gpu", "data": data_folder() / entry.fit, "set": FEW_IMAGES}
    if entry.flags:
        option, *values = entry.flags
        keywords[option.removeprefix("--").replace("-", "_")] = values if len(values) > 1 else values[0]
    plan = plan_export(*recipe_and_objects(keywords))
    model = prepare_model(plan)
    fitting = open_inputs(plan, model).fitting
    simulation, _ = calibrated_simulation(plan.recipe, model, fitting, None, torch.device("cpu"))
    template = export_template(simulation, model.spec)
    write_lowered(folder, FULL, template, simulation, model, [synthetic_probes(model)], (), condenses=True)
    return model.spec


def builds_cleanly(title: str) -> bool:
    """Prints the model's row."""
    folder = WORK / "zoo-gpu" / title.replace("/", "-")
    folder.mkdir(parents=True, exist_ok=True)
    if not (stored := folder / "input.json").exists():
        stored.write_text(write_gpu_graph(ZOO[title], folder).model_dump_json())
    spec, warnings = InputSpec.model_validate_json(stored.read_text()), BufferingHandler(sys.maxsize)
    logger = logging.getLogger(build_engine.__module__)
    logger.handlers, start = [warnings], time.perf_counter()
    try:
        engine = build_engine(tensorrt_rtx, folder / "gpu.onnx", spec, None)
    except DeploykitError as error:
        print(f"| {title} | {error} |", flush=True)
        return False
    layers = ", ".join(f"{count} in {name}" for name, count in sorted(engine.layers.items()))
    said = "; ".join(dict.fromkeys(record.getMessage() for record in warnings.buffer)) or "none"
    print(
        f"| {title} | {layers} | {len(engine.plan) / 1e6:.0f} MB | {time.perf_counter() - start:.0f} s | {said} |",
        flush=True,
    )
    return not warnings.buffer


if __name__ == "__main__":
    print("| Model | Layers | Engine | Build | Warnings |\n|---|---|---|---|---|")
    results = [builds_cleanly(title) for title in sys.argv[1:] or ZOO]
    sys.exit(not all(results))
