"""`deploykit verify` by itself: what can be checked without torch or the model's code, and what the export stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from deploykit.bundle.measurements import Accuracy, Check, GateOutcome
from deploykit.bundle.probes import Probes
from deploykit.bundle.reader import Bundle
from deploykit.checks import engine_stages, pixel_stages
from deploykit.checks.gate import measure
from deploykit.checks.pairings import Pairing, all_pairings, target_gpu_pairing
from deploykit.core.limits import Limits
from deploykit.core.outputs import Logits
from deploykit.datasets.dataset import Dataset
from deploykit.errors import DeploykitError, UnavailableError
from deploykit.host.machine import CPU, Device
from deploykit.media.registry import open_frontend
from deploykit.runtimes.parity import Stage, in_order
from deploykit.runtimes.registry import RUNTIMES, load

_FILES = 16


@dataclass(frozen=True)
class Verification:
    checks: list[Check]
    stored: list[Check]
    """The export's rows for the stages that were not run here."""
    accuracy: Accuracy | None
    """On the given data."""
    stored_accuracy: Accuracy | None
    outcome: GateOutcome
    """Of the accuracy on the given data, or else of the stored one."""

    @property
    def passed(self) -> bool:
        verdicts = [check.verdict for check in self.checks] + ([self.accuracy.verdict] if self.accuracy else [])
        return "fail" not in verdicts

    def to_dict(self) -> dict[str, object]:
        rows = [check.model_dump() | {"stored": check in self.stored} for check in self.rows]
        accuracy = self.accuracy or self.stored_accuracy
        extra = (
            {"verdict": accuracy.verdict, "outcome": self.outcome, "stored": self.accuracy is None} if accuracy else {}
        )
        return {"passed": self.passed, "stages": rows, "accuracy": accuracy and accuracy.model_dump() | extra}

    @property
    def rows(self) -> list[Check]:
        return in_order(self.checks + self.stored)


def verify(bundle: Bundle, data: Dataset | None, device: str) -> Verification:
    manifest, place = bundle.manifest, Device.parse(device)
    bundle.check_hashes()
    probes, pairings = [Probes.of(bundle)], all_pairings(manifest, place, with_torch=False)
    checks = [
        *pixel_stages.check_front_ends(bundle, probes, place),
        *engine_stages.check_engines(bundle, pairings, probes, target=target_gpu_pairing(manifest, place)),
    ]
    if all(check.verdict == "skipped" for check in checks if check.kind != "front end"):
        raise UnavailableError("No runtime is installed, so nothing can be verified; see `deploykit doctor`.")
    accuracy = None
    if data and all(check.verdict != "fail" for check in checks):
        checks += _on_files(bundle, data, pairings, place)
        accuracy = measure(bundle, data, place).accuracy
    ran = {check.stage for check in checks if check.verdict != "skipped"}
    stored = [check for check in manifest.checks if check.stage not in ran and check.verdict != "skipped"]
    checks = [check for check in checks if check.stage not in {other.stage for other in stored}]
    return Verification(checks, stored, accuracy, manifest.accuracy, manifest.outcome_of(accuracy or manifest.accuracy))


def _on_files(bundle: Bundle, data: Dataset, pairings: list[Pairing], device: Device) -> Iterator[Check]:
    """The CPU front end and ONNX Runtime, which follows the simulation to the bit, stand in for what needs torch."""
    manifest = bundle.manifest
    ours, count = open_frontend(manifest, "cpu", CPU, Limits()), max(2, _FILES // (manifest.input.frames or 1))
    loads = ((source, ours.load([source])) for source in data)
    if not (readable := list(islice(((source, own) for source, own in loads if not own.errors), count))):
        raise DeploykitError(f"None of the {len(data)} inputs of {data.path} can be read.")
    sources = [source for source, _ in readable]
    pixels = np.concatenate([pixel_stages.host_rows(own) for _, own in readable])
    for name, place in pixel_stages.front_ends(device)[1:]:
        stage = Stage("front end", f"cpu front end -> {name} front end, on your files")
        try:
            theirs = pixel_stages.host_rows(open_frontend(manifest, name, place, Limits()).load(sources))
        except UnavailableError:
            continue  # the probes' row says why
        limit = pixel_stages.PIXEL_LIMIT[place.kind]
        yield pixel_stages.compare_pixels(
            stage, [theirs], [pixels.astype(np.float32)], limit, pixel_stages.float_engine(bundle)
        )

    pixels = pixels[:count]
    references = [Pairing(graph, RUNTIMES["onnxruntime"], CPU) for graph in ("float", "cpu", "gpu")]
    references = [
        each for each in references if each in pairings and manifest.graphs[each.graph].precision != "float16"
    ]
    logits: dict[str, Logits] = {
        each.graph: load(each.runtime, bundle, each.graph, CPU).run(pixels) for each in references
    }
    tested = [each for each in pairings if each not in references]
    yield from engine_stages.check_engines(bundle, tested, [Probes(pixels, logits)], on_files=True)
