"""Video through DALI, set up as on a GPU but run on the CPU: its colours, its use of the cores, and its memory.

python benchmarks/dali_video.py

As on a GPU, the front end is DALI, batches hold 128 inputs and the engine is quick: the network is tiny.
"""

import sys
import time
from itertools import islice
from pathlib import Path

import av
import numpy as np
from common import WORK, hardware, sample
from versions import HERE, run_with

from deploykit import Predictor
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.core.sampling import Sampling
from deploykit.common.host.cpu import cores
from deploykit.common.host.machine import CPU
from deploykit.common.host.memory import peak_memory_bytes
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.dali import DaliFrontEnd

BT709 = 1


def as_bt709_vp9(clip: Path) -> Path:
    """The first two seconds of a real clip."""
    path = WORK / "vp9" / f"{clip.stem}.webm"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(clip) as source, av.open(path, "w") as target:
            options = {"deadline": "realtime", "cpu-used": "8", "b": "2M", "g": "30"}
            stream = target.add_stream("libvpx-vp9", 30, options, width=640, height=360)
            stream.codec_context.colorspace = BT709
            for frame in islice(source.decode(video=0), 60):
                rgb = av.VideoFrame.from_ndarray(frame.to_ndarray(width=640, height=360, format="rgb24"))
                target.mux(stream.encode(rgb.reformat(format="yuv420p", dst_colorspace="ITU709")))
            target.mux(stream.encode())
    return path


def repeated(video: Path, megabytes: int) -> Path:
    path = video.with_name(f"{megabytes}MB.webm")
    if not path.exists():
        with av.open(video) as source, av.open(path, "w") as target:
            original = source.streams.video[0]
            stream = target.add_stream_from_template(original)
            packets = [packet for packet in source.demux(original) if packet.size]
            for turn in range(max(1, round(megabytes * 1e6 / video.stat().st_size))):
                for packet in packets:
                    copy = av.Packet(bytes(packet))
                    copy.stream, copy.time_base, copy.is_keyframe = stream, original.time_base, packet.is_keyframe
                    copy.pts = copy.dts = packet.pts + turn * round(len(packets) / 30 / original.time_base)
                    target.mux(copy)
    return path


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


def run_videos(bundle: str, video: str, count: int) -> None:
    with Predictor(bundle, frontend="dali", device="cpu") as predictor:
        predictor.predict(video)
        start, cpu_start = time.perf_counter(), time.process_time()
        assert all(result.frames for result in predictor.predict_many([video] * count))
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    busy = cpu_seconds / seconds / cores()
    print(f"{count} | {count / seconds:.1f} | {busy:.0%} | {peak_memory_bytes() / 1e6:.0f}")


if __name__ == "__main__":
    print(hardware())
    clips = sorted((sample("").parent / "video-clips/k400").glob("*.mp4"))
    videos = [as_bt709_vp9(clip) for clip in clips]
    compare_colours(videos)

    bundle = WORK / "tiny"
    if not bundle.exists():
        run_with(HERE.parent, "-c", f"import overhead; overhead.export({str(bundle)!r})")
    print("\n| MB a file | files | videos/s | cores busy | peak MB |\n|---|---|---|---|---|")
    for megabytes, count in ((1, 30), (1, 240), (12, 30), (200, 30)):
        script = (
            f"import dali_video as v; v.run_videos({str(bundle)!r}, {str(repeated(videos[0], megabytes))!r}, {count})"
        )
        print(f"| {megabytes} | {run_with(HERE.parent, '-c', script).strip()} |")
        sys.stdout.flush()
