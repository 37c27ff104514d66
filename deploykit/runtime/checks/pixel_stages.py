"""The stage table's rows for the front ends, and the likely cause when pixels differ."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from deploykit.common.bundle.measurements import Check
from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import Pixels, on_host
from deploykit.common.core.outputs import Outputs
from deploykit.common.core.preprocessing import PadAt
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.host.machine import CPU, Device
from deploykit.common.tasks.evaluation import agreement
from deploykit.errors import DeploykitError, UnavailableError
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.engines.onnxruntime import OnnxRuntime
from deploykit.runtime.engines.parity import Stage
from deploykit.runtime.engines.registry import devices, load
from deploykit.runtime.media.frontend import FrontEnd, Loaded
from deploykit.runtime.media.registry import FRONT_ENDS, open_frontend
from deploykit.runtime.media.source import Source
from deploykit.spelling import flag

Levels = NDArray[np.float32]
"""RGB from 0 to 255, not rounded."""

PIXEL_LIMIT = {"cpu": 2.0, "cuda": 4.0}  # on average; GPU decoders upsample colour in their own way
_SAME_LEVEL = 0.5


class PixelJudge:
    """Tells whether the reference model gives the same answers for two sets of pixels. It loads on first use."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def agreement(self, ours: Pixels, theirs: Levels) -> float | None:
        rounded = np.rint(theirs).clip(0, 255).astype(np.uint8)
        try:
            return agreement(self._bundle.manifest.make_task(), self._run(ours), self._run(rounded))
        except Exception:  # a graph that does not run has a row of its own, and a packed bundle may lack it
            return None

    @cached_property
    def _engine(self) -> Runtime:
        return load(OnnxRuntime, self._bundle.reference, CPU)

    def _run(self, pixels: Pixels) -> Outputs:
        frames = self._bundle.manifest.input.frames
        if frames and pixels.ndim == 4:  # a photo becomes a clip in which nothing moves
            pixels = pixels[:, None].repeat(frames, 1)
        return self._engine.run(pixels)


def check_front_ends(bundle: Bundle, sets: Sequence[Probes], device: Device) -> Iterator[Check]:
    """Compares each front end with the training transform, on photos. A video's frames take the same resize."""
    manifest, judge = bundle.manifest, PixelJudge(bundle)
    sets = [probes for probes in sets if probes.files]
    one_photo = manifest.input.model_copy(update={"frames": None})
    for name, place in front_ends(device):
        where = "" if place == CPU else f" ({place})"
        stage = Stage("front end", f"training transform -> {name} front end{where}")
        if not sets:
            note = f"there is no reference for this resize; name your own with {flag('transform')}"
            yield stage.judged("skipped", note)
            continue
        try:
            frontend = open_frontend(name, one_photo, manifest.preprocessing.without_tiles(), manifest.sampling, place)
        except UnavailableError as error:
            yield stage.judged("skipped", str(error).rstrip("."))
            continue
        actual = [host_rows(frontend.load(probes.files)) for probes in sets]
        yield compare_pixels(stage, actual, [probes.transformed for probes in sets], PIXEL_LIMIT[place.kind], judge)


def check_front_ends_on_files(bundle: Bundle, data: Dataset, count: int, device: Device) -> tuple[list[Check], Pixels]:
    """Compares the other front ends with the CPU's on the first readable inputs, whose pixels it also returns."""
    settings = (bundle.manifest.input, bundle.manifest.preprocessing, bundle.manifest.sampling)
    sources, of_cpu = _first_readable(open_frontend("cpu", *settings, CPU), data, count)
    if isinstance(sources[0], np.ndarray):  # the other front ends hand arrays to the CPU's
        return [], of_cpu
    checks, judge = [], PixelJudge(bundle)
    for name, place in front_ends(device)[1:]:
        try:
            theirs = host_rows(open_frontend(name, *settings, place).load(sources))
        except UnavailableError:
            continue  # the probes' row says why
        stage = Stage("front end", f"cpu front end -> {name} front end, on your files")
        checks.append(compare_pixels(stage, [theirs], [of_cpu.astype(np.float32)], PIXEL_LIMIT[place.kind], judge))
    return checks, of_cpu


def _first_readable(frontend: FrontEnd, data: Dataset, count: int) -> tuple[list[Source], Pixels]:
    sources: list[Source] = []
    rows = []
    for source in data:
        loaded = frontend.load([source])
        if not loaded.errors:
            sources.append(source)
            rows.append(host_rows(loaded))
        if len(sources) == count:
            break
    if not sources:
        raise DeploykitError(f"None of the {len(data)} inputs of {data.path} can be read.")
    return sources, np.concatenate(rows)


def front_ends(device: Device) -> list[tuple[str, Device]]:
    """Lists each front end with the device that it would use, the CPU's first."""
    return [(name, CPU if name == "cpu" else devices(device)[0]) for name in sorted(FRONT_ENDS)]


def host_rows(loaded: Loaded) -> Pixels:
    """Joins the loaded pixels into one array, in the order of the inputs. Raises the error of an input that failed."""
    if loaded.errors:
        raise next(iter(loaded.errors.values()))
    pixels = np.concatenate([on_host(block.pixels) for block in loaded.blocks])
    owners = [owner for block in loaded.blocks for owner in block.owners]
    return pixels[sorted(range(len(owners)), key=owners.__getitem__)]


def compare_pixels(
    stage: Stage, actual: Sequence[Pixels], expected: Sequence[Levels], limit: float, judge: PixelJudge
) -> Check:
    """Judges sets of pixels by the worst. Agreement is that of the last, which is the real files if there are any."""
    if actual[0].shape != expected[0].shape:
        note = f"the front end gives pixels of shape {actual[0].shape[1:]} and the reference {expected[0].shape[1:]}"
        return stage.judged("fail", f"{note}; check {flag('input_size')}")
    ours, theirs = max(zip(actual, expected, strict=True), key=lambda pair: _distance(*pair))
    error, agreed = _distance(ours, theirs), judge.agreement(actual[-1], expected[-1])
    if error <= limit:
        return stage.judged("pass", error=error, limit=limit, top1_agreement=agreed)
    cause = (
        _colour_cause(ours.astype(np.float32), theirs, limit)
        or padding_cause(actual[0].astype(np.float32), expected[0])  # real files may have flat edges of their own
        or f"the resize or the crop differs; check {flag('resize')}, {flag('interpolation')} and antialias, "
        f"or give {flag('resize_to', like='H W')} if the transform stretches"
    )
    return stage.judged("fail", cause, error=error, limit=limit, top1_agreement=agreed)


def _distance(ours: Pixels | Levels, theirs: Levels) -> float:
    return float(np.abs(ours - theirs).mean())


def _colour_cause(ours: Levels, theirs: Levels, limit: float) -> str | None:
    if _correlation(ours[..., ::-1], theirs) > max(0.99, _correlation(ours, theirs)):
        return "red and blue are swapped; check channel_order"
    ours, theirs = _centred(ours), _centred(theirs)
    if _distance(ours, theirs) <= limit:
        return f"each channel is off by a constant; check {flag('mean')}"
    gain = theirs.std(axis=0) / (ours.std(axis=0) + 1e-9)
    if _distance(ours * gain, theirs) <= limit:
        return f"each channel is off by a factor; check {flag('std')} and {flag('mean')}"
    return None


def _centred(levels: Levels) -> Levels:
    """Returns one row for each pixel, less the mean of each channel."""
    flat = levels.reshape(-1, levels.shape[-1])
    return np.asarray(flat - flat.mean(axis=0))


def _correlation(first: Levels, second: Levels) -> float:
    """Returns the lowest correlation between a channel of the first and the same channel of the second."""
    first, second = _centred(first), _centred(second)
    by_channel = (first * second).mean(axis=0) / (first.std(axis=0) * second.std(axis=0) + 1e-9)
    return float(by_channel.min())


def padding_cause(ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> str | None:
    """Returns advice if the front end pads otherwise than the transform. The photos must have no flat edges."""
    our_edges, their_edges = _flat_edges(ours), _flat_edges(theirs)
    if not their_edges:
        remedy = f"give {flag('resize')} or {flag('resize_to')}"
        return f"the front end pads and the transform does not; {remedy}" if our_edges else None
    pad_at = _pad_at(their_edges)
    if pad_at is None:
        return "the transform puts the image neither in the centre nor in the top left corner, as a front end does"
    colour = next(iter(their_edges.values()))
    pad_colour = flag("pad_colour", tuple(np.broadcast_to(colour, 3).tolist()))
    if not our_edges:
        remedy = flag("letterbox", True) + (f" {flag('pad_at', pad_at)}" if pad_at == "corner" else "")
        return f"the transform pads; give {remedy}" + (f" {pad_colour}" if any(colour) else "")
    if pad_at != _pad_at(our_edges):
        return f"the transform puts the image in the {pad_at}; give {flag('pad_at', pad_at)}"
    if colour not in our_edges.values():
        return f"the padding has another colour; give {pad_colour}"
    return f"the letterbox is resized otherwise; check {flag('interpolation')}, antialias and size_rounding"


def _pad_at(padded_edges: Collection[str]) -> PadAt | None:
    """Returns where the image lies between these edges, or None if no front end puts it there."""
    edges = set(padded_edges)
    if edges <= {"bottom", "right"}:
        return "corner"
    return "centre" if {"top", "bottom"} <= edges or {"left", "right"} <= edges else None


def _flat_edges(images: NDArray[np.float32]) -> dict[str, tuple[int, ...]]:
    """Returns the colour of each edge that has only one colour in some image."""
    images = images.reshape(-1, *images.shape[-3:])  # a clip's frames count as images
    edges = {"top": images[:, 0], "bottom": images[:, -1], "left": images[:, :, 0], "right": images[:, :, -1]}
    return {
        name: tuple(int(level) for level in np.rint(line[0]).clip(0, 255))
        for name, lines in edges.items()
        for line in lines
        if np.ptp(line, axis=0).max() < _SAME_LEVEL
    }
