"""`deploykit inspect`."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deploykit.cli.options import AllowPickleOption, BundleOption, JsonOption, bundle_path
from deploykit.cli.output import printable
from deploykit.errors import some

if TYPE_CHECKING:
    from deploykit.bundle.manifest import Manifest


def inspect(
    path: Annotated[str | None, typer.Argument(help="A bundle, or a checkpoint's file or URL.")] = None,
    bundle: BundleOption = None,
    allow_pickle: AllowPickleOption = False,
    as_json: JsonOption = False,
) -> None:
    """Show what a bundle or a checkpoint holds. Checks every hash of a bundle.

    Example: deploykit inspect last.ckpt
    """
    if path and not Path(path).is_dir() and (Path(path).suffix or Path(path).exists() or "://" in path):
        _inspect_checkpoint(path, allow_pickle, as_json)
    else:
        _inspect_bundle(bundle_path(Path(path) if path else bundle), as_json)


def _inspect_checkpoint(address: str, allow_pickle: bool, as_json: bool) -> None:
    from deploykit.checkpoints.reading import read_checkpoint

    checkpoint = read_checkpoint(address, allow_pickle)
    groups: dict[str, dict[str, dict[str, Any]]] = {}
    for name, tensor in checkpoint.tensors.items():
        container = checkpoint.containers[name]
        entry = {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
        groups.setdefault(container.rstrip("."), {})[name.removeprefix(container)] = entry
    if as_json:
        print(json.dumps({"sha256": checkpoint.sha256, "tensors": groups, "extras": checkpoint.extras}))
        return
    lines = [f"{checkpoint.name}, sha256 {checkpoint.sha256}", *(f"{k} = {v}" for k, v in checkpoint.extras.items())]
    # An optimizer's state is one small dict for each parameter.
    numbered = Counter(match[1] for group in groups if (match := re.fullmatch(r"(.*state)\.\d+", group)))
    lines += [f"{group}: the state of {count} parameters" for group, count in numbered.items()]
    for group, tensors in groups.items():
        if group.rpartition(".")[0] not in numbered:
            values = sum(prod(entry["shape"]) for entry in tensors.values())
            lines.append(f"{group or 'top level'}: {len(tensors)} tensors, {values:,} values")
            lines += [f"  {key}  {entry['dtype']} {tuple(entry['shape'])}" for key, entry in tensors.items()]
    print("\n".join(map(printable, lines)))


def _inspect_bundle(path: Path, as_json: bool) -> None:
    from deploykit.bundle.reader import Bundle

    opened = Bundle.open(path)
    opened.check_hashes()
    if as_json:
        print(opened.manifest.model_dump_json())
        return
    for heading, text in _bundle_rows(opened.manifest):
        print(printable(f"{heading:<14}{text}"))


def _bundle_rows(manifest: "Manifest") -> Iterator[tuple[str, str]]:
    spec, steps, quantization = manifest.input, manifest.preprocessing, manifest.quantization
    yield "model", manifest.model.name
    yield "format", f"{manifest.format_version}, written by deploykit {manifest.deploykit_version}"
    if manifest.created:
        yield "created", f"{manifest.created:%Y-%m-%d %H:%M} UTC"
    yield "task", manifest.task
    for weights in manifest.model.weights:
        yield "weights", str(weights)
    if manifest.model.random_weights:
        yield "RANDOM", some(manifest.model.random_weights)
    yield "input", f"{spec.dtype} (batch, {', '.join(map(str, spec.shape))}), batches up to {spec.max_batch}"
    how = "to cover" if steps.keep_ratio else "to exactly"
    if steps.border:
        how = f"with a border of {list(steps.border)} to fit inside"
    size = f"{how} {steps.resize[0]}x{steps.resize[1]}"
    yield "resize", f"{size}, {steps.interpolation}{'' if steps.antialias else ' without antialiasing'}, centre crop"
    yield "alpha", steps.alpha
    yield "normalise", f"{steps.channel_order}, mean {list(steps.mean)}, std {list(steps.std)}"
    yield "sampling", ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in manifest.sampling)
    yield "classes", f"{len(manifest.classes.labels)}, scored by {manifest.score}: {some(manifest.classes.labels)}"
    detail = f" for {quantization.target}, data: {quantization.data}, learned: {quantization.learned}"
    yield "quantization", quantization.method + (detail if quantization.data else "")
    for (weights_bits, input_bits), count in Counter(quantization.bits.values()).items():
        yield "bits", f"{count} layers with {weights_bits}-bit weights and {input_bits}-bit inputs"
    for graph in manifest.graphs.values():
        yield "graph", f"{graph.file}, {graph.precision}, {manifest.files[graph.file].size / 1e6:.1f} MB"
    if quantization.float_layers:
        yield "in float", ", ".join(quantization.float_layers)
    for check in manifest.checks:
        yield "check", f"{check.stage}: {check.verdict}" + ("" if check.error is None else f", error {check.error:.2g}")
    outcome = manifest.outcome_of(manifest.accuracy)
    yield "accuracy", f"{manifest.accuracy}: {outcome}" if manifest.accuracy else outcome
    if manifest.speed:
        yield "speed", str(manifest.speed)
