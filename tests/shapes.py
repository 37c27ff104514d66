"""Pictures of a red and a green rectangle, and small real networks that find them, so the right answer is known."""

import json

import numpy as np
import torch
from PIL import Image
from torch import nn

NAMES = ["red", "green"]
MASK_NAMES = ["ground", *NAMES]
SIZE = (48, 64)
HALF = (0.5, 0.5, 0.5)
INPUT = {"input_size": SIZE, "mean": HALF, "std": HALF, "interpolation": "bilinear", "device": "cpu", "max_batch": 4}
_COLOURS = [(230, 20, 20), (20, 230, 20)]


def _colour_filter(*rows):
    conv = nn.Conv2d(3, len(rows), 1)
    conv.weight.data = torch.tensor([row[:3] for row in rows], dtype=torch.float32)[..., None, None]
    conv.bias.data = torch.tensor([row[3] for row in rows], dtype=torch.float32)
    return conv


_RED, _GREEN = (2, -1, -1, -1.65), (-1, 2, -1, -1.65)  # each is 0 halfway between grey and its colour


class ColourDetector(nn.Module):
    """Has one candidate for each colour: the box around its pixels, as corners in pixels of the input."""

    def __init__(self):
        super().__init__()
        self.colours = _colour_filter(_RED, _GREEN)
        self.register_buffer("own_class", torch.eye(2))

    def forward(self, images):
        inside = (8 * self.colours(images)).sigmoid()
        (x0, x1), (y0, y1) = self._extent(inside.amax(2)), self._extent(inside.amax(3))
        is_there = inside.amax((2, 3))
        return {"boxes": torch.stack([x0, y0, x1, y1], 2), "scores": 12 * is_there[..., None] * self.own_class - 6}

    @staticmethod
    def _extent(lines):
        length = lines.sum(2)
        centre = (lines * (torch.arange(lines.shape[2]) + 0.5)).sum(2) + lines.shape[2] / 200
        centre = centre / (length + 0.01)
        return centre - length / 2, centre + length / 2


def colour_segmenter():
    """Its logits are half the input's size."""
    return nn.Sequential(nn.AvgPool2d(2), _colour_filter((0, 0, 0, 0), _RED, _GREEN))


def scene(seed, width=200, height=120):
    """Returns the pixels, the corners of the two rectangles, and the mask. Red is on the left."""
    random = np.random.default_rng(seed)
    pixels, mask, boxes = np.full((height, width, 3), 128, np.uint8), np.zeros((height, width), np.uint8), []
    for index, colour in enumerate(_COLOURS):
        left, top, across, down = random.uniform((0.02, 0.05, 0.25, 0.35), (0.1, 0.4, 0.36, 0.5))
        fractions = (index / 2 + left, top, index / 2 + left + across, top + down)
        x0, y0, x1, y1 = box = np.multiply(fractions, (width, height) * 2).astype(int).tolist()
        pixels[y0:y1, x0:x1], mask[y0:y1, x0:x1] = colour, index + 1
        boxes.append(box)
    return pixels, boxes, mask


def write_scenes(root, count, first=0):
    """Writes `images/` with their labels in three forms: `coco.json`, `Annotations/` and `masks/`."""
    for folder in ("images", "Annotations", "masks"):
        (root / folder).mkdir(parents=True)
    coco = {"images": [], "annotations": [], "categories": [{"id": 3, "name": "red"}, {"id": 17, "name": "green"}]}
    for number in range(first, first + count):
        pixels, boxes, mask = scene(number)
        Image.fromarray(pixels).save(root / f"images/{number}.jpg", quality=95)
        Image.fromarray(mask).save(root / f"masks/{number}.png")
        coco["images"].append({"id": 10 * number, "file_name": f"{number}.jpg", "width": 200, "height": 120})
        objects = ""
        for category, (x0, y0, x1, y1) in zip(coco["categories"], boxes, strict=True):
            box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": 0}
            ids = {"id": len(coco["annotations"]) + 1, "image_id": 10 * number, "category_id": category["id"]}
            coco["annotations"].append(ids | box)
            sides = f"<xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
            objects += f"<object><name>{category['name']}</name><bndbox>{sides}</bndbox></object>\n"
        size = "<size><width>200</width><height>120</height></size>"
        (root / f"Annotations/{number}.xml").write_text(f"<annotation>\n{size}\n{objects}</annotation>\n")
    (root / "coco.json").write_text(json.dumps(coco))
    return root
