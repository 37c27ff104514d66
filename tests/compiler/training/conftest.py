import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from tests.support import leaves, tiny_model

COLOURS = ("blue", "green", "red")


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Three class folders of 13, 14 and 15 images, each tinted in its colour."""
    root = tmp_path_factory.mktemp("colours")
    for label, name in enumerate(COLOURS):
        (root / name).mkdir()
        for number, pixels in enumerate(leaves(13 + label, start=1000 * (label + 1))):
            tinted = pixels // 2 + np.eye(3, dtype=np.uint8)[2 - label] * 120
            Image.fromarray(tinted).save(root / name / f"shot{number // 2}_{number}.png")
    return root


@pytest.fixture
def recipe(tmp_path, colours):
    """Writes a recipe that fine-tunes a ten-class checkpoint on the three colours."""
    torch.save(tiny_model().state_dict(), tmp_path / "ten.pth")
    torch.save(tiny_model(classes=3).state_dict(), tmp_path / "three.pth")

    def write(train=None, **fields):
        values = {"model": "tests.support:TinyResNet", "model_args": {"classes": 3}, "checkpoint": "ten.pth"}
        values |= {"labels": list(COLOURS), "data": str(colours), "device": "cpu", **fields}
        values["train"] = {"epochs": 3, "batch_size": 8, "lr": 0.01, "augment": ["pad_crop", "flip"], **(train or {})}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(values))
        return tmp_path / "job.yaml"

    return write
