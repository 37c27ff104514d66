"""`deploykit inspect`."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from deploykit.cli import options
from deploykit.cli.options import bundle_path
from deploykit.cli.output import print_table, print_text
from deploykit.errors import join_first

if TYPE_CHECKING:
    from deploykit.common.bundle.manifest import Manifest
    from deploykit.common.core.preprocessing import Preprocessing


def inspect(
    path: Annotated[str | None, Argument(help="A bundle, or a checkpoint's file or URL.")] = None,
    bundle: options.Bundle = None,
    allow_pickle: options.AllowPickle = False,
    as_json: options.Json = False,
) -> None:
    """Show what a bundle or a checkpoint holds. Checks every hash of a bundle.

    Example: deploykit inspect last.ckpt
    """
    if path and _is_checkpoint(path):
        _inspect_checkpoint(path, allow_pickle, as_json)
    else:
        _inspect_bundle(Path(path or bundle_path(bundle)), as_json)


def _is_checkpoint(address: str) -> bool:
    """Tells whether it names a file or a URL. A missing path without a suffix is taken for a bundle."""
    path = Path(address)
    if path.is_dir():
        return False
    return bool(path.suffix) or path.exists() or "://" in address


def _inspect_checkpoint(address: str, allow_pickle: bool, as_json: bool) -> None:
    from deploykit.compiler.checkpoints.reading import read_checkpoint

    checkpoint = read_checkpoint(address, allow_pickle)
    groups: dict[str, dict[str, dict[str, Any]]] = {}
    for name, tensor in checkpoint.tensors.items():
        container = checkpoint.containers[name]
        entry = {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
        groups.setdefault(container.rstrip("."), {})[name.removeprefix(container)] = entry
    if as_json:
        print(json.dumps({"sha256": checkpoint.sha256, "tensors": groups, "extras": checkpoint.extras}))
        return
    extras = (f"{key} = {value}" for key, value in checkpoint.extras.items())
    print_text(f"{checkpoint.name}, sha256 {checkpoint.sha256}", *extras, *_tensor_lines(groups))


def _tensor_lines(groups: dict[str, dict[str, dict[str, Any]]]) -> Iterator[str]:
    # An optimizer's state is one small dict for each parameter, so these are counted and not listed.
    optimizer_states = Counter(match[1] for group in groups if (match := re.fullmatch(r"(.*state)\.\d+", group)))
    for state, count in optimizer_states.items():
        yield f"{state}: the state of {count} parameters"

    for group, tensors in groups.items():
        parent = group.rpartition(".")[0]
        if parent in optimizer_states:
            continue
        values = sum(prod(entry["shape"]) for entry in tensors.values())
        yield f"{group or 'top level'}: {len(tensors)} tensors, {values:,} values"
        for key, entry in tensors.items():
            yield f"  {key}  {entry['dtype']} {tuple(entry['shape'])}"


def _inspect_bundle(path: Path, as_json: bool) -> None:
    from deploykit.common.bundle.reader import Bundle

    opened = Bundle.open(path)
    opened.check_hashes()
    if as_json:
        print(json.dumps(opened.manifest.model_dump(mode="json") | {"version": opened.version}))
        return
    print_table(_bundle_rows(opened.manifest, opened.version))


def _bundle_rows(manifest: "Manifest", version: str) -> Iterator[tuple[str, str]]:
    spec = manifest.input
    meaning = manifest.meaning
    steps = manifest.preprocessing
    quantization = manifest.quantization
    yield "model", manifest.model.name
    yield "version", version
    if manifest.packed:
        yield "packed", f"for the {manifest.packed.target.upper()}, from version {manifest.packed.source_version}"
    yield "format", f"{manifest.format_version}, written by deploykit {manifest.deploykit_version}"
    if manifest.created:
        yield "created", f"{manifest.created:%Y-%m-%d %H:%M} UTC"
    yield "task", meaning.task
    if manifest.model.licence:
        yield "licence", manifest.model.licence
    for weights in manifest.model.weights:
        yield "weights", str(weights)
    if manifest.model.random_weights:
        yield "RANDOM", join_first(manifest.model.random_weights)
    yield "input", f"{spec.dtype} (batch, {', '.join(map(str, spec.shape))}), batches up to {spec.max_batch}"
    yield "resize", _describe_resize(steps)
    if steps.tiling:
        yield "tiles", f"of a larger image, which overlap by {steps.tiling.overlap:.0%}"
    yield "alpha", steps.alpha
    yield "normalise", f"{steps.channel_order}, mean {list(steps.mean)}, std {list(steps.std)}"
    yield "sampling", ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in manifest.sampling)
    if meaning.task == "regression":
        yield "values", join_first(manifest.classes.labels) or "a map"
    elif labels := manifest.classes.labels:
        score = f"the network's own {meaning.final_activation}" if meaning.final_activation else meaning.score
        yield "classes", f"{len(labels)}, scored by {score}: {join_first(labels)}"
    else:
        yield "vector", f"{manifest.outputs[0].shape[0]} values"
    if meaning.locations:
        yield "outputs", ", ".join(f"{output.name} {output.shape}" for output in manifest.outputs)
    if meaning.nms is not None:
        yield "nms", f"at an IoU of {meaning.nms:g}, {'across classes' if meaning.agnostic_nms else 'within a class'}"
    if meaning.threshold is not None:
        yield "threshold", f"{meaning.threshold:.6g}"
    method: str = quantization.method
    if quantization.data:
        method += f" for {quantization.target}, data: {quantization.data}, learned: {quantization.learned}"
    yield "quantization", method
    for (weights_bits, input_bits), count in Counter(quantization.bits.values()).items():
        yield "bits", f"{count} layers with {weights_bits}-bit weights and {input_bits}-bit inputs"
    for graph in manifest.graphs.values():
        yield "graph", f"{graph.file}, {graph.precision}, {manifest.files[graph.file].size / 1e6:.1f} MB"
    for target, labels in manifest.precisions.items():
        yield "precisions", f"on a {target.upper()}: {', '.join(labels)}"
    if quantization.float_layers:
        yield "in float", ", ".join(quantization.float_layers)
    for check in manifest.checks:
        verdict = f"{check.stage}: {check.verdict}"
        if check.error is not None:
            verdict += f", error {check.error:.2g}"
        yield "check", verdict
    outcome = manifest.outcome_of(manifest.accuracy)
    yield "accuracy", f"{manifest.accuracy}: {outcome}" if manifest.accuracy else outcome
    for variant in manifest.variants[:-1]:
        when = f"if its confidence is at least {variant.least_confidence:.4g}" if variant.least_confidence else "always"
        if variant.max_novelty:
            when += f", unless the input's novelty is above {variant.max_novelty:.4g}"
        yield "variant", f"{variant.name}: {variant.description}; answers {when}"
        if student := variant.origin:
            yield "student", f"{', '.join(map(str, student.weights))}; licence: {student.licence or 'not stated'}"
    if manifest.acceleration:
        yield "acceleration", str(manifest.acceleration)
    if manifest.speed:
        yield "speed", str(manifest.speed)


def _describe_resize(steps: "Preprocessing") -> str:
    if steps.border:
        how = f"in the {steps.pad_at}, with a border of {list(steps.border)}, to fit inside"
    elif steps.keep_ratio:
        how = "to cover"
    else:
        how = "to exactly"
    interpolation: str = steps.interpolation
    if not steps.antialias:
        interpolation += " without antialiasing"
    return f"{how} {steps.resize[0]}x{steps.resize[1]}, {interpolation}, then a centre crop of what is left over"
