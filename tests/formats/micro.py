"""The model of the frozen files. It must never change."""

import torch
from torch import nn


def micro():
    """Its weights are exact fractions, so they are the same on every machine."""
    layers = (
        nn.Conv2d(3, 4, 3, 2),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3, 2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(36, 3),
    )
    model = nn.Sequential(*layers)
    for tensor in model.parameters():
        tensor.data = ((torch.arange(tensor.numel()) ** 2 * 7 % 23 - 9) / 16).view_as(tensor)
    model.pretrained_cfg = {"input_size": (3, 16, 16), "crop_pct": 1.0, "interpolation": "bilinear"}
    model.pretrained_cfg |= {"mean": (0.5,) * 3, "std": (0.25,) * 3, "label_names": ["ash", "birch", "cedar"]}
    return model
