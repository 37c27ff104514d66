"""What decoding a large JPEG at a reduced size changes, with the float ResNet-18.

python benchmarks/scaled_decoding.py
"""

import numpy as np
from common import MODELS, bundle, listed
from throughput import large_photos

from deploykit import Limits, Predictor
from deploykit.common.bundle.reader import Bundle
from deploykit.runtime.media.image import decode_image
from deploykit.runtime.media.resize import fit

if __name__ == "__main__":
    path = bundle(MODELS[0], "ptq")
    manifest, predictor = Bundle.open(path).manifest, Predictor(path, precision="float32")
    for name, (files, labels) in {
        "the sample's own": listed("list.txt"),
        "enlarged to 12 megapixels": large_photos(),
    }.items():
        errors, answers = [], []
        for file, label in zip(files, labels, strict=True):
            small = decode_image(file.read_bytes(), Limits(), manifest.preprocessing)
            if len(small.rgb) != small.height:
                pictures = (small, decode_image(file.read_bytes(), Limits()))
                pair = np.stack([fit(picture, manifest.preprocessing, manifest.input) for picture in pictures])
                errors.append(np.abs(pair[0].astype(int) - pair[1]).mean())
                answers.append([*predictor.logits(pair).argmax(1), label])
        reduced, whole, right = np.transpose(answers)
        print(
            f"{name}: {len(errors)} are reduced; pixels move by {np.mean(errors):.2f} of 255, at most {max(errors):.2f}"
        )
        print(
            f"  same class on {sum(reduced == whole)}; right: {sum(reduced == right)}, whole {sum(whole == right)}",
            flush=True,
        )
