"""TSN (Wang et al. 2016) and TSM (Lin et al. 2019): an image network on each frame, with its logits averaged.

TSM also moves some channels one frame back, and as many one frame on, before each residual branch.
"""

import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from deploykit.errors import UsageError
from deploykit.models.source import SourceModel
from deploykit.models.torchvision_models import kinetics_classes
from deploykit.objectives.classification import logits_of

KINDS = ("tsn", "tsm")
_DEEP_STAGE = 23  # from ResNet-101 on, the authors shift in every second block


@dataclass(frozen=True)
class Shift:
    """A hook, so that the convolution keeps its name. It exports as Reshape, Slice, Pad and Concat."""

    frames: int
    divisor: int

    def __call__(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        moved = x.shape[1] // self.divisor
        clips = x.reshape(-1, self.frames, *x.shape[1:])
        from_next = functional.pad(clips[:, 1:, :moved], (0, 0, 0, 0, 0, 0, 0, 1))
        from_last = functional.pad(clips[:, :-1, moved : 2 * moved], (0, 0, 0, 0, 0, 0, 1, 0))
        return torch.cat([from_next, from_last, clips[:, :, 2 * moved :]], dim=2).flatten(0, 1)


class Segments(nn.Module):
    def __init__(self, base_model: nn.Module) -> None:
        super().__init__()
        self.base_model = base_model

    def forward(self, clips: Tensor) -> Tensor:
        logits = logits_of(self.base_model(clips.flatten(0, 1)))
        return logits.reshape(-1, clips.shape[1], logits.shape[1]).mean(dim=1)


def over_time(image_model: SourceModel, kind: str, frames: int, shift_divisor: object = 8) -> SourceModel:
    """The result loads the image network's own checkpoints, and those of the TSM authors' code."""
    if image_model.clip_axes:
        raise UsageError(f"{kind}: goes before an image model, and this one already takes clips.")
    base = image_model.module
    shifted = _add_shifts(base, frames, shift_divisor) if kind == "tsm" else []
    heads = [(name, module) for name, module in base.named_modules() if isinstance(module, nn.Linear)][-1:]
    names = {alias: f"base_model.{key}" for alias, key in image_model.saved_names.items()}
    for key in base.state_dict():
        owner, _, leaf = key.rpartition(".")
        aliases = [
            key,
            *[f"base_model.{owner}.net.{leaf}"] * (owner in shifted),
            *[f"new_fc.{leaf}"] * (owner in dict(heads)),
        ]
        names |= dict.fromkeys(aliases, f"base_model.{key}")
    kinetics = kinetics_classes()
    return replace(
        image_model,
        module=Segments(base),
        classes=kinetics if heads and heads[0][1].out_features == len(kinetics.labels) else image_model.classes,
        random=frozenset(f"base_model.{key}" for key in image_model.random),
        saved_names=names,
        clip_axes="tchw",
    )


def _add_shifts(resnet: nn.Module, frames: int, divisor: object) -> list[str]:
    """Returns the names of the convolutions whose input is now shifted."""
    stages = [(name, stage) for name, stage in resnet.named_children() if re.fullmatch(r"layer\d", name)]
    every = 2 if any(len(list(stage.children())) >= _DEEP_STAGE for _, stage in stages[2:3]) else 1
    convs = {
        f"{name}.{number}.conv1": getattr(block, "conv1", None)
        for name, stage in stages
        for number, block in list(stage.named_children())[::every]
    }
    if not convs or not all(isinstance(conv, nn.Conv2d) for conv in convs.values()):
        raise UsageError("tsm: needs a ResNet, whose stages layer1, layer2 and so on hold blocks with a conv1.")
    narrowest = min(conv.in_channels for conv in convs.values() if conv)
    if not isinstance(divisor, int) or not 3 <= divisor <= narrowest:
        raise UsageError(f"model_args.shift_div must be a whole number from 3 to {narrowest}, not {divisor!r}.")
    if frames < 2:
        raise UsageError("tsm: needs clips of at least two frames; raise sampling.segments.")
    for conv in filter(None, convs.values()):
        conv.register_forward_pre_hook(Shift(frames, divisor))
    return list(convs)
