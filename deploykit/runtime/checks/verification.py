"""The stage checks of `deploykit verify`: those that need neither torch nor the model's code."""

import logging
from collections.abc import Iterator, Sequence

from deploykit.common.bundle.graphs import FULL
from deploykit.common.bundle.measurements import Check
from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.host.machine import CPU, Device
from deploykit.errors import UnavailableError
from deploykit.runtime.checks.engine_stages import check_engines
from deploykit.runtime.checks.pairings import Pairing, all_pairings, target_gpu_pairing
from deploykit.runtime.checks.pixel_stages import check_front_ends, check_front_ends_on_files
from deploykit.runtime.engines.onnxruntime import OnnxRuntime
from deploykit.runtime.engines.registry import load

log = logging.getLogger(__name__)

_FILES = 16


def check_stages(bundle: Bundle, data: Dataset | None, device: Device) -> tuple[tuple[Check, ...], tuple[Check, ...]]:
    """Returns the rows of this machine, and the export's rows for the stages that cannot run here."""
    pairings = all_pairings(bundle, device, with_torch=False)
    probes = {graph.variant: [Probes.of(bundle, graph.variant)] for graph in bundle.manifest.graphs.values()}
    of_engines = check_engines(bundle, pairings, probes, target=target_gpu_pairing(bundle, device))
    if all(check.verdict == "skipped" for check in of_engines):
        raise UnavailableError("No runtime is installed, so nothing can be verified; see `deploykit doctor`.")
    checks = [*check_front_ends(bundle, probes[FULL], device), *of_engines]
    if data and all(check.verdict != "fail" for check in checks):
        checks += _check_on_files(bundle, data, pairings, device)

    ran = {check.stage for check in checks if check.verdict != "skipped"}
    stored = tuple(check for check in bundle.manifest.checks if check.stage not in ran and check.verdict != "skipped")
    stored_stages = {check.stage for check in stored}
    return tuple(check for check in checks if check.stage not in stored_stages), stored


def _check_on_files(bundle: Bundle, data: Dataset, pairings: Sequence[Pairing], device: Device) -> Iterator[Check]:
    """Checks the stages on a user's files. The CPU front end and ONNX Runtime, which is exact, stand in for torch."""
    count = max(2, _FILES // (bundle.manifest.input.frames or 1))
    checks, pixels = check_front_ends_on_files(bundle, data, count, device)
    yield from checks

    pixels = pixels[:count]
    of_full = [pairing for pairing in pairings if pairing.graph.variant == FULL]
    on_the_cpu = [pairing for pairing in of_full if pairing.runtime is OnnxRuntime and pairing.device == CPU]
    stand_ins = [pairing for pairing in on_the_cpu if pairing.graph.precision != "float16"]
    if not all(pairing.is_installed for pairing in stand_ins):
        log.info("The engines are not compared with each other on your files, because that needs ONNX Runtime.")
        return
    outputs = {graph.kind.grid: load(runtime, graph, CPU).run(pixels) for graph, runtime, _ in stand_ins}
    expected = Probes(pixels, outputs[None], {grid: each for grid, each in outputs.items() if grid})
    tested = [pairing for pairing in of_full if pairing not in stand_ins]
    yield from check_engines(bundle, tested, {FULL: [expected]}, on_files=True)
