"""Time and peak memory of top-5 for a 10-minute 720p video against a 1-minute one, taking turns in one run.

python benchmarks/long_video.py
"""

import statistics
import time

from common import MODELS, bundle, cost, hardware
from footage import hd_video

from deploykit import Predictor

TURNS = 5

if __name__ == "__main__":
    print(hardware())
    print("| | the command | its peak memory | `predict` alone |\n|---|---|---|---|")
    path = bundle(MODELS[0], "ptq")
    with Predictor(path, device="cpu") as predictor:
        for suffix in (".mp4", ".mkv"):
            rows = {hd_video(seconds, suffix=suffix): [] for seconds in (60, 600)}
            for _ in range(TURNS):
                for video, own in rows.items():
                    whole, start = cost("deploykit", "predict", video, "-b", path), time.perf_counter()
                    predictor.predict(video)
                    own.append((*whole, time.perf_counter() - start))
            short, long = ([statistics.median(column) for column in zip(*own, strict=True)] for own in rows.values())
            cells = (
                f"{a:.3g} and {b:.3g} {unit}: {b / a:.2f}x"
                for a, b, unit in zip(short, long, ("s", "MB", "s"), strict=True)
            )
            print(f"| {suffix} | {' | '.join(cells)} |")
