"""A task with much slack for `--accelerate` to find: telling three tints apart."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from deploykit.compiler.accelerate import trials
from deploykit.compiler.accelerate.rewrites import Candidate
from deploykit.compiler.export import acceleration
from tests.support import PREPROCESSING, Block, leaves, settled

TINTS = ["blue", "green", "red"]
FLAGS = {"input_size": (32, 32), "resize": 32, "interpolation": "bilinear", "labels": TINTS, "device": "cpu"}
FLAGS |= {"mean": PREPROCESSING.mean, "std": PREPROCESSING.std, "accelerate": True, "set": ["calibration.images=32"]}


def tinted(count, start):
    labels = np.arange(count) % 3
    return leaves(count, start) // 2 + np.eye(3, dtype=np.uint8)[2 - labels][:, None, None] * 120, labels


def tint_model():
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block(16, 16, 1) for _ in range(4)))
    body = settled(nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.ReLU(), blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    pixels, labels = tinted(90, 0)
    features, head = body(torch.tensor(PREPROCESSING.normalise(pixels))).detach(), nn.Linear(16, 3)
    optimizer = torch.optim.Adam(head.parameters(), 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(features), torch.tensor(labels), label_smoothing=0.1).backward()
        optimizer.step()
    return body.append(head)


def student():
    """It is a backbone that is much smaller than the teacher, and takes other colours."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU())
    module.pretrained_cfg = {"input_size": (3, 64, 64), "mean": (0, 0, 0), "std": (1, 1, 1), "license": "mit"}
    return module


def write_tints(root):
    for part, count, start in (("train", 150, 1000), ("val", 180, 2000)):
        for number, (pixels, label) in enumerate(zip(*tinted(count, start), strict=True)):
            (root / part / TINTS[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).resize((64, 64)).save(root / part / TINTS[label] / f"{number}.jpg", quality=95)
    return {"data": root / "train", "val": root / "val"}


def stand_in_for_the_clock(patch, speedup=4.0):
    """So small a network takes no longer than reading a photo, and a test must not depend on times."""

    def arithmetic(_, runner):
        operations = trials.arithmetic_of(Candidate(runner.model))
        return operations | {None: max(operations.values())}

    patch.setattr(trials.Trials, "_seconds", arithmetic)
    patch.setattr(acceleration, "speedup_over_last_variant", lambda *_: speedup)
