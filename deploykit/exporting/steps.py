"""The steps of an export, in order. Whatever can be refused is refused before the slow ones."""

import logging
from itertools import chain, islice
from pathlib import Path

from torch import nn

from deploykit.bundle.manifest import MANIFEST_FILE, REPORT_FILE, TABLE_FILE, Manifest, Quantization
from deploykit.bundle.measurements import GateLimits
from deploykit.bundle.reader import Bundle, record_of
from deploykit.bundle.writer import staged, write_manifest
from deploykit.checks import engine_stages, pixel_stages, stage_table
from deploykit.checks.gate import measure
from deploykit.checks.pairings import target_gpu_pairing
from deploykit.config.schema import Recipe
from deploykit.errors import GateError, UsageError, some
from deploykit.exporting.odd_files import check_odd_files
from deploykit.exporting.probing import range_samples, real_probes, synthetic_probes, with_simulation
from deploykit.exporting.quantizing import Quantizing, simulated_top1
from deploykit.exporting.repair import repair
from deploykit.exporting.report import Findings, render
from deploykit.exporting.verdicts import judge_accuracy, judge_speed, split_for_verdict
from deploykit.exporting.writing import write_float_graphs, write_int8_graphs
from deploykit.graphs.capture import capture
from deploykit.host.atomic import write_atomically
from deploykit.host.machine import Device
from deploykit.models.source import Transform
from deploykit.preparing.model import PreparedModel, load_start
from deploykit.preparing.plan import following_checkpoint
from deploykit.preparing.seeding import seeded
from deploykit.preparing.torch_devices import torch_device
from deploykit.preparing.training_checkpoints import TrainingCheckpoint
from deploykit.profiling.timing import against_float
from deploykit.quant.sensitivity import profile
from deploykit.quant.template import export_template
from deploykit.runtimes.parity import failure, in_order
from deploykit.training.setup import with_defaults
from deploykit.version import __version__

log = logging.getLogger(__name__)


def run_export(recipe: Recipe, module: nn.Module | None = None, transform: Transform | None = None) -> Path:
    torch_device(recipe.device)
    recipe, trained = following_checkpoint(recipe, continue_pact=True, has_module=module is not None)
    if not recipe.is_int8:
        if recipe.calib or recipe.has_few_bits:
            flag = "--calib" if recipe.calib else "--bits"
            raise UsageError(f"{flag} has no use with --quant {recipe.quant}; add --quant ptq or pact.")
        if recipe.data and not trained:
            log.warning("--data is not used with --quant %s; use ptq or pact, or measure with --val.", recipe.quant)
    if trained and trained.header.is_untrained and not trained.header.table:
        log.warning(
            "%s holds the weights that its run started with, so a new head is still random.", recipe.checkpoint[-1]
        )
    if recipe.quant != "pact":  # nothing trains, so nothing needs labels
        recipe = recipe.model_copy(update={"train": recipe.train.model_copy(update={"distill": 1})})
    with staged(recipe.out) as staging, seeded(recipe.seed):
        folder, failed_report = staging.folder, staging.failed_report
        start = load_start(
            with_defaults(recipe, exporting=True), module, trained.header if trained else None, transform
        )
        export = _Export(folder, start, trained)
        try:
            export.prove()
        except GateError as error:
            write_atomically(failed_report, export.report(str(error)))
            raise GateError(f"{error} The report is {failed_report}.") from error
        (folder / REPORT_FILE).write_bytes(export.report())
        export.seal(REPORT_FILE)
    failed_report.unlink(missing_ok=True)
    log.info("Wrote %s. Its report is %s.", recipe.out, recipe.out / REPORT_FILE)
    return recipe.out


class _Export:
    """Making one writes the graphs."""

    def __init__(self, folder: Path, start: PreparedModel, trained: TrainingCheckpoint | None) -> None:
        self.folder, self.start, recipe = folder, start, start.recipe
        quantizing = Quantizing(start, trained) if recipe.is_int8 else None
        self.split = split_for_verdict(start, quantizing.data if quantizing else None)
        self.findings = Findings(
            start.network, self.split.verdict, curves={"Training": trained.header.curves} if trained else {}
        )

        log.info("Capturing, and writing the float graphs.")
        program = capture(start.network, start.spec)
        self.probes = [
            synthetic_probes(start),
            *([real_probes(start, self.split.verdict)] if self.split.verdict else []),
        ]
        self._samples = range_samples(start, self.probes)
        self.manifest = Manifest(
            deploykit_version=__version__,
            model=start.origin,
            input=start.spec,
            preprocessing=start.preprocessing,
            sampling=recipe.sampling,
            score=recipe.score or "softmax",
            quantization=Quantization(method=recipe.quant, target=recipe.target),
            graphs=write_float_graphs(folder, start, program, self._samples),
            files={},
            gate=GateLimits(kept=recipe.gate.kept, agreement=recipe.gate.agreement),
            classes=start.classes,
        )
        self.simulation = None
        if quantizing:
            quantized = quantizing.run(program)
            quantized.table.write(folder / TABLE_FILE)
            self.simulation = self.findings.simulation = quantized.simulation
            self.findings.curves["PACT"] = quantized.curves
            self._update(quantization=quantized.record)
            batches = islice(start.reader.in_order(quantizing.data.fit, start.batch_size), 1)
            self.findings.profile = profile(self.simulation, batches, recipe.target)
            log.info("Writing the int8 graphs.")
            self.template = export_template(self.simulation, start.spec)

    def prove(self) -> None:
        """Raises GateError."""
        recipe, data = self.start.recipe, self.split.verdict
        bundle, note = self._lower_and_check(), ""
        if data:
            self._measure(bundle)
            accuracy = self.manifest.accuracy
            assert accuracy is not None
            if accuracy.gate.value < accuracy.gate.wanted and accuracy.precision == "int8":
                note = self._repair() if recipe.gate.repair else ", and repair is off"
        elif self.simulation:
            log.warning(
                "Accuracy was not measured, because there was no data. Pass --data FOLDER to fit on your own images "
                "(no labels needed), and --val with a labelled folder or list to measure top-1."
            )
        if self.manifest.quantization.method != "none":
            self._update(speed=against_float(self.seal(), self._timed_device))
            judge_speed(self.manifest, self.simulation)
        if self.manifest.accuracy:
            judge_accuracy(self.manifest.accuracy, note)

    def report(self, failure: str = "") -> bytes:
        return render(self.manifest, self.findings, failure).encode(errors="backslashreplace")

    def seal(self, *written: str) -> Bundle:
        """Records the files that were just `written`, and saves the manifest."""
        self._update(files=self.manifest.files | {name: record_of(self.folder / name) for name in written})
        return write_manifest(self.folder, self.manifest)

    def _update(self, **fields: object) -> None:
        self.manifest = self.manifest.model_copy(update=fields)

    def _lower_and_check(self) -> Bundle:
        if simulation := self.simulation:
            in_float = tuple(layer.name for layer in simulation.layers if layer.name in simulation.in_float)
            self._update(
                graphs=self.manifest.graphs | write_int8_graphs(self.folder, self.template, simulation, self._samples),
                quantization=self.manifest.quantization.model_copy(update={"float_layers": in_float}),
            )
            self.probes = [with_simulation(probes, simulation, self.start) for probes in self.probes]
        self.probes[0].write(self.folder)
        written = sorted(file.name for file in self.folder.iterdir() if file.name != MANIFEST_FILE)
        bundle, device = self.seal(*written), Device.parse(self.start.recipe.device)

        log.info("Checking each stage.")
        checks = in_order(
            chain(
                pixel_stages.check_front_ends(bundle, self.probes, device),
                engine_stages.check_simulations(self.probes),
                engine_stages.check_engines_of_export(bundle, self.probes, device),
                check_odd_files(self.start, [self.split.verdict, self.split.others]),
            )
        )
        self._update(checks=tuple(checks))
        for line in stage_table.lines(checks):
            log.info("  %s", line)
        if broken := next((check for check in checks if check.verdict == "fail"), None):
            raise GateError(failure(broken))
        for check in checks:
            if check.verdict == "warn" and check.kind != "simulation":
                log.warning("At '%s': %s.", check.stage, check.note)
        return bundle

    def _measure(self, bundle: Bundle) -> None:
        data, before = self.split.verdict, self.findings.measured
        assert data is not None
        self.findings.measured = measure(
            bundle, data, Device.parse(self.start.recipe.device), before.float_rankings if before else None
        )
        self._update(accuracy=self.findings.measured.accuracy.model_copy(update={"overlap": self.split.overlap}))
        # With few bits the limit on the logits is wide, so the simulation is also compared on top-1.
        wanted = self.start.recipe.gate.simulate
        if self.simulation and data.labels and (bool(self.manifest.quantization.bits) if wanted is None else wanted):
            assert self.manifest.accuracy is not None
            top1 = simulated_top1(self.simulation, self.start, data, self.start.recipe.target)
            self._update(accuracy=self.manifest.accuracy.model_copy(update={"simulated_top1": top1}))

    @property
    def _timed_device(self) -> str:
        """Where the target's engine runs, so that timing builds no other."""
        on_gpu = target_gpu_pairing(self.manifest, Device.parse(self.start.recipe.device))
        return str(on_gpu.device) if on_gpu else "cpu"

    def _repair(self) -> str:
        """Returns a clause for the message of a gate that still fails."""
        start, others, accuracy = self.start, self.split.others, self.manifest.accuracy
        assert self.simulation is not None
        assert accuracy is not None
        if others is None:
            return ", and --data holds no other inputs to repair it on"
        log.info("The engine %s. Repairing, on other inputs.", accuracy.gate)
        count = max(1, start.recipe.gate.repair_inputs // start.batch_size // (start.spec.frames or 1))
        # From the end, where calibration has not looked if there are enough.
        batches = list(
            islice(start.reader.in_order(others.subset(reversed(range(len(others)))), start.batch_size), count)
        )
        layers = repair(self.simulation, start, batches, accuracy.gate, start.recipe.target, self.split.generated)
        if not layers:
            log.info(
                "No layer is returned to float: %s.",
                "only all of them would do" if layers is None else "the other inputs show no need",
            )
            return ", and the repair found no layers that close the gap"
        log.warning(
            "Repair returns %d of %d layers to float: %s.", len(layers), len(self.simulation.layers), some(layers, 8)
        )
        self.findings.before_repair = accuracy.gate
        self._measure(self._lower_and_check())
        return f", even with {len(layers)} layers in float"
