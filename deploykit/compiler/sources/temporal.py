"""TSN (Wang et al. 2016) and TSM (Lin et al. 2019): an image network on each frame, with its logits averaged.

TSM also moves some channels one frame back, and as many one frame on, before each residual branch.
"""

import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.video import R3D_18_Weights

from deploykit.common.core.classes import Classes
from deploykit.compiler.objectives.heads import first_head
from deploykit.compiler.sources.source import SourceModel
from deploykit.errors import UsageError

KINDS = ("tsn", "tsm")
_DEEP_STAGE = 23  # from ResNet-101 on, the authors shift in every second block


def backbone_of(model: str) -> str:
    """Returns a model's name without any leading `tsn:` or `tsm:`."""
    return re.sub(f"^(({'|'.join(KINDS)}):)+", "", model)


@dataclass(frozen=True)
class Shift:
    """TSM's temporal shift, which exports as Reshape, Slice, Pad and Concat.

    It is a hook, so that the convolution after it keeps its name.
    """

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
    """Runs an image network on each frame of NTCHW clips, and averages its logits over time."""

    def __init__(self, base_model: nn.Module) -> None:
        super().__init__()
        self.base_model = base_model

    def forward(self, clips: Tensor) -> Tensor:
        logits = first_head(self.base_model(clips.flatten(0, 1)))
        return logits.reshape(-1, clips.shape[1], logits.shape[1]).mean(dim=1)


def over_time(image_model: SourceModel, kind: str, frames: int, shift_divisor: object) -> SourceModel:
    """Makes a TSN of an image model, or a TSM, which moves one in `shift_divisor` channels each way.

    The result loads the image network's own checkpoints, and those of the TSM authors' code.
    """
    if image_model.clip_axes:
        raise UsageError(f"{kind}: goes before an image model, and this one already takes clips.")
    base = image_model.module
    shifted = _add_shifts(base, frames, shift_divisor) if kind == "tsm" else []
    linear = [(name, layer) for name, layer in base.named_modules() if isinstance(layer, nn.Linear)]
    head_name, head = linear[-1] if linear else (None, None)
    kinetics = Classes(labels=tuple(R3D_18_Weights.KINETICS400_V1.meta["categories"]))
    fits_kinetics = head is not None and head.out_features == len(kinetics.labels)
    return replace(
        image_model,
        module=Segments(base),
        classes=kinetics if fits_kinetics else image_model.classes,
        random=frozenset(f"base_model.{key}" for key in image_model.random),
        saved_names=_saved_names(image_model, shifted, head_name),
        clip_axes="tchw",
    )


def _saved_names(image_model: SourceModel, shifted: list[str], head_name: str | None) -> dict[str, str]:
    """Maps the keys that checkpoints may have to those of `Segments`.

    The TSM authors' code wraps each shifted convolution as `net`, and calls the head `new_fc`.
    """
    names = {alias: f"base_model.{key}" for alias, key in image_model.saved_names.items()}
    for key in image_model.module.state_dict():
        owner, _, leaf = key.rpartition(".")
        own_key = f"base_model.{key}"
        names[key] = own_key
        if owner in shifted:
            names[f"base_model.{owner}.net.{leaf}"] = own_key
        if owner == head_name:
            names[f"new_fc.{leaf}"] = own_key
    return names


def _add_shifts(resnet: nn.Module, frames: int, divisor: object) -> list[str]:
    """Shifts the input of each block's first convolution, and returns the names of those convolutions."""
    stages = [(name, stage) for name, stage in resnet.named_children() if re.fullmatch(r"layer\d", name)]
    block_counts = [len(list(stage.children())) for _, stage in stages]
    every = 2 if len(stages) > 2 and block_counts[2] >= _DEEP_STAGE else 1
    convs = {}
    for name, stage in stages:
        for number, block in list(stage.named_children())[::every]:
            convs[f"{name}.{number}.conv1"] = getattr(block, "conv1", None)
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
