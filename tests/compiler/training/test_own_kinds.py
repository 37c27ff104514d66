"""A new kind of label needs one class and its line in the registry, for reading and for training."""

import numpy as np
import pytest
from PIL import Image

from deploykit import UsageError
from deploykit.common.core.classes import Classes
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.datasets.dataset import open_dataset
from deploykit.common.datasets.kinds.base import LabelKind
from deploykit.common.datasets.kinds.registry import LABEL_KINDS
from deploykit.common.datasets.splits import fold_of
from tests.compiler.training.stand_ins import loader_for

SIDE = 32
SPEC = InputSpec(height=SIDE, width=SIDE)
STRETCH = Preprocessing(resize=(SIDE, SIDE), keep_ratio=False, interpolation="bilinear", mean=(0,) * 3, std=(1,) * 3)
SPOTS = [(20 + 4 * number, 16 + 2 * number) for number in range(6)]


class Numbers(LabelKind):
    name = "numbers"

    def from_table(self, table, classes):
        return np.array(table.label_cells(), np.float32)

    def targets(self, labels, framings):
        return np.array(labels)


class Point(Numbers):
    name = "points"
    shapes = ("points",)

    def shapes_of(self, label):
        return {"points": label[None]}

    def moved(self, label, shapes):
        return shapes["points"][0]

    def targets(self, labels, framings):
        pairs = zip(labels, framings, strict=True)
        return np.array([framing.boxes_in_input(np.tile(label, 2))[:2] for label, framing in pairs])


@pytest.fixture
def spots(tmp_path, monkeypatch):
    """A list of images with one bright spot each, and its x and y."""
    monkeypatch.setitem(LABEL_KINDS, "numbers", Numbers())
    monkeypatch.setitem(LABEL_KINDS, "points", Point())
    for x, y in SPOTS:
        pixels = np.zeros((48, 64, 3), np.uint8)
        pixels[y - 2 : y + 2, x - 2 : x + 2] = 255
        Image.fromarray(pixels).save(tmp_path / f"{x}.png")
    (tmp_path / "list.csv").write_text("path,x,y\n" + "".join(f"{x}.png,{x},{y}\n" for x, y in SPOTS))
    return tmp_path / "list.csv"


def batch_of(path, kind, **train):
    data = open_dataset(path, Classes(labels=()), kind=kind)
    (batch,) = loader_for(data, kind, SPEC, STRETCH, {"train": {"batch_size": len(SPOTS), **train}}, 0, 1).epoch(0)
    return batch


def test_numbers_are_read_split_and_batched(spots):
    assert sorted(map(tuple, batch_of(spots, "numbers").labels.tolist())) == SPOTS
    assert len(fold_of(open_dataset(spots, Classes(labels=()), kind="numbers"), 3, 0, None)[1]) == 2
    with pytest.raises(UsageError, match="with numbers, use random"):
        batch_of(spots, "numbers", sampler="stratified")


def test_points_move_with_the_pixels(spots):
    images, points, _ = batch_of(spots, "points", augment=["pad_crop", "flip", {"zoom_out": {"most": 1.5}}])
    for image, point in zip(images[:, 0].numpy(), points.numpy(), strict=True):
        rows, columns = np.indices(image.shape) + 0.5
        centre = [np.average(columns, weights=image), np.average(rows, weights=image)]
        assert point * SIDE == pytest.approx(centre, abs=1)
