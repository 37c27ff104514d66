"""The cost of answering for videos.

python benchmarks/video.py [frames] [length] [stream] [dali]

frames: top-5 of 8 frames of a 60-second 720p H.264 video. The peers feed NNCF's int8 network on OpenVINO.
length: time and peak memory for a 10-minute video, against a 1-minute one.
stream: the same for `predict - --window 1` on a pipe.
dali: DALI's colours, use of the cores and memory. It is set up as on a GPU, and runs on the CPU with a tiny network.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
from common import MODELS, WORK, bundle, cost, data_folder, hardware
from footage import as_bt709_vp9, hd_video, repeated

from deploykit import Predictor, export
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.core.sampling import Sampling
from deploykit.common.host.cpu import cores
from deploykit.common.host.machine import CPU
from deploykit.common.host.memory import peak_memory_bytes
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.dali import DaliFrontEnd

MODEL = MODELS[0]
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


def frames() -> None:
    from peers import Peers
    from zoo_peers import seconds_in_turns

    peers, path = Peers(MODEL), bundle(MODEL, "ptq")
    infer = peers.queue(peers.nncf_graph(), takes_pixels=True)

    def peer(read, video: Path) -> None:
        np.mean(infer(map(peers.crop, read(video))), axis=0).argsort()

    contenders = {
        "deploykit with --keyframes": Predictor(path, device="cpu", keyframes=True).predict,
        "deploykit": Predictor(path, device="cpu").predict,
        "OpenCV, seeking": partial(peer, by_seeking),
        "PyAV, decoding every frame": partial(peer, by_decoding_all),
    }
    for interval in (60, 250):
        runs = {name: partial(run, hd_video(60, interval)) for name, run in contenders.items()}
        for name, seconds in seconds_in_turns(runs, TURNS).items():
            print(f"a keyframe every {interval} frames, {name}: {statistics.median(seconds):.2f} s")


def length() -> None:
    for suffix in (".mp4", ".mkv"):
        videos, path = [hd_video(seconds, suffix=suffix) for seconds in (60, 600)], bundle(MODEL, "ptq")
        turns = [[cost("deploykit", "predict", video, "-b", path) for video in videos] for _ in range(TURNS)]
        short, long = np.median(turns, axis=0)
        print("{}: {:.2f} times the time, and {:.2f} times the memory".format(suffix, *long / short))


def stream() -> None:
    arguments = ("predict", "-", "--window", 1, "-b", bundle(MODEL, "ptq"))
    for minutes in (1, 10):
        with subprocess.Popen(["cat", hd_video(60 * minutes, suffix=".ts")], stdout=subprocess.PIPE) as camera:
            seconds, megabytes = cost("deploykit", *arguments, stdin=camera.stdout)
        print(f"{minutes} minutes: {seconds:.0f} s, {megabytes:.0f} MB")


def dali() -> None:
    import torch

    videos = [as_bt709_vp9(clip) for clip in sorted((data_folder() / "video-clips/k400").glob("*.mp4"))]
    compare_colours(videos)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 10))
    settings = {"input_size": 8, "resize": 8, "interpolation": "bilinear", "mean": (0.5,) * 3, "std": (0.25,) * 3}
    tiny = export(network, task="classification", max_batch=128, out=WORK / "tiny", **settings)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:  # so that each row has a peak of its own
        for megabytes, count in ((1, 30), (1, 240), (12, 30), (200, 30)):
            print(f"{megabytes} MB:", fresh.submit(run_videos, tiny, repeated(videos[0], megabytes), count).result())


def compare_colours(videos: list[Path]) -> None:
    steps = Preprocessing(resize=(235, 235), interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1))
    settings = (InputSpec(height=224, width=224), steps, Sampling(), CPU)
    dali, cpu = DaliFrontEnd(*settings), CpuFrontEnd(*settings)
    errors = []
    for video in videos:
        ours, theirs = (frontend.load([video]).blocks[0].pixels.astype(int) for frontend in (dali, cpu))
        errors.append(np.abs(ours - theirs).mean())
    assert min(errors) > 0, "the CPU front end answered for DALI"
    print(
        f"BT.709 VP9, {len(videos)} clips: DALI is off by {np.mean(errors):.2f} of 255, and {max(errors):.2f} at most"
    )


def run_videos(path: Path, video: Path, count: int) -> str:
    with Predictor(path, frontend="dali", device="cpu") as predictor:
        predictor.predict(video)
        start, cpu_start = time.perf_counter(), time.process_time()
        assert all(result.frames for result in predictor.predict_many([video] * count))
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    busy = cpu_seconds / seconds / cores()
    return f"{count} files, {count / seconds:.1f} a second, cores {busy:.0%} busy, {peak_memory_bytes() / 1e6:.0f} MB"


if __name__ == "__main__":
    print(hardware())
    parts = {part.__name__: part for part in (frames, length, stream, dali)}
    for name in sys.argv[1:] or parts:
        parts[name]()
