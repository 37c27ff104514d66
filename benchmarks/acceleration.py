"""`export --accelerate` against NNCF with OpenVINO and OpenCV at its best batch, from file to answer, in one run.

python benchmarks/acceleration.py [ROW[:SEED]...] [--minutes 10] [--export-only]

Bundles and figures are kept in the work folder, so a run that is stopped goes on where it was.
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import teachers
import timm
import torch
from common import WORK, data_folder, deploykit, hardware, listed, sample
from peers import Peers, Top5, at_best_batch, rate

from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.machine import has_bfloat16
from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.inference.workers import Workers

TURNS = 3
SECONDS_A_TURN = 2.5
DINO = "hf:facebook/dinov2-small"


class Row(NamedTuple):
    teacher: str
    student: str | None = None
    seeds: int = 3


ROWS = {
    "resnet50": Row("resnet50"),
    "resnet50-student": Row("resnet50", DINO),
    "vit": Row("vit"),
    "vit-student": Row("vit", DINO),
    "imagenet": Row("imagenet", seeds=1),
    "detr": Row("detr", seeds=1),
}


def flowers(part: str) -> list[Path]:
    files = sorted((data_folder() / "flowers" / part).glob("*/*"))
    return [files[at] for at in np.random.default_rng(0).permutation(len(files))]


def model_and_data(teacher: str, seed: int) -> list[object]:
    root = data_folder()
    on_flowers = ["--data", root / "flowers/train", "--val", root / "flowers/val"]
    if teacher == "resnet50":
        return [teachers.RESNET, "--num-classes", 5, "--checkpoint", teachers.resnet(seed), *on_flowers]
    if teacher == "vit":
        return [f"hf:{teachers.vit(seed)}", *on_flowers, "--set", "calibration.images=48"]
    if teacher == "imagenet":
        return [teachers.RESNET, "--data", sample("fit.txt"), "--val", sample("check.txt")]
    on_coco = ["--data", root / "imagenet-val50", "--val", root / "coco/instances.json", "--keep", 0.97]
    return ["hf:facebook/detr-resnet-50", "--input-size", 640, 640, *on_coco, "--set", "calibration.images=24"]


def exported(name: str, seed: int, minutes: float) -> Bundle:
    row, path = ROWS[name], WORK / f"accelerated-{name}-{seed}"
    if not path.exists():
        flags = [*model_and_data(row.teacher, seed), "--accelerate", "--search-minutes", minutes, f"--set=seed={seed}"]
        if row.student:
            flags += ["--student", row.student]
        for sibling in sorted(WORK.glob(f"accelerated-{row.teacher}*-{seed}"))[
            :1
        ]:  # it has calibrated the same full model
            flags += ["--calib", sibling]
        deploykit("export", *flags, "-o", path)
    return Bundle.open(path)


class HubModel(torch.nn.Module):
    """A Hugging Face classifier, as the peers take a timm model."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model = teachers.AutoModelForImageClassification.from_pretrained(folder)
        self.pretrained_cfg = {"input_size": (3, 224, 224), "crop_pct": 1, "mean": (0.5,) * 3, "std": (0.5,) * 3}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


@cache
def peer_for(teacher: str) -> Top5:
    """Only its speed counts, so one seed's weights and a short calibration serve for all."""
    if teacher == "vit":
        peers = Peers("flowers-vit", flowers("train")[:16], module=HubModel(teachers.vit(0)).eval())
        files = flowers("val")[:16]
    else:
        module = timm.create_model(teachers.RESNET, pretrained=True)
        peers, files = Peers("brief-resnet50", flowers("train")[:32], module=module.eval()), flowers("val")[:96]
    batch, in_float32 = at_best_batch(partial(peers.with_opencv, 224), files)
    peers.between_int8 = "bf16" if has_bfloat16() else "f32"
    both = in_float32, peers.with_opencv(224, batch)
    return max(both, key=lambda peer: max(rate(peer, files) for _ in range(3)))


def ours(cascade: Cascade) -> Top5:
    """What `predict_many` does, for any choice of variants."""
    workers = Workers(cascade)

    def run(files: Sequence[Path]) -> list[list[int]]:
        results = workers.stream(list(files), partial(cascade.results, topk=5))
        return [[entry.index for entry in result.predictions] for result in results]

    return run


def agreement_on_strange_inputs(cascade: Top5, full: Top5) -> dict[str, float]:
    noise = np.random.default_rng(0).integers(0, 256, (20, 240, 320, 3), np.uint8)
    inputs = {"noise": list(noise), "black": [0 * noise[0]], "ImageNet": listed("check.txt")[0][::4]}
    return {
        kind: statistics.fmean(own[0] == other[0] for own, other in zip(cascade(some), full(some), strict=True))
        for kind, some in inputs.items()
    }


def measure(name: str, bundle: Bundle) -> dict:
    teacher, manifest = ROWS[name].teacher, bundle.manifest
    cascade = Cascade.open(bundle, "auto", "cpu", "cpu")
    accelerated, full = ours(cascade), ours(replace(cascade, variants=cascade.variants[-1:]))
    files = flowers("val")
    if teacher == "imagenet":
        files = listed("check.txt")[0]
    elif teacher == "detr":
        files = sorted((data_folder() / "coco").rglob("*.jpg"))[:16]
    peer = full if teacher == "detr" else peer_for("vit" if teacher == "vit" else "resnet50")
    cascade.warm_up()
    for_the_peer = files[: max(16, round(SECONDS_A_TURN * rate(peer, files[:16])))]
    ratios = [rate(accelerated, files) / rate(peer, for_the_peer) for _ in range(TURNS)]
    accuracy = manifest.accuracy
    return {
        "times": statistics.median(ratios),
        "kept": min(gate.value for gate in accuracy.gates if gate.kind == "kept"),
        "handed on": (accuracy.handed_on or 0) / accuracy.count,
        "variant": manifest.variants[0].description or manifest.acceleration.reason_for_none,
        "strange": agreement_on_strange_inputs(accelerated, full) if teacher in ("resnet50", "vit") else {},
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--export-only", action="store_true")
    options = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    print(hardware())
    for name, _, only in (row.partition(":") for row in options.rows):
        figures = []
        for seed in [int(only)] if only else range(ROWS[name].seeds):
            bundle, stored = exported(name, seed, options.minutes), WORK / f"figures-{name}-{seed}.json"
            if options.export_only:
                continue
            if not stored.exists():
                stored.write_text(json.dumps(measure(name, bundle)))
            figures.append(json.loads(stored.read_text()))
            print(f"{name}, seed {seed}: {figures[-1]}", flush=True)
        for key in ("times", "kept") if figures else ():
            values = [each[key] for each in figures]
            print(f"{name}, {key}: median {statistics.median(values):.3f}, worst {min(values):.3f}")


if __name__ == "__main__":
    main()
