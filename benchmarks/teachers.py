"""The models that `acceleration.py` makes faster, trained on `flowers/train` in plain PyTorch, as a user would.

python benchmarks/teachers.py [SEED...]

Each keeps the state with the least loss on `flowers/val`, and stops once that has not fallen for a while. This
flatters the teacher on the very photos on which a cheaper model must then match it.
"""

import copy
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import timm
import torch
from common import WORK, data_folder
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
from transformers import AutoImageProcessor, AutoModelForImageClassification

from deploykit.common.host.memory import keep_freed_memory

RESNET, VIT = "resnet50.a1_in1k", "google/vit-base-patch16-224"
CLASSES = sorted(folder.name for folder in (data_folder() / "flowers/train").iterdir() if folder.is_dir())

Batches = Iterable[tuple[Tensor, Tensor]]


def photos(part: str, transform: Callable, shuffle: bool = False) -> Batches:
    return DataLoader(datasets.ImageFolder(data_folder() / "flowers" / part, transform), 20, shuffle)


def in_bfloat16(model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
        return model(images.contiguous(memory_format=torch.channels_last)).float()


@torch.no_grad()
def outputs(model: Callable[[Tensor], Tensor], batches: Batches) -> tuple[Tensor, Tensor]:
    rows, labels = zip(*[(in_bfloat16(model, images), labels) for images, labels in batches], strict=True)
    return torch.cat(rows), torch.cat(labels)


def until_no_better(model: nn.Module, epoch: Callable[[], None], val: Callable[[], tuple], patience: int) -> str:
    """Trains in place, and says how it went."""
    history: list[tuple[float, float]] = []
    while True:
        logits, labels = val()
        history.append((float(cross_entropy(logits, labels)), float((logits.argmax(1) == labels).float().mean())))
        best = history.index(min(history))
        if best == len(history) - 1:
            state = copy.deepcopy(model.state_dict())
        elif best + patience < len(history):
            model.load_state_dict(state)
            return f"top-1 {history[best][1]:.1%} after {best} of {len(history) - 1} epochs"
        epoch()


def resnet(seed: int) -> Path:
    """A checkpoint of ResNet-50, whose last two stages are fine-tuned. They hold 94% of its weights."""
    if (path := WORK / f"teacher-resnet50-{seed}.pt").exists():
        return path
    torch.manual_seed(seed)
    model = timm.create_model(RESNET, pretrained=True, num_classes=len(CLASSES)).to(memory_format=torch.channels_last)
    tuned = nn.ModuleList([model.layer3, model.layer4, model.fc])
    model.requires_grad_(False)
    config = timm.data.resolve_model_data_config(model)
    augmented = timm.data.create_transform(**config, is_training=True, scale=(0.4, 1), color_jitter=0)
    val = list(photos("val", timm.data.create_transform(**config)))
    optimizer = torch.optim.AdamW(tuned.requires_grad_().parameters(), 1e-3, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

    def epoch() -> None:
        tuned.train()
        for images, labels in photos("train", augmented, shuffle=True):
            optimizer.zero_grad()
            cross_entropy(in_bfloat16(model, images), labels).backward()
            optimizer.step()
        schedule.step()

    outcome = until_no_better(model.eval(), epoch, lambda: outputs(model.eval(), val), patience=2)
    print(f"ResNet-50, seed {seed}: {outcome}", flush=True)
    torch.save(model.to(memory_format=torch.contiguous_format).state_dict(), path)
    return path


@cache
def vit_features(part: str) -> tuple[Tensor, Tensor]:
    backbone = AutoModelForImageClassification.from_pretrained(VIT).vit.eval()
    squash = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    return outputs(lambda images: backbone(images).last_hidden_state[:, 0], photos(part, squash))


def fit_head(head: nn.Linear, train: tuple[Tensor, Tensor], val: tuple[Tensor, Tensor]) -> str:
    optimizer = torch.optim.AdamW(head.parameters(), 3e-3)

    def epoch() -> None:
        for rows in torch.randperm(len(train[0])).split(32):
            optimizer.zero_grad()
            cross_entropy(head(train[0][rows]), train[1][rows]).backward()
            optimizer.step()

    return until_no_better(head, epoch, torch.no_grad()(lambda: (head(val[0]), val[1])), patience=10)


def vit(seed: int) -> Path:
    """A Hugging Face folder of ViT-B/16 with a new head."""
    if (path := WORK / f"teacher-vit-{seed}").exists():
        return path
    torch.manual_seed(seed)
    names = {"id2label": dict(enumerate(CLASSES)), "label2id": {name: at for at, name in enumerate(CLASSES)}}
    model = AutoModelForImageClassification.from_pretrained(VIT, **names, ignore_mismatched_sizes=True)
    outcome = fit_head(model.classifier, vit_features("train"), vit_features("val"))
    print(f"ViT-B/16's head, seed {seed}: {outcome}", flush=True)
    model.save_pretrained(path)
    AutoImageProcessor.from_pretrained(VIT).save_pretrained(path)
    return path


if __name__ == "__main__":
    keep_freed_memory()
    WORK.mkdir(parents=True, exist_ok=True)
    for teacher in (resnet, vit):
        for seed in map(int, sys.argv[1:] or "012"):
            teacher(seed)
