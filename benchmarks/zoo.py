"""Takes each real model through the default export, and prints one table of accuracy kept, speed and export time.

python benchmarks/zoo.py [MODEL ...]

Results are kept in the work folder, so a run that is stopped goes on where it was. Delete a model's `row.json` to
measure it again, or its folder to export it again. The peer is the fastest of OpenVINO's default and NNCF's int8 that
keeps 99% of the metric.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import WORK, data_folder, deploykit, hardware
from zoo_peers import Peer, YoloxPeer, peers_of, seconds_in_turns

from deploykit import Predictor
from deploykit.api.data import open_for_bundle
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.limits import Limits
from deploykit.common.datasets.dataset import open_dataset
from deploykit.common.tasks.evaluation import decide_each
from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.media.cpu import CpuFrontEnd

TURNS = 7
SECONDS_A_TURN = 1.0
PEER_CALIBRATION_IMAGES = 128
HEADINGS = (
    *("Model", "Answers in", "Kept", "With no data", "Export", "Peer"),
    *("Against float32", "Network alone", "From file", "One at a time"),
)


class Model(NamedTuple):
    name: str
    flags: tuple[object, ...] = ()
    check: str = "imagenet-sample/check.txt"
    fit: str = "imagenet-sample/fit.txt"
    also_without_data: bool = True
    """That takes a second export, which the slowest models are spared."""


ZOO = {
    "ResNet-18": Model("resnet18.a1_in1k"),
    "ResNet-50": Model("resnet50.a1_in1k"),
    "MobileNetV3-small": Model("mobilenetv3_small_100.lamb_in1k"),
    "EfficientNet-B0": Model("efficientnet_b0.ra_in1k"),
    "ConvNeXt-T": Model("convnext_tiny.in12k_ft_in1k"),
    "Swin-T": Model("swin_tiny_patch4_window7_224.ms_in1k"),
    "ViT-B/16": Model("hf:google/vit-base-patch16-224", also_without_data=False),
    "DINOv2-S": Model("hf:facebook/dinov2-small"),
    "SigLIP-B/16": Model("hf:google/siglip-base-patch16-224", also_without_data=False),
    "DETR": Model(
        "hf:facebook/detr-resnet-50", ("--input-size", 640, 640), "coco/instances.json", also_without_data=False
    ),
    "YOLOX-nano": Model("models/yolox_nano.onnx", ("--recipe", "yolox"), "coco/instances.json"),
}


def exported(model: Model, path: Path, with_data: bool) -> tuple[Path, float]:
    """Returns the bundle and the seconds that its export took."""
    timing = path.with_suffix(".seconds")
    if not timing.exists():
        data = ("--data", data_folder() / model.fit) if with_data else ()
        start = time.perf_counter()
        name = data_folder() / model.name if model.name.endswith(".onnx") else model.name
        deploykit("export", name, "--quant", "ptq", *model.flags, *data, "-o", path)
        timing.write_text(str(time.perf_counter() - start))
    return path, float(timing.read_text())


class Judge:
    """Scores any engine's outputs on the same pixels, as a fraction of the float model's metric."""

    def __init__(self, bundle: Bundle, check: Path) -> None:
        manifest = bundle.manifest
        self.task, self.names = manifest.make_task(), [output.name for output in manifest.outputs]
        data = open_for_bundle(check, manifest)
        self.files, self.labels = list(data), data.labels
        self.frontend = CpuFrontEnd(manifest.input, manifest.preprocessing, manifest.sampling)
        read = [self.frontend.read(file) for file in self.files]
        self.pixels = np.stack([each.rows[0] for each in read])
        self.framings = self.frontend.framings(each.sizes[0] for each in read)
        self.of_float = self.decisions(engine_of(bundle, "float32").run(self.pixels))

    def decisions(self, outputs: dict[str, np.ndarray]) -> list:
        return decide_each(self.task, outputs, None, self.framings if self.task.meaning.locates else ())

    def kept(self, outputs: dict[str, np.ndarray]) -> float:
        """Without a metric, as for embeddings, the likeness to float counts."""
        ours = self.decisions(outputs)
        own, reference = (self.task.metrics(each, self.labels) for each in (ours, self.of_float))
        if self.task.main_metric in reference:
            return own[self.task.main_metric] / reference[self.task.main_metric]
        return statistics.fmean(self.task.compare_without_labels(ours, self.of_float)[0].values)

    def kept_by_peer(self, peer: Peer) -> float:
        return self.kept(dict(zip(self.names, peer.as_bundle_outputs(self.pixels), strict=True)))


def engine_of(bundle: Bundle, precision: str = "auto"):
    return Cascade.open(bundle, "auto", "cpu", "cpu", precision, Limits()).engine


def on_all_lanes(engine, pixels: np.ndarray) -> None:
    with ThreadPoolExecutor(2 * engine.lanes) as pool:
        list(pool.map(engine.run, np.split(pixels, len(pixels) // engine.batch_size)))


def speedup(ours: Callable[[], object], theirs: dict[object, Callable[[], object]]) -> tuple[object, float]:
    """Returns the fastest of `theirs`, and the median over the turns of its time over ours."""
    trial = seconds_in_turns(theirs, 3) if len(theirs) > 1 else dict.fromkeys(theirs, (0,))
    best = min(trial, key=lambda key: min(trial[key]))
    seconds = seconds_in_turns({"ours": ours, "theirs": theirs[best]}, TURNS)
    return best, statistics.median(np.divide(seconds["theirs"], seconds["ours"]))


def measure(model: Model, folder: Path) -> dict[str, object]:
    path, seconds = exported(model, folder / "bundle", with_data=True)
    bundle = Bundle.open(path)
    judge, engine, manifest = Judge(bundle, data_folder() / model.check), engine_of(bundle), bundle.manifest
    row: dict[str, object] = {
        "precision": engine.graph.kind.label,
        "float layers": manifest.quantization.float_layers,
        "kept": judge.kept(engine.run(judge.pixels)),
        "export seconds": seconds,
    }
    if model.also_without_data:
        without_data = Bundle.open(exported(model, folder / "no-data", with_data=False)[0])
        row["kept without data"] = judge.kept(engine_of(without_data).run(judge.pixels))

    count = PEER_CALIBRATION_IMAGES // (4 if judge.task.meaning.locates else 1)
    fit = list(open_dataset(data_folder() / model.fit, None))
    calibration = np.stack([judge.frontend.read(file).rows[0] for file in fit[:: len(fit) // count][:count]])
    graph, kind, wanted = path / "float.onnx", Peer, 0.99
    if "yolox" in model.flags:  # no peer in int8 keeps 99% of its AP, and each is timed all the same
        graph, kind, wanted = YoloxPeer.taking_pixels(data_folder() / model.name, folder), YoloxPeer, 0
        calibration = np.ascontiguousarray(calibration[..., ::-1])
    kept = {peer: judge.kept_by_peer(peer) for peer in peers_of(graph, calibration, folder, kind)}
    row["kept by peers"] = {peer.name: value for peer, value in kept.items()}
    peers = [peer for peer in kept if kept[peer] >= wanted] or [kind("OpenVINO f32", graph, "f32")]

    count = min(len(judge.files) // 8, max(1, round(SECONDS_A_TURN * manifest.speed.rate / 8))) * 8
    pixels, files, batches = judge.pixels[:count], judge.files[:count], {1, engine.batch_size}
    ours = partial(on_all_lanes, engine, pixels)
    runs = {(peer, batch): partial(peer.on_pixels, pixels, batch) for peer in peers for batch in batches}
    (peer, _), row["network"] = speedup(ours, runs)
    row["peer"] = peer.name
    row["against float32"] = speedup(ours, {0: partial(on_all_lanes, engine_of(bundle, "float32"), pixels)})[1]
    with Predictor(path, device="cpu") as predictor:
        runs = {batch: partial(peer.on_files, files, manifest, batch) for batch in batches}
        row["from file"] = speedup(lambda: list(predictor.predict_many(files)), runs)[1]
        few = files[: max(4, count // 2)]
        runs = {0: partial(peer.one_at_a_time, few, manifest)}
        row["one at a time"] = speedup(lambda: list(map(predictor.predict, few)), runs)[1]
    Peer.compiled.cache_clear()
    return row


def main(titles: list[str]) -> None:
    lines = []
    for title in titles:
        folder = WORK / "zoo" / title.replace("/", "-")
        folder.mkdir(parents=True, exist_ok=True)
        if not (stored := folder / "row.json").exists():
            stored.write_text(json.dumps(measure(ZOO[title], folder), indent=1))
        row = json.loads(stored.read_text())
        kept = [f"{row[key]:.1%}" if key in row else "" for key in ("kept", "kept without data")]
        ratios = [f"{row[key]:.2f}" for key in ("against float32", "network", "from file", "one at a time")]
        cells = [title, row["precision"], *kept, f"{row['export seconds']:.0f} s", row["peer"], *ratios]
        lines.append(f"| {' | '.join(cells)} |")
    print(hardware(), end="\n\n")
    print(f"| {' | '.join(HEADINGS)} |")
    print("|---" * len(HEADINGS) + "|", *lines, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or list(ZOO))
