"""Gives a prepared detector or segmenter the conventions of its float model, so that the user's loss works on it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from deploykit.common.core.outputs import BOXES, LOGITS
from deploykit.compiler.graphs.network import at_inner_size
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.objectives.base import Tensors
from deploykit.compiler.objectives.detection import DetectionObjective
from deploykit.compiler.objectives.heads import HeadPath, heads_of, tensor_at
from deploykit.compiler.sources.detectors import AnchorDetector
from deploykit.compiler.sources.originals import sharing_weights
from deploykit.errors import UsageError
from deploykit.spelling import flag

Run: TypeAlias = Callable[[Tensor], Tensors]


class FloatConventions:
    """What the float model takes and returns, as seen on one normalised batch."""

    def __init__(self, model: PreparedModel, example: Tensor) -> None:
        self._objective = model.objective
        if isinstance(model.objective, DetectionObjective) and model.objective.yolo:
            remedy = f"export it with {flag('quant', 'pact')}, which needs no loss of yours"
            raise UsageError(f"A prepared module cannot return a YOLO head's own tensor; {remedy}.")
        self._size = (model.spec.height, model.spec.width)
        self._adapter = model.network.model
        self._original = model.as_given
        example = at_inner_size(example, model.preprocessing.inner_size)
        self._inner_size = tuple(example.shape[-2:])
        self.takes_lists = isinstance(self._adapter, AnchorDetector)
        """Whether it is one of torchvision's detectors, which take a list of images and their targets."""
        with torch.no_grad():
            self._returned = (self._adapter if self.takes_lists else self._original.eval())(example)

    def __deepcopy__(self, _: object) -> "FloatConventions":
        return self  # it never changes

    def returned(self, outputs: Tensors) -> Any:
        """Puts the exported outputs in the places and the shapes that the float model gives them."""
        objective = self._objective
        if isinstance(objective, DetectionObjective):
            parts = objective.as_returned(outputs)
        elif objective.meaning.locates:  # an adapter may have taken the logits out of their container
            parts = {objective.head or next(heads_of(self._returned))[0]: outputs[objective.output_names[0]]}
        else:
            (output,) = outputs.values()
            is_bare = isinstance(self._returned, Tensor) and not objective.head
            return _shaped_like(self._returned, output) if is_bare else output
        shaped = {path: _shaped_like(tensor_at(self._returned, path), part) for path, part in parts.items()}
        return _in_places(self._returned, shaped, ())

    def detect(self, run: Run, images: Sequence[Tensor], targets: object, training: bool) -> Any:
        """Calls torchvision's own `forward`, with the quantized network in place of its backbone and its head."""
        detector: Any = sharing_weights(self._original)
        detector.transform.fixed_size = self._inner_size[::-1]
        detector.training = detector.transform.training = training
        adapter, found = self._adapter, {}
        assert isinstance(adapter, AnchorDetector)

        def backbone(padded: Tensor) -> dict[str, Tensor]:
            batch = padded[..., : self._inner_size[0], : self._inner_size[1]]
            outputs = run(functional.interpolate(batch, self._size, mode="bilinear"))
            found.update(adapter.as_head_outputs(outputs[LOGITS], outputs[BOXES]))
            # The anchors need only the size of each level.
            return {str(at): padded.new_zeros(len(padded), 1, *size) for at, size in enumerate(adapter.level_sizes)}

        detector.backbone.forward = backbone
        detector.head.forward = lambda _: found
        return detector(images, targets)


def _shaped_like(example: Tensor, output: Tensor) -> Tensor:
    if output.ndim == 4 and output.shape[2:] != example.shape[-2:]:  # a graph leaves a segmenter's logits small
        output = functional.interpolate(output, example.shape[-2:], mode="bilinear")
    return output.reshape(len(output), *example.shape[1:])


def _in_places(example: object, parts: Mapping[HeadPath, Tensor], path: HeadPath) -> Any:
    """Rebuilds what the float model returned. An output that is not exported is left out, or None in a tuple."""
    if path in parts:
        return parts[path]
    if not any(own[: len(path)] == path for own in parts):
        return None
    if isinstance(example, tuple | list):
        names = getattr(example, "_fields", None)
        keyed = zip(names or range(len(example)), example, strict=True)
        values = [_in_places(part, parts, (*path, key)) for key, part in keyed]
        return type(example)(*values) if names else type(example)(values)
    fields = example if isinstance(example, Mapping) else vars(example)
    rebuilt = {key: _in_places(part, parts, (*path, key)) for key, part in fields.items()}
    if isinstance(example, Mapping):
        rebuilt = {key: part for key, part in rebuilt.items() if part is not None}
    return type(example)(**rebuilt)
