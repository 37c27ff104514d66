"""Classifies a photo with one ONNX file of a bundle, ONNX Runtime and Pillow. It does not import deploykit.

python examples/standalone.py bundle/cpu.onnx photo.jpg

It takes softmax classifiers of RGB photos with the usual resize and centre crop, and refuses any other graph.
docs/bundle.md describes the metadata that it reads.
"""

import json
import sys
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

USUAL = {
    "format_version": 1,
    "task": "classification",
    "score": "softmax",
    "layout": "uint8_nhwc",
    "channels": 3,
    "frames": None,
    "border": None,
    "antialias": True,
    "size_rounding": "floor",
    "offset_rounding": "nearest",
}


def settings_of(session: onnxruntime.InferenceSession) -> dict[str, Any]:
    metadata = session.get_modelmeta().custom_metadata_map
    own = {key.removeprefix("deploykit."): json.loads(text) for key, text in metadata.items() if "deploykit." in key}
    if not own:
        sys.exit("This graph has no metadata of deploykit's; export it again with version 0.2 or later.")
    settings = own | own["input"] | own["preprocessing"]
    for key, usual in USUAL.items():
        if settings[key] != usual:
            sys.exit(f"This example needs {key} to be {usual}, and the graph has {settings[key]}.")
    return settings


def pixels_of(path: str, settings: dict[str, Any]) -> np.ndarray:
    """Turns a photo upright, resizes it and crops its centre. The graph normalises the pixels itself."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    height, width = settings["resize"]
    if settings["keep_ratio"]:
        height, width = (
            max(height, width * image.height // image.width),
            max(width, height * image.width // image.height),
        )
    image = image.resize((width, height), Image.Resampling[settings["interpolation"].upper()])
    top, left = round((height - settings["height"]) / 2), round((width - settings["width"]) / 2)
    return np.asarray(image.crop((left, top, left + settings["width"], top + settings["height"])))


def main(graph: str, photo: str) -> None:
    # That optimizer would quantize the layers that the export left in float.
    session = onnxruntime.InferenceSession(
        graph, providers=["CPUExecutionProvider"], disabled_optimizers=["WeightBiasQuantization"]
    )
    settings = settings_of(session)
    ((logits,),) = session.run(["logits"], {"pixels": pixels_of(photo, settings)[None]})
    scores = np.exp(logits - logits.max())
    scores /= scores.sum()
    for index in np.argsort(-scores, kind="stable")[:5]:
        print(f"{scores[index]:.4f} {settings['labels'][index]}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
