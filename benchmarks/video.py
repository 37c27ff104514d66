"""Top-5 of 8 frames of a 60-second 720p H.264 video. The peers feed NNCF's int8 network on OpenVINO.

python benchmarks/video.py [MODEL...]
"""

import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
from common import MODELS, bundle, hardware
from footage import hd_video
from peers import Peers

from deploykit import Predictor
from deploykit.common.core.sampling import Sampling

TURNS = 3


def by_seeking(path: Path) -> Iterator[np.ndarray]:
    capture = cv2.VideoCapture(str(path))
    for index in Sampling().indices(int(capture.get(cv2.CAP_PROP_FRAME_COUNT))):
        capture.set(cv2.CAP_PROP_POS_FRAMES, index)
        yield capture.read()[1]


def by_decoding_all(path: Path) -> Iterator[np.ndarray]:
    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        wanted = Sampling().indices(container.streams.video[0].frames)
        yield from (
            frame.to_ndarray(format="bgr24") for at, frame in enumerate(container.decode(video=0)) if at in wanted
        )


def measure(model: str) -> None:
    peers, predictor = Peers(model), Predictor(bundle(model, "ptq"), device="cpu")
    by_keyframes = Predictor(bundle(model, "ptq"), device="cpu", keyframes=True)
    infer = peers.queue(peers.nncf_graph(), takes_pixels=True)

    def peer(frames, path: Path) -> None:
        np.mean(infer(map(peers.crop, frames(path))), axis=0).argsort()

    for interval in (60, 250):
        path, seconds = hd_video(60, interval), []
        for _ in range(TURNS):
            for run in (
                partial(peer, by_seeking),
                predictor.predict,
                by_keyframes.predict,
                partial(peer, by_decoding_all),
            ):
                start = time.perf_counter()
                run(path)
                seconds.append(time.perf_counter() - start)
        columns = [seconds[at::4] for at in range(4)]
        ratios = ["", *(f", {statistics.median(np.divide(columns[0], own)):.1f} times as fast" for own in columns[1:])]
        cells = (
            f"{statistics.median(own):.2f} ({min(own):.2f} to {max(own):.2f}){ratio}"
            for own, ratio in zip(columns, ratios, strict=True)
        )
        print(f"| {model} | {interval} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print(hardware())
    print(
        "| seconds | frames between keyframes | OpenCV's seeking | deploykit | --keyframes | a full decode |"
        "\n|---|---|---|---|---|---|"
    )
    for name in sys.argv[1:] or MODELS:
        measure(name)
