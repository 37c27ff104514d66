"""DALI, run on the CPU, and the CPU front end against timm's transform, on check.txt.

python benchmarks/pixels.py [MODEL...]
"""

import sys

import numpy as np
import timm
import timm_script
from common import MODELS, bundle, hardware, listed
from PIL import Image

from deploykit import Limits, Predictor
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.machine import CPU
from deploykit.runtime.media.registry import open_frontend


def measure(model: str) -> None:
    files, _ = listed("check.txt")
    opened = Bundle.open(bundle(model, "ptq"))
    manifest = opened.manifest
    config = timm.data.resolve_model_data_config(timm_script.load(model))
    transform = timm.data.create_transform(**config, normalize=False)
    pixels = {"timm": np.stack([transform(Image.open(file).convert("RGB")).permute(1, 2, 0) for file in files])}
    for name in ("cpu", "dali"):
        loaded = open_frontend(name, manifest.input, manifest.preprocessing, manifest.sampling, CPU, Limits()).load(
            files
        )
        rows = {owner: row for block in loaded.blocks for owner, row in zip(block.owners, block.pixels, strict=True)}
        pixels[name] = np.stack([rows[position] for position in range(len(files))])

    with Predictor(opened.folder, device="cpu", precision="float32") as predictor:
        classes = {name: predictor.logits(batch).argmax(1) for name, batch in pixels.items()}
    print(f"\n{model}")
    for name in ("cpu", "dali"):
        difference = np.abs(pixels[name].astype(np.int16) - pixels["timm"]).mean()
        same = np.mean(classes[name] == classes["timm"])
        print(f"  {name} front end: mean pixel difference {difference:.2f} of 255, same top-1 class on {same:.1%}")


if __name__ == "__main__":
    print(hardware())
    for name in sys.argv[1:] or MODELS:
        measure(name)
