"""Quantization-aware training in a plain PyTorch loop: ResNet-20 on CIFAR-10 at 4 bits.

python examples/qat.py resnet20-12fca82f.th train10k.npz test.npz

Each .npz holds `images` (uint8, NHWC) and `labels`. docs/benchmarks.md says where these files come from.
"""

import logging
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import v2

import deploykit

NORMALISE = v2.Compose(
    [v2.ToDtype(torch.float32, scale=True), v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)
AUGMENT = v2.Compose([v2.RandomCrop(32, padding=4, padding_mode="reflect"), v2.RandomHorizontalFlip()])


def load(path: str) -> TensorDataset:
    arrays = np.load(path)
    images = NORMALISE(torch.from_numpy(arrays["images"]).permute(0, 3, 1, 2))
    return TensorDataset(images, torch.from_numpy(arrays["labels"]).long())


def fit(model: nn.Module, loader: DataLoader, epochs: int) -> None:
    """Nothing in this loop knows of quantization."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    model.train()
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(AUGMENT(images)), labels).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def top1(model: nn.Module, data: TensorDataset) -> float:
    model.eval()
    return sum(int((model(images).argmax(1) == labels).sum()) for images, labels in DataLoader(data, 100)) / len(data)


def main(checkpoint: str, train_file: str, test_file: str, epochs: int = 3) -> None:
    torch.manual_seed(0)
    loader, test = DataLoader(load(train_file), 64, shuffle=True), load(test_file)

    # An nn.Module of your own goes here too. This checkpoint is older than PyTorch 1.6, so it needs allow_pickle.
    weights = {"checkpoint": checkpoint, "allow_pickle": True}
    model = deploykit.prepare_qat("cifar_resnet20", **weights, data=loader, bits=4)
    print(f"calibrated: {top1(model, test):.2%}")
    fit(model, loader, epochs)
    print(f"trained: {top1(model, test):.2%}")

    bundle = deploykit.export(model, val=test, keep=0.98, out="bundle", set={"gate.repair": False})
    print(f"engine: {deploykit.evaluate(bundle, test).metrics['top1']:.2%}")


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main(*sys.argv[1:4])
