"""The usual eager script: timm's transform in a DataLoader, batches through the model, softmax and top-5."""

import sys
from collections.abc import Sequence
from pathlib import Path

import timm
import torch
from PIL import Image


class Files(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, paths: Sequence[Path], model: torch.nn.Module) -> None:
        self.paths = paths
        self.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.read(self.paths[index])

    def read(self, path: Path) -> torch.Tensor:
        return self.transform(Image.open(path).convert("RGB"))


def load(name: str) -> torch.nn.Module:
    return timm.create_model(name, pretrained=True).eval()


def top5(model: torch.nn.Module, paths: Sequence[Path], batch_size: int = 8) -> list[list[int]]:
    """Batches of 8 suit a small CPU's cache better than the customary 32 or 64."""
    like = next(model.parameters())
    workers = torch.get_num_threads() if len(paths) > batch_size else 0
    loader = torch.utils.data.DataLoader(Files(paths, model), batch_size, num_workers=workers)
    with torch.inference_mode():
        return [row for batch in loader for row in model(batch.to(like)).softmax(1).topk(5).indices.tolist()]


if __name__ == "__main__":  # python timm_script.py MODEL FILE...
    print(*top5(load(sys.argv[1]), [Path(name) for name in sys.argv[2:]]), sep="\n")
