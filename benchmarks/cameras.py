"""YOLOX-nano over every frame of three fixed cameras, against loops of OpenCV and OpenVINO on the same graph.

python benchmarks/cameras.py         # --every 1, --draw and --skip-still
python benchmarks/cameras.py live    # five minutes of --live, on a pipe at three times the model's rate
"""

import json
import statistics
import subprocess
import sys
import threading
import time
from contextlib import redirect_stdout, suppress
from functools import partial
from io import StringIO
from itertools import cycle
from pathlib import Path

import av
import cv2
import numpy as np
import psutil
from common import WORK, data_folder, hardware
from zoo import ZOO, exported
from zoo_peers import Peer, ov, seconds_in_turns

from deploykit import Predictor
from deploykit.cli.pictures import PictureWriter
from deploykit.cli.predict_run import PredictRun
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.geometry import ious
from deploykit.runtime.inference.frame_run import FrameOptions

TURNS = 2
LIVE_SECONDS = 300
SIDE, THRESHOLD, IOU = 416, 0.5, 0.65


class Loop:
    """Reads, letterboxes, runs, suppresses and prints. With `in_flight`, several frames share the cores."""

    def __init__(self, predictor: Predictor, in_flight: bool) -> None:
        graph = predictor._opened().cascade.engine.graph
        peer = Peer("", graph.file.checked_path(), "bf16" if graph.kind.in_bfloat16 else "f32")
        self.compiled = peer.compiled((1, SIDE, SIDE, 3), "THROUGHPUT" if in_flight else "LATENCY")
        self.requests = [self.compiled.create_infer_request() for _ in range(4 if in_flight else 1)]
        self.labels = predictor.labels

    def run(self, video: Path, draw: bool) -> None:
        capture = cv2.VideoCapture(str(video))
        size = [int(capture.get(side)) for side in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)]
        scale, waiting, writer = SIDE / max(size), [], None
        if draw:
            rate = capture.get(cv2.CAP_PROP_FPS)
            writer = cv2.VideoWriter(str(WORK / "peer.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), rate, size)
        padded, (width, height) = np.full((1, SIDE, SIDE, 3), 114, np.uint8), (int(side * scale) for side in size)
        for request in cycle(self.requests):
            is_read, frame = capture.read()
            if not is_read:
                break
            padded[0, :height, :width] = cv2.cvtColor(cv2.resize(frame, (width, height)), cv2.COLOR_BGR2RGB)
            if len(self.requests) == 1:
                request.infer(padded, share_inputs=True, share_outputs=True)
            else:
                request.start_async(padded)
            waiting.append((request, frame))
            if len(waiting) == len(self.requests):
                self.finish(*waiting.pop(0), scale, writer)
        for request, frame in waiting:
            self.finish(request, frame, scale, writer)
        if writer:
            writer.release()

    def finish(self, request: "ov.InferRequest", frame: np.ndarray, scale: float, writer) -> None:
        if len(self.requests) > 1:
            request.wait()
        scores, boxes = (tensor.data[0] for tensor in request.output_tensors)
        rows, classes = np.divmod(np.flatnonzero(scores >= THRESHOLD), scores.shape[1])
        corners, best = boxes[rows] * SIDE / scale, scores[rows, classes].tolist()
        sized = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).tolist()
        kept = cv2.dnn.NMSBoxesBatched(sized, best, classes.tolist(), THRESHOLD, IOU)
        print(json.dumps([[self.labels[classes[at]], best[at], corners[at].tolist()] for at in kept]))
        if writer:
            for at in kept:
                x0, y0, x1, y1 = corners[at].astype(int).tolist()
                cv2.rectangle(frame, (x0, y0), (x1, y1), (0, 255, 0), 2)
                cv2.putText(frame, f"{self.labels[classes[at]]} {best[at]:.2f}", (x0, y0 - 4), 0, 0.5, (0, 255, 0))
            writer.write(frame)


def ours(predictor: Predictor, bundle: Bundle, video: Path, draw: bool = False, skip_still: bool = False) -> None:
    """What `predict --every 1 --format jsonl` does once its engine is open."""
    pictures = PictureWriter(bundle.manifest, WORK / "drawn", None, []) if draw else None
    run = PredictRun(bundle, {}, 5, None, FrameOptions(skip_still=skip_still), pictures, False, None)
    for result in run._by_frame(predictor, [video]):
        print(json.dumps(result.to_dict()))
    if pictures:
        pictures.close()


def share_kept(bundle: Path, video: Path) -> tuple[float, float, float]:
    """Returns the skipped share, and that of the boxes with a partner: one that is shown, and one from 0.25 on."""
    with Predictor(bundle) as predictor, Predictor(bundle, threshold=THRESHOLD / 2) as lenient:
        skipping, weak = list(predictor.predict_frames(video, skip_still=True)), list(lenient.predict_frames(video))
    partners = []
    for result, own in zip(skipping, weak, strict=True):
        if not result.reused:
            answered = own
        for box in (each for each in own.predictions if each.score >= THRESHOLD):
            alike = [each for each in answered.predictions if each.index == box.index]
            near = [each.score for each in alike if ious(np.array([box.box]), np.array([each.box])) >= 0.5]
            partners.append(max(near, default=0))
    skipped = statistics.fmean(result.reused for result in skipping)
    return skipped, np.mean(np.array(partners) >= THRESHOLD), np.mean(np.array(partners) > 0)


def files(bundle: Path, videos: list[Path]) -> None:
    with Predictor(bundle) as predictor:
        one_by_one, in_flight = Loop(predictor, in_flight=False), Loop(predictor, in_flight=True)
        for video in videos:
            own = partial(ours, predictor, Bundle.open(bundle), video)
            runs = {"every": own, "draw": partial(own, draw=True), "skip": partial(own, skip_still=True)}
            for name, loop in (("loop", one_by_one), ("async", in_flight)):
                runs |= {name: partial(loop.run, video, False), f"{name} draw": partial(loop.run, video, True)}
            with redirect_stdout(StringIO()):
                seconds = {name: min(times) for name, times in seconds_in_turns(runs, TURNS).items()}
            frames = int(cv2.VideoCapture(str(video)).get(cv2.CAP_PROP_FRAME_COUNT))
            print(f"{video.name}, in {predictor.precision}: {frames / seconds['every']:.0f} frames/s")
            for name, suffix in (("every", ""), ("draw", " draw")):
                ratios = [seconds[peer + suffix] / seconds[name] for peer in ("loop", "async")]
                print("  {}: {:.2f} times the loop, {:.2f} times the asynchronous loop".format(name, *ratios))
            line = "  skip: {:.2f} times; {:.0%} skipped; {:.1%} of the boxes kept, {:.1%} with weak partners"
            print(line.format(seconds["every"] / seconds["skip"], *share_kept(bundle, video)))


def live(bundle: Path, video: Path) -> None:
    """An answer's age runs from the moment at which its frame was due to be sent."""
    with Predictor(bundle) as predictor:
        start = time.perf_counter()
        rate = 3 * sum(1 for _ in predictor.predict_frames(video)) / (time.perf_counter() - start)
    command = [sys.executable, "-m", "deploykit", "predict", "-", "-b", bundle, "--live", "--format", "jsonl"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    time.sleep(5)  # as it opens its engine
    began = time.perf_counter()

    def camera() -> None:
        with av.open(video) as source, av.open(process.stdin, "w", "mpegts", {"flush_packets": "1"}) as target:
            stream = target.add_stream_from_template(source.streams.video[0])
            packets = [packet for packet in source.demux(video=0) if packet.size]
            for number in range(int(LIVE_SECONDS * rate)):
                turn, packet = number // len(packets), packets[number % len(packets)]
                copy, shift = av.Packet(bytes(packet)), turn * source.streams.video[0].duration
                copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
                copy.pts, copy.dts = packet.pts + shift, packet.dts + shift
                time.sleep(max(0, began + number / rate - time.perf_counter()))
                target.mux(copy)
        process.stdin.close()

    threading.Thread(target=camera).start()
    ages, megabytes = [], {}
    for line in open(process.stdout.fileno(), closefd=False):  # noqa: SIM115
        now = time.perf_counter() - began
        ages.append(now - json.loads(line)["frames"][0] / rate)
        if (minute := int(now / 59)) not in megabytes:
            with suppress(psutil.Error):
                megabytes[minute] = psutil.Process(process.pid).memory_info().rss >> 20
    print(f"{rate:.0f} frames/s sent, {len(ages) / LIVE_SECONDS:.0f} answered; MB by the minute: {megabytes}")
    print(f"Age: median {statistics.median(ages):.2f} s, oldest {max(ages):.2f} s, last {ages[-1]:.2f} s")


if __name__ == "__main__":
    print(hardware())
    yolox, _ = exported(ZOO["YOLOX-nano"], WORK / "zoo/YOLOX-nano/bundle", with_data=True)
    cameras = sorted((data_folder() / "cameras").glob("*.mp4"))
    if sys.argv[1:] == ["live"]:
        live(yolox, cameras[0])
    else:
        files(yolox, cameras)
