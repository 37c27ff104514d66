"""`deploykit.pack`."""

import logging
import os
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast, get_args

from deploykit.common.bundle.packing import write_packed
from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.precision import Precision, Target
from deploykit.common.host.machine import CPU
from deploykit.errors import GateError, UsageError, quoted
from deploykit.runtime.engines.onnxruntime import OnnxRuntime
from deploykit.runtime.engines.parity import Stage, replay
from deploykit.runtime.engines.registry import load
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_OLDEST_OPSET = 11


@dataclass(frozen=True)
class PackedBundle:
    """What `pack` wrote."""

    path: Path
    """Its folder."""
    target: Target
    """`cpu` or `gpu`."""
    precision: Precision
    """If it holds several, the one that was fastest at the export."""
    version: str
    """What the server calls it in answers, metrics and the log."""
    size_bytes: int
    """The size of the files that its manifest lists."""

    def to_dict(self) -> dict[str, object]:
        """Returns what `pack --json` prints."""
        return asdict(self) | {"path": str(self.path)}


def pack(
    bundle: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    target: Target | None = None,
    precision: str = "auto",
    opset: int | None = None,
) -> PackedBundle:
    """Writes a copy of a bundle that holds only what one target runs. It gives the same answers there.

    Args:
        out: The bundle to write. One that is there already is replaced in one step.
        target: `cpu` or `gpu`. Default: the target of the export.
        precision: Keep only this one. Default: all that `auto` may choose on the target.
        opset: Convert the graphs to this ONNX opset, from 11 up, for an older ONNX Runtime. It needs `onnx`.

    Raises:
        GateError: The bundle's stored verdict is failed, or a converted graph differs from its original.

    Example:
        >>> pack("bundle", "packed").size_bytes
    """
    if target not in (None, *get_args(Target)):
        raise UsageError(f"{flag('target')} must be cpu or gpu, not {quoted(target)}.")
    if opset is not None and (not isinstance(opset, int) or opset < _OLDEST_OPSET):
        raise UsageError(f"{flag('opset')} must be a whole number from {_OLDEST_OPSET} up, not {quoted(opset)}.")
    whole = Bundle.open(bundle)
    whole.refuse_if_failed()
    target = target or (whole.manifest.packed or whole.manifest.quantization).target
    write_packed(whole, Path(out), target, precision, opset, partial(_check_conversion, whole))

    packed = Bundle.open(out)
    labels = packed.manifest.precisions_for(target)
    size = _size_of(packed)
    log.info(
        "Wrote %s, version %s: %s for the %s, in %.1f MB. The whole bundle has %.1f MB.",
        *(out, packed.version, " or ".join(labels), target.upper(), size / 1e6, _size_of(whole) / 1e6),
    )
    if packed.manifest.reference is None:
        log.info("It has no float graph, so `verify` checks its engines but cannot compare their accuracy with float.")
    accuracy = packed.manifest.accuracy
    if accuracy and accuracy.graph and accuracy.graph not in packed.manifest.graphs and labels != ("float32",):
        remedy = f"measure this one with `deploykit eval` on a {target.upper()}"
        log.warning("The export measured the accuracy of another graph; %s.", remedy)
    return PackedBundle(Path(out), target, cast(Precision, labels[0].partition("+")[0]), packed.version, size)


def _check_conversion(whole: Bundle, packed: Bundle) -> None:
    """Raises GateError unless each converted graph gives the outputs of its original, for the probes."""
    for name in packed.manifest.graphs:
        graph = packed.graph(name)
        probes, grid = Probes.of(whole, graph.variant), graph.kind.grid
        original = load(OnnxRuntime, whole.graph(name), CPU).run(probes.pixels)
        probes = (
            replace(probes, simulated=probes.simulated | {grid: original}) if grid else replace(probes, eager=original)
        )
        engine = load(OnnxRuntime, graph, CPU)
        check = replay(whole.manifest.make_task(), [probes], engine, Stage.of_engine(graph, engine.name))
        if check.verdict == "fail":
            cause = f"the error is {check.error:.3g} and the limit {check.limit:.3g}" if check.error else check.note
            raise GateError(f"The conversion changes the {name} graph: {cause}; give a higher {flag('opset')}.")


def _size_of(bundle: Bundle) -> int:
    return sum(record.size for record in bundle.manifest.files.values())
