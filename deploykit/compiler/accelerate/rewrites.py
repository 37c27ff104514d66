"""A candidate is a model that may answer in place of the user's. Each rewrite takes a candidate and returns another."""

import copy
import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.outputs import NOVELTY
from deploykit.common.tasks.registry import make_task
from deploykit.compiler.accelerate.blocks import WHOLE, pooled, watching
from deploykit.compiler.accelerate.input_size import adapt_to_size, patch_side
from deploykit.compiler.graphs.capture import example_input
from deploykit.compiler.graphs.network import Network
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.meaning.reader import Reader
from deploykit.compiler.objectives.base import GraphOutputs
from deploykit.compiler.objectives.detection import DetectionObjective
from deploykit.compiler.sources.originals import sharing_weights
from deploykit.errors import ModelError, first_line
from deploykit.runtime.media.cpu import CpuFrontEnd

HEAD_LAYER = "refitted_head"
"""The name that the quantizer knows a new head by."""

_TIGHT_CROP = 0.85  # of the resized side; a smaller input wants its objects larger
_LARGEST_STRIDE = 32  # the levels of a detector or a segmenter line up only at multiples of it


class _CutShort(Exception):
    """Leaves a model's `forward` once the last block that is needed has run."""


class CheapNetwork(Network):
    """With a new head it ends at `block`. With a measure of novelty, that is its last output."""

    block = WHOLE
    added: nn.ModuleDict
    channels_last = False
    """Whether PyTorch may run it in that memory format, which is much faster."""

    def _outputs_for(self, batch: Tensor) -> GraphOutputs:
        features: list[Tensor] = []
        is_captured = torch.compiler.is_exporting()
        if self.channels_last and not is_captured:
            batch = batch.contiguous(memory_format=torch.channels_last)

        def note(_: str, output: Tensor) -> None:
            features.append(pooled(output))
            # A capture cannot be left so. There the later blocks still run, and are dropped as dead code.
            if HEAD_LAYER in self.added and not is_captured:
                raise _CutShort

        with watching(self.model, [self.block] if self.added else [], note), suppress(_CutShort):
            returned = self.model(batch)
        with torch.autocast(batch.device.type, enabled=False):
            if HEAD_LAYER in self.added:
                outputs = self.objective.from_linear(self.added[HEAD_LAYER](features[0]))
            else:
                outputs = self.objective.outputs_of(returned)
            if not isinstance(outputs, Tensor):
                return outputs
            if NOVELTY in self.added:
                return outputs, self.added[NOVELTY](features[0])
        meaning = self.objective.meaning
        return _on_grid(outputs, (meaning.width, *meaning.locations)) if meaning.locates else outputs


def _on_grid(maps: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resizes a segmenter's or a regressor's maps to the shape of the full model's."""
    with_channels = maps if maps.ndim > 3 else maps[:, None]
    return functional.interpolate(with_channels, shape[-2:], mode="bilinear").reshape(-1, *shape)


@dataclass(frozen=True)
class Candidate:
    model: PreparedModel
    """Its `network` is a `CheapNetwork`."""
    is_student: bool = False
    is_trained: bool = False

    @classmethod
    def of(cls, model: PreparedModel) -> "Candidate":
        return cls(_with_network(model, model.network.model))

    def in_fastest_format(self) -> "Candidate":
        self.network.channels_last = True
        self.network.channels_last = not _failure_of(self.model)  # a `view` may need the usual one
        return self

    @property
    def network(self) -> CheapNetwork:
        assert isinstance(self.model.network, CheapNetwork)
        return self.model.network

    @property
    def has_new_head(self) -> bool:
        return HEAD_LAYER in self.network.added

    def __str__(self) -> str:
        name = f"{self.model.origin.name} at " if self.is_student else ""
        parts = [f"{name}{self.model.spec.height}x{self.model.spec.width}"]
        if self.has_new_head and self.network.block:
            parts.append(f"a new head after {self.network.block}")
        if self.is_trained:
            parts.append("trained throughout")
        return ", ".join(parts)


def size_at(candidate: Candidate, share: float, of: InputSpec) -> tuple[int, int]:
    """Returns the nearest height and width to a share of those of `of` that suit the candidate."""
    patch = patch_side(candidate.network.model)
    if share == 1 and not (patch and candidate.is_student):
        return of.height, of.width
    step = patch or 2 ** max(0, int(math.log2(min(of.height, of.width) / 14)))
    if candidate.model.task.meaning.locates and min(of.height, of.width) > 4 * _LARGEST_STRIDE:
        step = max(step, _LARGEST_STRIDE)
    return step * max(1, round(share * of.height / step)), step * max(1, round(share * of.width / step))


def resized(candidate: Candidate, height: int, width: int, reduced_decoding: bool = False) -> Candidate:
    """Gives it another input size. Raises ModelError if it does not run at that size.

    `reduced_decoding` blurs a JPEG a little, which pays only for a candidate that then learns from such pixels.
    """
    model = candidate.model
    old, steps, locates = model.spec, model.preprocessing, model.task.meaning.locates

    def scaled(size: tuple[int, int]) -> tuple[int, int]:
        return round(size[0] * height / old.height), round(size[1] * width / old.width)

    changes: dict[str, object]
    changes = {"resize": scaled(steps.resize), "inner_size": steps.inner_size and scaled(steps.inner_size)}
    if not locates:
        interpolation = "bilinear" if steps.interpolation == "nearest" else steps.interpolation
        changes |= {"reduced_decoding": reduced_decoding, "antialias": True, "interpolation": interpolation}
    if model.task.scores_classes and steps.resize != (old.height, old.width):  # the model itself ignores the edges
        tight = round(height / _TIGHT_CROP), round(width / _TIGHT_CROP)
        changes["resize"] = tuple(map(max, scaled(steps.resize), tight))
    spec = old.model_copy(update={"height": height, "width": width})
    model = replace(model, spec=spec, preprocessing=steps.model_copy(update=changes))
    model = _with_network(model, sharing_weights(model.network.model))
    if isinstance(objective := model.objective, DetectionObjective):
        model.network.objective = objective.at_size(height, width)
    if _failure_of(model):
        adapt_to_size(model.network.model, (old.height, old.width), (height, width))
        if cause := _failure_of(model):
            raise ModelError(f"the model does not run so ({cause})")
    if isinstance(objective := model.objective, DetectionObjective):  # it has fewer anchors now
        objective.meaning = replace(objective.meaning, locations=(model.network(example_input(spec))[0].shape[1],))
        model = replace(model, task=make_task(model.classes, objective.meaning))
    return replace(candidate, model=model).in_fastest_format()


def cut(candidate: Candidate, block: str, head: nn.Linear) -> Candidate:
    """Ends it at a block, whose pooled features go to a new head."""
    return _with_added(candidate, block, {HEAD_LAYER: head})


def guarded(candidate: Candidate, block: str, novelty: nn.Module) -> Candidate:
    """Adds the output that tells how novel the features of a block are."""
    added = _with_added(candidate, block, {NOVELTY: novelty})
    added.network.objective = copy.copy(candidate.model.objective)
    added.network.objective.output_names += (NOVELTY,)
    return added


@torch.no_grad()
def _failure_of(model: PreparedModel) -> str | None:
    try:
        model.network(example_input(model.spec))
    except Exception as error:  # the user's module may raise anything
        return first_line(error)
    return None


def _with_added(candidate: Candidate, block: str, layers: dict[str, nn.Module]) -> Candidate:
    added = replace(candidate, model=_with_network(candidate.model, candidate.network.model))
    added.network.block = block
    added.network.added.update(layers)
    return added


def _with_network(model: PreparedModel, module: nn.Module) -> PreparedModel:
    """Builds the network and the reader anew, for the model's input and around this module."""
    old, spec, steps = model.network, model.spec, model.preprocessing
    network = CheapNetwork(module, old.objective, spec, steps, "tchw" if old.time_first else None)
    network.needs_pairs, network.added = old.needs_pairs, nn.ModuleDict()
    if isinstance(old, CheapNetwork):
        network.block, network.channels_last = old.block, old.channels_last
        network.added.update(dict(old.added.items()))
    reader = Reader(CpuFrontEnd(spec, steps, model.sampling))
    return replace(model, network=network.eval(), reader=reader, transform=None)
