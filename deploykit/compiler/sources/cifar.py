"""The CIFAR ResNets of He et al. 2016, "Deep Residual Learning for Image Recognition", section 4.2.

A network of 6n + 2 layers has three stages of n blocks, with 16, 32 and 64 channels. Its shortcuts have no parameters.
"""

from torch import Tensor, nn
from torch.nn import functional

from deploykit.compiler.sources.source import ModelRequest, SourceModel

DEPTHS = {f"cifar_resnet{depth}": depth for depth in (20, 32, 44, 56, 110, 1202)}


def _conv(before: int, after: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(before, after, kernel_size=3, stride=stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return conv


class BasicBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.new_channels = after - before
        self.conv1 = _conv(before, after, stride=2 if self.new_channels else 1)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = _conv(after, after)
        self.bn2 = nn.BatchNorm2d(after)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(x)))))
        if self.new_channels:  # every second pixel, between equal numbers of zero channels
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.new_channels // 2, self.new_channels // 2))
        return functional.relu(residual + x)


def _stage(before: int, after: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(BasicBlock(before, after), *(BasicBlock(after, after) for _ in range(blocks - 1)))


class CifarResNet(nn.Module):
    def __init__(self, depth: int, num_classes: int = 10) -> None:
        super().__init__()
        blocks = (depth - 2) // 6
        self.conv1 = _conv(3, 16)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _stage(16, 16, blocks)
        self.layer2 = _stage(16, 32, blocks)
        self.layer3 = _stage(32, 64, blocks)
        self.linear = nn.Linear(64, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        features = self.layer3(self.layer2(self.layer1(functional.relu(self.bn1(self.conv1(x))))))
        logits: Tensor = self.linear(features.mean(dim=(2, 3)))
        return logits


def build(request: ModelRequest) -> SourceModel:
    """Builds a CIFAR ResNet with random weights. Trainers differ on the mean and deviation, so none is assumed."""
    settings = {"input_size": (32, 32), "resize": (32, 32), "interpolation": "bilinear"}
    return SourceModel(CifarResNet(DEPTHS[request.name], **request.keywords), None, settings)
