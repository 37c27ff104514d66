"""Copies what one target runs of a bundle: a graph for each variant, and the probes that check it."""

import shutil
from pathlib import Path

from deploykit.bundle.graphs import ONNX_FASTEST_FIRST, Graph, damaged, sha256_of
from deploykit.bundle.manifest import FORMAT_VERSION, Packing
from deploykit.bundle.probes import probes_file
from deploykit.bundle.reader import Bundle
from deploykit.bundle.writer import staged, write_manifest
from deploykit.core.precision import Target
from deploykit.errors import UsageError


def write_packed(bundle: Bundle, out: Path, target: Target) -> None:
    """Raises UsageError if `out` is the bundle itself or lies in it, or if the bundle has no graph for the target."""
    manifest = bundle.manifest
    if out.resolve().is_relative_to(bundle.folder.resolve()):
        raise UsageError(f"Packing into {out} would change {bundle.folder} itself; choose another -o.")
    graphs = _graphs_for(bundle, target)
    names = [*(graph.file for graph in graphs.values()), *(probes_file(each.name) for each in manifest.variants)]
    with staged(out) as staging:
        for name in names:
            copy = shutil.copyfile(bundle.folder / name, staging.folder / name)
            if (
                sha256_of(copy) != bundle.stored(name).sha256
            ):  # the copy's, since the original may be replaced meanwhile
                raise damaged(bundle.folder, f"{name} does not match its hash")
        source = manifest.packed.source_version if manifest.packed else bundle.version
        changes = {
            "format_version": FORMAT_VERSION,
            "reference": manifest.reference if manifest.reference in graphs else None,
            "graphs": graphs,
            "files": {name: manifest.files[name] for name in names},
            "packed": Packing(target=target, source_version=source),
        }
        write_manifest(staging.folder, manifest.model_copy(update=changes))


def _graphs_for(bundle: Bundle, target: Target) -> dict[str, Graph]:
    fastest = bundle.first_graph(ONNX_FASTEST_FIRST[target])
    if fastest is None:
        raise UsageError(
            f"{bundle.folder} was packed for another target than the {target.upper()}; pack the whole bundle."
        )
    return {name: graph for name, graph in bundle.manifest.graphs.items() if graph.kind == fastest.kind}
