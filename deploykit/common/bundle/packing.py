"""Copies what one target runs of a bundle: its graphs, and the probes that check it."""

import shutil
from collections.abc import Callable
from pathlib import Path

from deploykit.common.bundle.graphs import (
    CPU_KINDS,
    ONNX_BFLOAT16,
    ONNX_FASTEST_FIRST,
    ONNX_FLOAT32,
    GraphKind,
    damaged,
    sha256_of,
)
from deploykit.common.bundle.manifest import FORMAT_VERSION, Packing
from deploykit.common.bundle.probes import probes_file
from deploykit.common.bundle.reader import Bundle, record_of
from deploykit.common.bundle.writer import staged, write_manifest
from deploykit.common.core.precision import Target
from deploykit.errors import UsageError, quoted

_HOPELESS = 3  # float32 that took this many times as long at the export will not win elsewhere, and is large


def write_packed(
    bundle: Bundle, out: Path, target: Target, precision: str, opset: int | None, check: Callable[[Bundle], None]
) -> None:
    """Writes the copy. With an `opset`, it converts the graphs, and `check` may refuse the result by raising.

    Raises:
        UsageError: `out` lies in the bundle, or the bundle has no graph for the target or in that opset.
    """
    manifest = bundle.manifest
    if out.resolve().is_relative_to(bundle.folder.resolve()):
        raise UsageError(f"Packing into {out} would change {bundle.folder} itself; choose another -o.")
    kinds = _kinds_for(bundle, target, precision)
    files = {kind.of_file for kind in kinds}
    graphs = {name: graph for name, graph in manifest.graphs.items() if graph.kind in files}
    # A cheap variant exists only in the fastest precision, and in any other the full one answers alone.
    variants = tuple(each for each in manifest.variants if any(graph.variant == each.name for graph in graphs.values()))
    names = [*(graph.file for graph in graphs.values()), *(probes_file(each.name) for each in variants)]
    with staged(out) as staging:
        for name in names:
            copy = shutil.copyfile(bundle.folder / name, staging.folder / name)
            if sha256_of(copy) != bundle.stored(name).sha256:  # the original may be replaced meanwhile
                raise damaged(bundle.folder, f"{name} does not match its hash")
        records = {name: manifest.files[name] for name in names}
        packing = manifest.packed or Packing(target=target, source_version=bundle.version)
        if opset:
            from deploykit.common.bundle.opsets import convert_file  # only this needs ONNX

            for graph in graphs.values():
                convert_file(staging.folder / graph.file, opset)
                records[graph.file] = record_of(staging.folder / graph.file)
        changes = {
            "format_version": FORMAT_VERSION,
            "reference": manifest.reference if manifest.reference in graphs else None,
            "graphs": graphs,
            "variants": variants,
            "acceleration": manifest.acceleration if variants == manifest.variants else None,
            "precisions": {target: tuple(kind.label for kind in kinds)},
            "files": records,
            "has_report": False,
            "packed": packing.model_copy(update={"target": target, "opset": opset or packing.opset}),
        }
        write_manifest(staging.folder, manifest.model_copy(update=changes))
        if opset:
            check(Bundle.open(staging.folder))


def _kinds_for(bundle: Bundle, target: Target, precision: str) -> list[GraphKind]:
    """Lists what `auto` may choose on the target, or only what has this precision."""
    manifest = bundle.manifest
    held = [kind for kind in (CPU_KINDS if target == "cpu" else ONNX_FASTEST_FIRST[target]) if bundle.find_graph(kind)]
    if not held:
        raise UsageError(
            f"{bundle.folder} was packed for another target than the {target.upper()}; pack the whole bundle."
        )
    offered = [kind for kind in held if manifest.offers(kind)]
    listed = [kind for label in manifest.precisions_for(target) for kind in held if kind.label == label]
    if precision != "auto":
        named = [kind for kind in dict.fromkeys([*listed, *offered]) if precision in (kind.precision, kind.label)]
        if not named:
            choices = " or ".join(dict.fromkeys(kind.precision for kind in offered))
            raise UsageError(
                f"The bundle offers the {target.upper()} {choices}, and not {quoted(precision)}; "
                "an export offers only what it has found to be accurate and fast."
            )
        return named
    if target == "gpu" or not listed:
        return offered[:1]
    speed = manifest.speed
    if speed and speed.rate > _HOPELESS * speed.float_rate and ONNX_BFLOAT16 not in listed:
        return [kind for kind in listed if kind != ONNX_FLOAT32] or listed
    return listed
