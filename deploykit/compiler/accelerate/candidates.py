"""A candidate is a set of rewrites. This describes one, and applies it to a model."""

import copy
from dataclasses import dataclass, replace

import torch

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.compiler.accelerate.blocks import Dropped
from deploykit.compiler.accelerate.heads import Cut, CutNetwork
from deploykit.compiler.accelerate.input_size import adapt_to_size, patch_side
from deploykit.compiler.graphs.capture import example_input
from deploykit.compiler.graphs.network import Network
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.meaning.reader import Reader
from deploykit.errors import ModelError, first_line
from deploykit.runtime.media.cpu import CpuFrontEnd

_TIGHT_CROP = 0.85  # of the resized side; a smaller input wants its objects larger


@dataclass(frozen=True)
class Candidate:
    spec: InputSpec
    preprocessing: Preprocessing
    dropped: tuple[str, ...] = ()
    cut: Cut | None = None

    @property
    def rewrites(self) -> int:
        """How many changes it makes beyond the input size."""
        return sum(map(bool, (self.preprocessing.reduced_decoding, self.dropped, self.cut)))

    def __str__(self) -> str:
        parts = [f"{self.spec.height}x{self.spec.width} from a resize to {min(self.preprocessing.resize)}"]
        if self.preprocessing.reduced_decoding:
            parts.append("reduced decoding")
        if self.dropped:
            parts.append(f"{len(self.dropped)} of its blocks dropped")
        if self.cut:
            parts.append(f"a new head after {self.cut.block}")
        return ", ".join(parts)


def smaller(model: PreparedModel, share: float, tight_crop: bool = True, reduced_decoding: bool = False) -> Candidate:
    """Makes the candidate whose input's sides are about this `share` of the model's own."""
    own, steps = model.spec, model.preprocessing
    step = patch_side(model.network.model) or max(1, min(own.height, own.width) // 14)
    height, width = (step * max(1, round(share * side / step)) for side in (own.height, own.width))
    resize = (round(steps.resize[0] * height / own.height), round(steps.resize[1] * width / own.width))
    if tight_crop and not steps.border:
        resize = (max(resize[0], round(height / _TIGHT_CROP)), max(resize[1], round(width / _TIGHT_CROP)))
    changes = {"resize": resize, "reduced_decoding": reduced_decoding, "antialias": True}
    if steps.interpolation == "nearest":
        changes["interpolation"] = "bilinear"
    return Candidate(own.model_copy(update={"height": height, "width": width}), steps.model_copy(update=changes))


def rewritten(model: PreparedModel, candidate: Candidate) -> PreparedModel:
    """Copies the model with the candidate's rewrites. Raises ModelError if the model does not allow them."""
    original, spec, steps = model.network, candidate.spec, candidate.preprocessing
    module = copy.deepcopy(original.model)
    kind = CutNetwork if candidate.cut else Network
    network = kind(module, model.objective, spec, steps, "tchw" if original.time_first else None)
    network.needs_pairs = original.needs_pairs
    if isinstance(network, CutNetwork) and candidate.cut:
        network.cut_at(candidate.cut)
    for name in candidate.dropped:
        module.set_submodule(name, Dropped())
    network.eval()

    if _failure_of(network, spec):
        adapt_to_size(module, (model.spec.height, model.spec.width), (spec.height, spec.width))
        if cause := _failure_of(network, spec):
            raise ModelError(f"the model does not run so ({cause})")
    reader = Reader(CpuFrontEnd(spec, steps, model.sampling))
    return replace(model, network=network, spec=spec, preprocessing=steps, reader=reader, transform=None)


@torch.no_grad()
def _failure_of(network: Network, spec: InputSpec) -> str | None:
    try:
        network(example_input(spec))
    except Exception as error:  # the user's module may raise anything
        return first_line(error)
    return None
