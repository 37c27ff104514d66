"""`ssd:BACKBONE` and `fcn:BACKBONE`: a detector or a segmenter on the features of a timm model."""

from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD, SSDHead

from deploykit.compiler.sources import timm_models
from deploykit.compiler.sources.source import ModelRequest, SourceModel
from deploykit.errors import UsageError
from deploykit.spelling import flag

_SSD_SIZE = (300, 300)
_SSD_STRIDES = (8, 16, 32)
_SSD_EXTRA_LEVELS = 3
_SSD_EXTRA_CHANNELS = 256
# The anchors of SSD300 on COCO (Liu et al. 2016): each level's aspect ratios, and its size as a fraction of the input.
_SSD_RATIOS = [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
_SSD_SCALES = [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05]

_FCN_SIZE = (512, 512)
_FCN_STRIDES = (4, 8, 16, 32)
_FCN_CHANNELS = 64


class _Levels(nn.Module):
    """A backbone's feature maps at the given strides."""

    def __init__(self, body: nn.Module, name: str, strides: tuple[int, ...]) -> None:
        super().__init__()
        self.body = body
        info = body.feature_info
        own_strides, own_channels = info.reduction(), info.channels()  # type: ignore[operator, union-attr]
        if not set(strides) <= set(own_strides):
            raise UsageError(f"{name} has no feature maps at strides of {strides}; use a convolutional backbone.")
        self._indices = [own_strides.index(stride) for stride in strides]
        self.channels: list[int] = [own_channels[index] for index in self._indices]
        self._channels_last = getattr(body, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.body(images)
        levels = [features[index] for index in self._indices]
        return [level.permute(0, 3, 1, 2) for level in levels] if self._channels_last else levels


class _SsdFeatures(nn.Module):
    """The backbone's levels, and further ones that each halve the one before."""

    def __init__(self, levels: _Levels) -> None:
        super().__init__()
        self.levels = levels
        self.out_channels = [*levels.channels, *[_SSD_EXTRA_CHANNELS] * _SSD_EXTRA_LEVELS]
        narrow = _SSD_EXTRA_CHANNELS // 2
        self.extras = nn.ModuleList(
            nn.Sequential(_block(before, narrow, 1), _block(narrow, _SSD_EXTRA_CHANNELS, 3, stride=2))
            for before in self.out_channels[len(levels.channels) - 1 : -1]
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        levels = self.levels(images)
        for extra in self.extras:
            levels.append(extra(levels[-1]))
        return {str(number): level for number, level in enumerate(levels)}


class _Fcn(nn.Module):
    """Adds each level to the enlarged one below it (Long et al. 2015). Its logits are a quarter of the input's size."""

    def __init__(self, levels: _Levels, classes: int) -> None:
        super().__init__()
        self.levels = levels
        self.skips = nn.ModuleList(_block(channels, _FCN_CHANNELS, 1) for channels in levels.channels)
        self.mixes = nn.ModuleList(_block(_FCN_CHANNELS, _FCN_CHANNELS, 3) for _ in levels.channels[1:])
        self.classifier = nn.Conv2d(_FCN_CHANNELS, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        *finer, merged = (skip(level) for skip, level in zip(self.skips, self.levels(images), strict=True))
        for mix, level in zip(self.mixes, reversed(finer), strict=True):
            merged = mix(level + functional.interpolate(merged, level.shape[2:], mode="nearest"))
        logits: Tensor = self.classifier(merged)
        return logits


def _block(before: int, after: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(before, after, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after), nn.ReLU())


def build_ssd(request: ModelRequest) -> SourceModel:
    """Builds an SSD. As in torchvision, class 0 is the background, so it scores one class more than `num_classes`."""
    classes = _class_count(request, "ssd") + 1
    backbone = _backbone(request)
    features = _SsdFeatures(_Levels(backbone.module, request.name, _SSD_STRIDES))
    anchors = DefaultBoxGenerator(_SSD_RATIOS, scales=_SSD_SCALES)
    head = SSDHead(features.out_channels, anchors.num_anchors_per_location(), classes)
    return _around(backbone, SSD(features, anchors, _SSD_SIZE, classes, head=head), _SSD_SIZE)


def build_fcn(request: ModelRequest) -> SourceModel:
    classes = _class_count(request, "fcn")
    backbone = _backbone(request)
    return _around(backbone, _Fcn(_Levels(backbone.module, request.name, _FCN_STRIDES), classes), _FCN_SIZE)


def _class_count(request: ModelRequest, kind: str) -> int:
    if not request.num_classes:
        raise UsageError(f"{kind}:{request.name} needs the number of classes; give {flag('num_classes')}.")
    return request.num_classes


def _backbone(request: ModelRequest) -> SourceModel:
    arguments = request.arguments | {"features_only": True}
    return timm_models.build(ModelRequest(request.name, request.pretrained, arguments=arguments))


def _around(backbone: SourceModel, model: nn.Module, size: tuple[int, int]) -> SourceModel:
    """Describes a model around this backbone. Images are stretched to its input, and normalised as the backbone's."""
    known = {key: backbone.settings[key] for key in ("mean", "std") if key in backbone.settings}
    settings = known | {"input_size": size, "resize": size, "keep_ratio": False, "interpolation": "bilinear"}
    prefix = next(f"{name}." for name, part in model.named_modules() if part is backbone.module)
    loaded = {f"{prefix}{key}" for key in backbone.module.state_dict() if key not in backbone.random}
    random = frozenset(model.state_dict().keys() - loaded)
    return SourceModel(model, backbone.weights, settings, random=random)
