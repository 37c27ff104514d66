"""Classifies a photo, or finds its boxes, with one ONNX file of a bundle. It does not import deploykit.

python examples/standalone.py bundle/cpu.onnx photo.jpg [THRESHOLD]

It takes classifiers and detectors of RGB photos, and refuses any other graph. docs/bundle.md describes the metadata
that it reads.
"""

import json
import sys
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

Settings = dict[str, Any]
Detection = tuple[float, int, np.ndarray]

TAKEN: dict[str, list[Any]] = {
    "format_version": [1],
    "task": ["classification", "detection"],
    "layout": ["uint8_nhwc"],
    "channels": [3],
    "frames": [None],
}
SIZE_ROUNDINGS = {  # the new length of one side, when a side goes from `old` to `new`
    "floor": lambda side, new, old: new * side // old,
    "nearest": lambda side, new, old: round(new * side / old),
    "nearest_by_ratio": lambda side, new, old: round(side / old * new),
    "nearest_by_scale": lambda side, new, old: round(side * (new / old)),
    "floor_by_scale": lambda side, new, old: int(side * (new / old)),
}
ROUNDINGS = {"floor": int, "nearest": round}


def settings_of(session: onnxruntime.InferenceSession) -> Settings:
    metadata = session.get_modelmeta().custom_metadata_map
    own = {key.removeprefix("deploykit."): json.loads(text) for key, text in metadata.items() if "deploykit." in key}
    if not own:
        sys.exit("This graph has no metadata of deploykit's; export it again with version 0.2 or later.")
    settings = own | own["input"] | own["preprocessing"]
    for key, taken in TAKEN.items():
        if settings[key] not in taken:
            sys.exit(f"This example needs {key} to be {' or '.join(map(str, taken))}, and not {settings[key]}.")
    return settings


def upright(path: str) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


def placement(image: Image.Image, settings: Settings) -> tuple[int, int, int, int]:
    """Returns the left, top, width and height of the resized photo in the input, which may crop it."""
    height, width = settings["resize"]
    if settings["keep_ratio"]:
        choose = min if settings["border"] else max  # fit inside a letterbox, or cover the crop
        new, old = choose((height, image.height), (width, image.width), key=lambda pair: pair[0] / pair[1])
        width, height = (max(1, SIZE_ROUNDINGS[settings["size_rounding"]](side, new, old)) for side in image.size)

    def start(lacking: int) -> int:
        if lacking > 0 and settings.get("pad_at") == "corner":
            return 0
        return int(ROUNDINGS[settings["border_rounding" if lacking > 0 else "offset_rounding"]](lacking / 2))

    return start(settings["width"] - width), start(settings["height"] - height), width, height


def pixels_of(image: Image.Image, settings: Settings) -> np.ndarray:
    """Resizes a photo, and crops or pads it. The graph normalises the pixels itself."""
    left, top, width, height = placement(image, settings)
    kernel = Image.Resampling[settings["interpolation"].upper()]
    if settings["antialias"]:
        resized = image.resize((width, height), kernel)
    else:  # as OpenCV resizes
        resized = image.transform((width, height), Image.Transform.EXTENT, (0, 0, *image.size), kernel)
    framed = Image.new("RGB", (settings["width"], settings["height"]), tuple(settings["border"] or (0, 0, 0)))
    framed.paste(resized, (left, top))
    return np.asarray(framed)


def scores_of(logits: np.ndarray, settings: Settings) -> np.ndarray:
    if settings["score"] == "softmax":
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
    return np.exp(-np.logaddexp(0, -logits)) if settings["score"] == "sigmoid" else logits


def in_photo(fractions: np.ndarray, image: Image.Image, settings: Settings) -> np.ndarray:
    """Turns corners from fractions of the input into pixels of the photo."""
    left, top, width, height = placement(image, settings)
    points = fractions.reshape(-1, 2) * (settings["width"], settings["height"])
    return np.asarray(((points - (left, top)) / (width, height)).clip(0, 1) * image.size).reshape(-1, 4)


def iou(first: np.ndarray, second: np.ndarray) -> float:
    shared = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(0).prod()
    return float(shared / ((first[2:] - first[:2]).prod() + (second[2:] - second[:2]).prod() - shared))


def detections(scores: np.ndarray, boxes: np.ndarray, settings: Settings, threshold: float) -> list[Detection]:
    """Returns the score, class and box of each object, best first, after non-maximum suppression within each class."""
    scores = scores[:, : len(settings["labels"])].copy()  # without a background that comes last
    if settings["background"] == "first":
        scores[:, 0] = -1
    is_like_detr = settings["nms"] is None and "softmax" in (settings["score"], settings["inside"])
    if is_like_detr or settings.get("best_class_only"):
        scores[scores < scores.max(axis=1, keepdims=True)] = -1
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1, keepdims=True)  # one in the padding has none left
    kept: list[Detection] = []
    for row, index in sorted(np.argwhere((scores >= threshold) & has_area), key=lambda at: -scores[at[0], at[1]]):
        rivals = (box for _, other, box in kept if other == index)
        if settings["nms"] is None or all(iou(box, boxes[row]) <= settings["nms"] for box in rivals):
            kept.append((scores[row, index], index, boxes[row]))
    return kept


def main(graph: str, photo: str, threshold: str = "0.5") -> None:
    # That optimizer would quantize the layers that the export left in float.
    session = onnxruntime.InferenceSession(
        graph, providers=["CPUExecutionProvider"], disabled_optimizers=["WeightBiasQuantization"]
    )
    settings = settings_of(session)
    image, labels = upright(photo), settings["labels"]
    logits, *boxes = (output[0] for output in session.run(None, {"pixels": pixels_of(image, settings)[None]}))
    scores = scores_of(logits, settings)
    if settings["task"] == "detection":
        for score, index, box in detections(scores, in_photo(boxes[0], image, settings), settings, float(threshold)):
            print(f"{score:.4f} {labels[index]}", *box.round(2))
    else:
        for index in np.argsort(-scores, kind="stable")[:5]:
            print(f"{scores[index]:.4f} {labels[index]}")


if __name__ == "__main__":
    main(*sys.argv[1:4])
