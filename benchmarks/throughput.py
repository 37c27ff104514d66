"""Files to top-5: deploykit against its peers, taking turns in one run. On the 1,000 JPEGs, then on 12-megapixel ones.

python benchmarks/throughput.py [MODEL...]
"""

import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from common import MODELS, WORK, bundle, hardware, listed
from peers import Peers, Top5, at_best_batch, in_batches
from PIL import Image

from deploykit import Predictor
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.cpu import cores
from deploykit.common.host.machine import CPU
from deploykit.runtime.engines.openvino import OpenVinoRuntime
from deploykit.runtime.media.cpu import CpuFrontEnd

TURNS = 5  # each takes a fifth of the files, so that a noisy minute hits every contender
LARGE_PHOTOS = 60
PHOTOS_TO_CHOOSE_A_BATCH = 160


def predict(predictor: Predictor, files: Sequence[Path]) -> list[list[int]]:
    return [[entry.index for entry in result.predictions] for result in predictor.predict_many(files)]


def network_alone(path: Path, predictor: Predictor, files: Sequence[Path]) -> Top5:
    manifest = Bundle.open(path).manifest
    reader = CpuFrontEnd(manifest.input, manifest.preprocessing, manifest.sampling)
    pixels = {file: np.stack(reader.read(file)[0]) for file in files}
    batch_size = OpenVinoRuntime.default_tuning(manifest.input, CPU).batch_size

    def infer(batch: Sequence[Path]) -> np.ndarray:
        return predictor.logits(np.concatenate([pixels[file] for file in batch]))

    def run(some: Sequence[Path]) -> list[list[int]]:
        with ThreadPoolExecutor(2 * cores()) as pool:
            batches = pool.map(infer, in_batches(some, batch_size))
            return [[row.argmax()] for logits in batches for row in logits]

    return run


def int8_peers(peers: Peers, files: Sequence[Path]) -> dict[str, Top5]:
    """Each at the batch size that is fastest on these files."""
    by_batch = {
        "NNCF, OpenVINO, OpenCV's transform": partial(peers.with_opencv, 224),
        "NNCF, OpenVINO, timm's transform": partial(peers.with_timm, peers.nncf_graph()),
        "ONNX Runtime's int8, timm's transform": peers.onnxruntime,
    }
    chosen = {}
    for name, peer_at in by_batch.items():
        batch, chosen[name] = at_best_batch(peer_at, files)
        print(f"- {name}: batches of {batch}")
    return chosen


def large_photos() -> tuple[list[Path], list[int]]:
    """Sample photos enlarged to 12 megapixels, with a sensor's grain so that they are as hard to decode."""
    files, labels = (column[:: 1000 // LARGE_PHOTOS][:LARGE_PHOTOS] for column in listed("list.txt"))
    (folder := WORK / "12-megapixels").mkdir(exist_ok=True)
    grain = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1)).round().astype(np.int16)
    for file in files:
        if not (folder / file.name).exists():
            pixels = np.asarray(Image.open(file).convert("RGB").resize((4000, 3000)))
            Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(folder / file.name, quality=90)
    return [folder / file.name for file in files], labels


def race(contenders: dict[str, Top5], files: list[Path], labels: list[int]) -> None:
    """The first contender is measured against each of the others, turn by turn."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    right = dict.fromkeys(contenders, 0)
    for run in contenders.values():
        run(files[:4])
    for turn in range(TURNS):
        for name, run in contenders.items():
            start = time.perf_counter()
            answers = run(files[turn::TURNS])
            rates[name].append(len(answers) / (time.perf_counter() - start))
            right[name] += sum(row[0] == label for row, label in zip(answers, labels[turn::TURNS], strict=True))

    print(f"| | images/s: median (range) | {next(iter(rates))} against it | top-1 |\n|---|---|---|---|")
    for name, own in rates.items():
        ratio = statistics.median(np.divide(next(iter(rates.values())), own))
        spread = f"{min(own):.1f} to {max(own):.1f}"
        print(
            f"| {name} | {statistics.median(own):.1f} ({spread}) | {ratio:.2f} | {right[name] / len(files):.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    print(hardware())
    for model in sys.argv[1:] or MODELS[1:]:
        peers, path, (files, labels) = Peers(model), bundle(model, "ptq"), listed("list.txt")
        predictor = Predictor(path, device="cpu")
        ours = {"deploykit": partial(predict, predictor)}
        others = {"eager timm": peers.eager(), "deploykit's network alone": network_alone(path, predictor, files)}
        print(f"\n{model}, 1,000 JPEGs\n")
        race(ours | int8_peers(peers, files[:PHOTOS_TO_CHOOSE_A_BATCH]) | others, files, labels)
        print(f"\n{model}, 12 megapixels\n")
        files, labels = large_photos()
        race(ours | int8_peers(peers, files[::TURNS]), files, labels)
