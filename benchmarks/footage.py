"""Makes the videos that the benchmarks read, from the public data."""

from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path

import av
from common import WORK, sample

RATE = 30
BT709 = 1


def write(path: Path, frames: Iterable[av.VideoFrame], width: int, height: int, **options: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=RATE, options=options, width=width, height=height)
        for frame in frames:
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def hd_video(seconds: int, keyframe_interval: int = 60, suffix: str = ".mp4") -> Path:
    """720p H.264 with B-frames: 500 frames of two real clips, enlarged and repeated."""
    piece, path = (WORK / f"720p-{name}-g{keyframe_interval}{suffix}" for name in ("piece", f"{seconds}s"))
    if not (piece := piece.with_suffix(".mp4")).exists():
        clips = [sample("").parent / "video-clips/k400" / name for name in ("abseiling_k400.mp4", "YABnJL_bDzw.mp4")]
        decoded = (frame for clip in clips for frame in av.open(clip).decode(video=0))
        frames = (av.VideoFrame.from_ndarray(frame.reformat(1280, 720).to_ndarray(), "yuv420p") for frame in decoded)
        count = 500 // keyframe_interval * keyframe_interval
        write(piece, islice(frames, count), 1280, 720, preset="veryfast", g=str(keyframe_interval), sc_threshold="0")
    if not path.exists():
        with av.open(piece) as source, av.open(path, "w") as target:
            original = source.streams.video[0]
            stream = target.add_stream_from_template(original)
            packets = [packet for packet in source.demux(original) if packet.size]
            for number, packet in enumerate(islice(cycle(packets), seconds * RATE)):
                copy, shift = av.Packet(bytes(packet)), number // len(packets) * original.duration
                copy.stream, copy.time_base, copy.is_keyframe = stream, original.time_base, packet.is_keyframe
                copy.pts, copy.dts, copy.duration = packet.pts + shift, packet.dts + shift, packet.duration
                target.mux(copy)
    return path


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
