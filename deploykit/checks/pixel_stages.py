"""The stage table's rows for the front ends, and the likely cause when pixels differ."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from deploykit.bundle.measurements import Check
from deploykit.bundle.probes import Probes
from deploykit.bundle.reader import Bundle
from deploykit.core.device_pixels import on_host
from deploykit.core.inputs import Pixels
from deploykit.core.limits import Limits
from deploykit.core.outputs import Logits
from deploykit.errors import UnavailableError
from deploykit.host.machine import CPU, Device
from deploykit.media.frontend import Loaded
from deploykit.media.registry import FRONT_ENDS, open_frontend
from deploykit.runtimes.parity import Stage, agreement
from deploykit.runtimes.registry import RUNTIMES, devices, load

Levels = NDArray[np.float32]
"""RGB from 0 to 255, not rounded."""

PIXEL_LIMIT = {"cpu": 2.0, "cuda": 4.0}  # on average; GPU decoders upsample colour in their own way


def check_front_ends(bundle: Bundle, sets: Sequence[Probes], device: Device) -> Iterator[Check]:
    """The training transform against each front end, on photos. A video's frames take the same resize."""
    manifest, sets = bundle.manifest, [probes for probes in sets if probes.files]
    stills = manifest.model_copy(update={"input": manifest.input.model_copy(update={"frames": None})})
    judge = float_engine(bundle)
    for name, place in front_ends(device):
        stage = Stage("front end", f"training transform -> {name} front end{'' if place == CPU else f' ({place})'}")
        try:
            if not sets:
                raise UnavailableError("there is no reference for this resize; name your own with --transform")
            frontend = open_frontend(stills, name, place, Limits())
        except UnavailableError as error:
            yield stage.judged("skipped", str(error).rstrip("."))
            continue
        actual = [host_rows(frontend.load(probes.files)) for probes in sets]
        yield compare_pixels(stage, actual, [probes.transformed for probes in sets], PIXEL_LIMIT[place.kind], judge)


def front_ends(device: Device) -> list[tuple[str, Device]]:
    return [(name, CPU if name == "cpu" else devices(device)[0]) for name in sorted(FRONT_ENDS)]


def float_engine(bundle: Bundle) -> Callable[[Pixels], Logits]:
    """Loads on first use. It also takes photos where the model takes clips."""
    frames, engine = bundle.manifest.input.frames, cache(lambda: load(RUNTIMES["onnxruntime"], bundle, "float", CPU))
    return lambda pixels: engine().run(pixels[:, None].repeat(frames, 1) if frames and pixels.ndim == 4 else pixels)


def host_rows(loaded: Loaded) -> Pixels:
    """In the order of the inputs."""
    if loaded.errors:
        raise next(iter(loaded.errors.values()))
    pixels = np.concatenate([on_host(block.pixels) for block in loaded.blocks])
    return pixels[np.argsort([owner for block in loaded.blocks for owner in block.owners], kind="stable")]


def compare_pixels(
    stage: Stage, actual: Sequence[Pixels], expected: Sequence[Levels], limit: float, judge: Callable[[Pixels], Logits]
) -> Check:
    if actual[0].shape != expected[0].shape:
        note = f"the front end gives pixels of shape {actual[0].shape[1:]} and the reference {expected[0].shape[1:]}"
        return stage.judged("fail", f"{note}; check --input-size")
    ours, theirs = max(zip(actual, expected, strict=True), key=lambda pair: _distance(*pair))
    error, note = _distance(ours, theirs), ""
    if error > limit:
        note = _likely_cause(ours.astype(np.float32), theirs, limit)
    try:  # on the last set, which is the real files if there are any
        share = agreement([judge(actual[-1])], [judge(np.rint(expected[-1]).clip(0, 255).astype(np.uint8))])
    except Exception:  # a graph that does not run has a row of its own
        share = None
    return stage.judged("fail" if note else "pass", note, error=error, limit=limit, top1_agreement=share)


def _distance(ours: Pixels | Levels, theirs: Levels) -> float:
    return float(np.abs(ours - theirs).mean())


def _likely_cause(ours: Levels, theirs: Levels, limit: float) -> str:
    def spread(levels: Levels) -> Levels:
        flat = levels.reshape(-1, levels.shape[-1])
        centred: Levels = flat - flat.mean(axis=0)
        return centred

    def likeness(first: Levels, second: Levels) -> float:
        a, b = spread(first), spread(second)
        return float(((a * b).mean(axis=0) / (a.std(axis=0) * b.std(axis=0) + 1e-9)).min())

    if likeness(ours[..., ::-1], theirs) > max(0.99, likeness(ours, theirs)):
        return "red and blue are swapped; check channel_order"
    a, b = spread(ours), spread(theirs)
    if _distance(a, b) <= limit:
        return "each channel is off by a constant; check --mean"
    if _distance(a * (b.std(axis=0) / (a.std(axis=0) + 1e-9)), b) <= limit:
        return "each channel is off by a factor; check --std and --mean"
    return "the resize or the crop differs; check --resize, --interpolation and antialias"
