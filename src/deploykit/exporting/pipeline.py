"""The steps of an export, in order. Whatever can be refused is refused before the slow ones."""

import logging
from pathlib import Path

from torch import nn

from deploykit.bundle.manifest import TABLE_FILE, Manifest, Quantization
from deploykit.bundle.reader import record_of
from deploykit.bundle.writer import staged, write_manifest
from deploykit.config.schema import Recipe
from deploykit.datasets.dataset import open_dataset
from deploykit.errors import UsageError
from deploykit.exporting.gates import check_parity, measure_accuracy, report_accuracy, write_probes
from deploykit.exporting.graphs import write_float_graphs, write_int8_graphs
from deploykit.exporting.quantizing import Quantizing, simulated_top1
from deploykit.quant.capture import capture
from deploykit.runtimes.registry import RUNTIMES
from deploykit.training.jobs import with_defaults
from deploykit.training.loaders import seeded
from deploykit.training.saving import Saved
from deploykit.training.start import Start, load_start
from deploykit.training.trained import following_checkpoint
from deploykit.training.world import torch_device
from deploykit.version import __version__

log = logging.getLogger(__name__)


def run_export(recipe: Recipe, module: nn.Module | None = None) -> Path:
    torch_device(recipe.device)
    recipe, trained = following_checkpoint(recipe, continue_pact=True, has_module=module is not None)
    if not recipe.is_int8:
        if recipe.calib or recipe.has_few_bits:
            flag = "--calib" if recipe.calib else "--bits"
            raise UsageError(f"{flag} has no use with --quant {recipe.quant}; add --quant ptq or pact.")
        if recipe.data and not trained:
            log.warning("--data is not used with --quant %s; use ptq or pact, or measure with --val.", recipe.quant)
    if recipe.quant != "pact":  # nothing trains, so nothing needs labels
        recipe = recipe.model_copy(update={"train": recipe.train.model_copy(update={"distill": 1})})
    with staged(recipe.out) as folder, seeded(recipe.seed):
        _build(
            folder,
            load_start(with_defaults(recipe, exporting=True), module, trained.header if trained else None),
            trained,
        )
    log.info("Wrote %s.", recipe.out)
    return recipe.out


def _build(folder: Path, start: Start, trained: Saved | None) -> None:
    recipe, network, spec = start.recipe, start.network, start.spec
    quantizing = Quantizing(start, trained) if recipe.is_int8 else None
    held_out = quantizing.data.held_out if quantizing and not quantizing.data.generated else None
    measured_on = open_dataset(recipe.val, start.classes) if recipe.val else held_out

    log.info("Capturing, and writing the float graphs.")
    program = capture(network, spec)
    graphs = write_float_graphs(folder, network, program, spec, recipe)
    simulation, quantization = None, Quantization(method=recipe.quant, target=recipe.target)
    if quantizing:
        quantized = quantizing.run(program)
        simulation, quantization = quantized.simulation, quantized.record
        quantized.table.write(folder / TABLE_FILE)
        log.info("Writing the int8 graphs.")
        graphs |= write_int8_graphs(folder, simulation, spec)

    log.info("Checking each graph on its engines.")
    write_probes(folder, network, simulation, spec, start.preprocessing)
    manifest = Manifest(
        deploykit_version=__version__,
        model=start.origin,
        input=spec,
        preprocessing=start.preprocessing,
        sampling=recipe.sampling,
        score=recipe.score or "softmax",
        quantization=quantization,
        graphs=graphs,
        files={file.name: record_of(file) for file in sorted(folder.iterdir())},
        classes=start.classes,
    )
    bundle = write_manifest(folder, manifest)
    checks, accuracy = check_parity(bundle), None
    if measured_on:
        accuracy = measure_accuracy(bundle, measured_on, recipe.device)
        if simulation and accuracy.top1 is not None:
            top1 = simulated_top1(simulation, start, measured_on, on_gpu="cpu" not in RUNTIMES[accuracy.runtime].graphs)
            accuracy = accuracy.model_copy(update={"simulated_top1": top1})
        report_accuracy(accuracy)
    elif quantizing:
        log.warning(
            "Accuracy was not measured, because there was no data. Pass --data FOLDER to fit on your own images "
            "(no labels needed), and --val with a labelled folder or list to measure top-1."
        )
    write_manifest(folder, manifest.model_copy(update={"checks": checks, "accuracy": accuracy}))
