"""`deploykit compile`."""

from pathlib import Path
from typing import Annotated

import typer

from deploykit.cli.options import BundleOption, DeviceOption, PrecisionOption, bundle_path
from deploykit.errors import UsageError, explaining


def compile(
    runtime: Annotated[str, typer.Option(help="tensorrt, openvino, or tensorrt-rtx, which builds without a GPU.")],
    bundle: BundleOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Also write the bare engine to this file.")] = None,
) -> None:
    """Build an engine into the cache, ahead of its first use.

    Example: deploykit compile --runtime tensorrt
    """
    from deploykit.bundle.reader import Bundle
    from deploykit.host.atomic import write_atomically
    from deploykit.host.machine import Device
    from deploykit.runtimes.openvino import OpenVinoRuntime
    from deploykit.runtimes.registry import device_for, graph_for, open_runtime, runtime_named
    from deploykit.runtimes.tensorrt import TensorRtRuntime

    kind = None if runtime == "auto" else runtime_named(runtime)
    if kind is OpenVinoRuntime:
        if out:
            raise UsageError("An OpenVINO engine fits this machine only, so it goes to the cache; leave out -o.")
        built = open_runtime(Bundle.open(bundle_path(bundle)), runtime, device, precision)
        assert isinstance(built, OpenVinoRuntime)
        print(f"engine   {built.key.path}\nfor      {runtime} {built.version}, {built.key.hardware}")
        return
    if kind is None or not issubclass(kind, TensorRtRuntime):
        raise UsageError(f"{runtime} needs no build ahead of time; compile takes openvino, tensorrt or tensorrt-rtx.")
    opened = Bundle.open(bundle_path(bundle))
    place = device_for(kind, Device.parse(device))
    graph = graph_for(kind, opened, place, precision)
    with explaining(f"{runtime} cannot compile {opened.folder}"):
        engine, key = kind.compile(graph, place), kind.engine_key(graph, place)
    if out:
        write_atomically(out, engine.plan)
    print(f"engine   {out or key.path} ({len(engine.plan) / 1e6:.1f} MB)")
    print(f"for      {key.runtime} {key.version}, {key.hardware}, batches of 1 to {key.max_batch}")
    print(f"layers   {', '.join(f'{count} in {name}' for name, count in sorted(engine.layers.items()))}")
