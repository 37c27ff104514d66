"""`deploykit compile`."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from deploykit.cli import options
from deploykit.cli.options import bundle_path
from deploykit.cli.output import print_table
from deploykit.common.host.locations import cache_dir, store_record
from deploykit.common.host.machine import Device
from deploykit.common.host.scratch import write_atomically
from deploykit.errors import UsageError, explaining

if TYPE_CHECKING:
    from deploykit.runtime.engines.tensorrt import TensorRtRuntime


def compile(
    runtime: Annotated[str, Option(help="openvino, or one of the TensorRTs; tensorrt-rtx needs no GPU.")],
    bundle: options.Bundle = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    out: Annotated[Path | None, Option("--out", "-o", help="Also write the bare engine to this file.")] = None,
) -> None:
    """Build an engine into the cache, ahead of its first use.

    Example: deploykit compile --runtime tensorrt
    """
    from deploykit.runtime.engines.openvino import OpenVinoRuntime
    from deploykit.runtime.engines.registry import runtime_named
    from deploykit.runtime.engines.tensorrt import TensorRtRuntime

    kind = None if runtime == "auto" else runtime_named(runtime)
    if kind is OpenVinoRuntime:
        if out:
            raise UsageError("An OpenVINO engine fits this machine only, so it goes to the cache; leave out -o.")
        rows = _compile_openvino(bundle_path(bundle), device, precision)
    elif kind is not None and issubclass(kind, TensorRtRuntime):
        rows = _compile_tensorrt(kind, bundle_path(bundle), device, precision, out)
    else:
        builders = "openvino, tensorrt, tensorrt-rtx or torch-tensorrt"
        raise UsageError(f"{runtime} needs no build ahead of time; compile takes {builders}.")
    print_table(rows)


def _compile_openvino(path: Path, device: str, precision: str) -> list[tuple[str, str]]:
    from deploykit.common.bundle.reader import Bundle
    from deploykit.runtime.engines.openvino import OpenVinoRuntime
    from deploykit.runtime.inference.cascade import Cascade

    cascade = Cascade.open(Bundle.open(path), "openvino", "cpu", device, precision)
    keys = []
    for variant in reversed(cascade.variants):
        assert isinstance(variant.engine, OpenVinoRuntime)
        keys += variant.engine.compile_all()
    engines = [("engine", str(key.path)) for key in keys]
    return [*engines, ("for", f"openvino {cascade.engine.version}, {keys[0].hardware}")]


def _compile_tensorrt(
    kind: type["TensorRtRuntime"], path: Path, device: str, precision: str, out: Path | None
) -> list[tuple[str, str]]:
    """Builds an engine for each variant. `out` gets the last variant's, which is the one that can stand alone."""
    from deploykit.common.bundle.reader import Bundle
    from deploykit.runtime.engines.registry import device_for, graph_for

    if out:
        _check_replaceable(out)
    opened = Bundle.open(path)
    place = device_for(kind, Device.parse(device))
    graph = graph_for(kind, opened, place, precision)
    cheaper_rows = []
    with explaining(f"{kind.name} cannot compile {opened.folder}"):
        engine = kind.compile(graph, place)
        key = kind.engine_key(graph, place)
        for variant in opened.manifest.variants[:-1]:
            if cheaper := opened.find_graph(graph.kind, variant.name):
                kind.compile(cheaper, place)
                cheaper_rows.append((f"{variant.name} engine", str(kind.engine_key(cheaper, place).path)))
    if out:
        _check_replaceable(out)
        with suppress(OSError):  # without a cache, the next run asks for the file to be removed
            store_record(_receipt_for(hashlib.sha256(engine.plan).hexdigest()), "")
        write_atomically(out, engine.plan)
    return [
        ("engine", f"{out or key.path} ({len(engine.plan) / 1e6:.1f} MB)"),
        ("for", f"{key.runtime} {key.version}, {key.hardware}, batches of 1 to {key.max_batch}"),
        ("layers", ", ".join(f"{count} in {name}" for name, count in sorted(engine.layers.items()))),
        *cheaper_rows,
    ]


def _check_replaceable(out: Path) -> None:
    from deploykit.common.bundle.graphs import sha256_of

    if not out.parent.is_dir():
        raise UsageError(f"There is no folder {out.parent}; make it, or choose another -o.")
    if os.path.lexists(out) and not (out.is_file() and _receipt_for(sha256_of(out)).exists()):
        raise UsageError(
            f"{out} is no engine that `compile` wrote here, so it is left alone; remove it, or choose another -o."
        )


def _receipt_for(sha256: str) -> Path:
    """Names the empty file in the cache that marks a bare engine as ours, since that has no room for a signature."""
    return cache_dir() / "written" / sha256
