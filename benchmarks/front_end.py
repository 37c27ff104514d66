"""Where a photo's time goes before the network: deploykit's steps and OpenCV's, taking turns on each file.

python benchmarks/front_end.py
"""

import time
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from common import MODELS, bundle, hardware, listed
from peers import Peers
from throughput import large_photos

from deploykit import Limits
from deploykit.common.bundle.manifest import Manifest
from deploykit.common.bundle.reader import Bundle
from deploykit.runtime.media.image import decode_image
from deploykit.runtime.media.resize import fit


def measure(files: list[Path], manifest: Manifest, peers: Peers) -> None:
    seconds = Counter()

    def timed(name, step, *arguments, **options):
        start = time.perf_counter()
        result = step(*arguments, **options)
        seconds[name] += time.perf_counter() - start
        return result

    for data in map(Path.read_bytes, files):
        picture = timed("decode", decode_image, data, Limits(), manifest.preprocessing)
        timed("resize", fit, picture, manifest.preprocessing, manifest.input)
        timed("OpenCV's resize", peers.crop, timed("OpenCV's decode", cv2.imdecode, np.frombuffer(data, np.uint8), 1))
        # One grey value for each block: hardly more than the Huffman decoding, which no decoder can leave out.
        timed("least decode", simplejpeg.decode_jpeg, data, "gray", min_height=1, min_width=1, strict=False)
    print(", ".join(f"{name} {1000 * total / len(files):.2f}" for name, total in seconds.items()))


if __name__ == "__main__":
    print(hardware(), "\nMilliseconds for each of the sample's JPEGs, then at 12 megapixels:")
    manifest, peers = Bundle.open(bundle(MODELS[0], "ptq")).manifest, Peers(MODELS[0])
    for files, _ in (listed("list.txt"), large_photos()):
        measure(files, manifest, peers)
